"""The child process: one job in on standard input, one .vmfb or exception out on standard output."""

import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from iree.compiler import ir

from shortrt.compiler import contracts, irtools
from shortrt.compiler.abi import interface
from shortrt.compiler.abi.repairs.branches import pass_one_width
from shortrt.compiler.abi.seeding import declare_seed
from shortrt.compiler.driver.jobs import STAGE, Built, Job
from shortrt.compiler.driver.lowering import lower
from shortrt.compiler.driver.pipeline import Failed, Pipeline, set_flags
from shortrt.compiler.driver.process import follow_parent
from shortrt.compiler.driver.recipes import BF16
from shortrt.compiler.frontends.sources import plain_text
from shortrt.errors import CompileError, Error


class _Read(NamedTuple):
    module: ir.Operation
    declared: dict[str, interface.Interface]
    kernels: dict[str, int]  # how many calls of each
    origins: Mapping[str, Any] | None  # what a model's layers got


def main() -> None:
    """Do one job. The compiler's diagnostics go to standard error, between lines that name the stage reached."""
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    job = pickle.load(sys.stdin.buffer)
    follow_parent()
    result: Built | Error | None
    try:
        result = _compile(job)
    except Failed:
        result = None
    except Error as error:
        result = error
    pickle.dump(result, answer)
    answer.close()
    os._exit(0)  # Taking the IR apart would only cost time.


def _announce(stage: str) -> None:
    os.write(2, f"\n{STAGE}{stage}\n".encode())


def _compile(job: Job) -> Built:
    _announce("reading flags")
    set_flags(tuple(flag for flag in job.flags if flag != BF16))
    pipeline = Pipeline()
    with pipeline.context, ir.Location.unknown():
        module, declared, kernels, origins = (_read_onnx if job.source.form == "onnx" else _read_mlir)(job, pipeline)
        if job.target is not None:
            lower(pipeline, module, declared, origins, job.target, _announce)
        _announce("generating code")
        pipeline.advance("end")
        pass_one_width(module)
    return Built(pipeline.serialize(), kernels)


def _read_mlir(job: Job, pipeline: Pipeline) -> _Read:
    _announce("parsing")
    name, form, content = job.source
    data = content.read_bytes() if isinstance(content, Path) else content
    text = plain_text(data) if form == "text" else b""
    ir.Module.parse("func.func private @f()")  # loads the dialect, which IREE forgets for a versioned StableHLO module
    module = pipeline.parse(text if form == "text" else data, name, text=form == "text")
    declared = interface.read_source(module, text, name)
    if not declared and all(op.name in irtools.FUNCTIONS for op in irtools.children(module)):
        raise CompileError(f"{name} is empty of public functions.\nWrite at least one func.func or util.func public.")
    interface.fix_shapes(module, declared, job.shapes)
    return _Read(module, declared, {}, None)


def _read_onnx(job: Job, pipeline: Pipeline) -> _Read:
    from shortrt.compiler.frontends.onnx.importing import import_onnx

    _announce("importing")
    imported = import_onnx(job.source.content, job.shapes or None, job.recipe.simplify, job.recipe.machine)
    module = pipeline.parse(imported.mlir, job.source.name, text=False)
    if imported.is_random:
        declare_seed(module)
    if contract := imported.contract:
        from shortrt.compiler.abi.mutation import declare_writes

        declare_writes(module, contract.written, imported.state)
        structure = {contracts.STRUCTURE: ir.StringAttr.get(contract.structure)}
        irtools.exports(module)["main"].attributes["iree.reflection"] = ir.DictAttr.get(structure)
    declared = interface.read_source(module, b"", job.source.name)
    main = declared["main"]
    for value, name in zip(main.inputs + main.outputs, imported.input_names + imported.output_names, strict=True):
        value.name = name
    return _Read(module, declared, imported.kernels, imported.origins)
