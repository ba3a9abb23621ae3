"""From an MLIR source to a .vmfb, through IREE's own pipeline, in the child process."""

from collections.abc import Callable
from pathlib import Path

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.compiler.driver.flags import BF16
from shortrt.compiler.driver.jobs import Built, Job
from shortrt.compiler.driver.lowering import lower
from shortrt.compiler.driver.pipeline import Pipeline, set_flags
from shortrt.compiler.frontends.sources import plain_text
from shortrt.compiler.mlir import interface
from shortrt.compiler.mlir.repairs.branches import pass_one_width
from shortrt.errors import CompileError


def compile_module(job: Job, announce: Callable[[str], None]) -> Built:
    announce("reading flags")
    set_flags(tuple(flag for flag in job.flags if flag != BF16))
    pipeline = Pipeline()
    with pipeline.context, ir.Location.unknown():
        announce("parsing")
        module, declared = _read(job, pipeline)
        if job.target is not None:
            lower(pipeline, module, declared, job.target, announce)
        announce("generating code")
        pipeline.advance("end")
        pass_one_width(module)
    return Built(pipeline.serialize(), {})


def _read(job: Job, pipeline: Pipeline) -> tuple[ir.Operation, dict[str, interface.Interface]]:
    name, form, content = job.source
    data = content.read_bytes() if isinstance(content, Path) else content
    text = plain_text(data) if form == "text" else b""
    ir.Module.parse("func.func private @f()")  # loads the dialect, which IREE forgets for a versioned StableHLO module
    module = pipeline.parse(text if form == "text" else data, name, text=form == "text")
    declared = interface.read_source(module, text, name)
    if not declared and all(op.name in irtools.FUNCTIONS for op in irtools.children(module)):
        raise CompileError(f"{name} is empty of public functions.\nWrite at least one func.func or util.func public.")
    interface.fix_shapes(module, declared, job.shapes)
    return module, declared
