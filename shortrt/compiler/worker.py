"""The child process: one job in on standard input, one .vmfb or exception out on standard output."""

import os
import pickle
import sys
import threading
from pathlib import Path

from iree.compiler import ir

from shortrt.compiler import interface, irtools
from shortrt.compiler.jobs import STAGE, Job
from shortrt.compiler.lowering import lower
from shortrt.compiler.pipeline import Failed, Pipeline, set_flags
from shortrt.compiler.sources import plain_text
from shortrt.errors import CompileError, Error


def main() -> None:
    """Do one job. The compiler's diagnostics go to standard error, between lines that name the stage reached."""
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    result: bytes | Error | None
    try:
        result = _compile(job)
    except Failed:
        result = None
    except Error as error:
        result = error
    pickle.dump(result, answer)
    answer.close()
    os._exit(0)  # Taking the IR apart would only cost time.


def _follow_parent(parent: int) -> None:
    """Stop when nobody is left to want the result."""
    pause = threading.Event()
    while os.getppid() == parent:
        pause.wait(0.5)
    os._exit(1)


def _announce(stage: str) -> None:
    os.write(2, f"\n{STAGE}{stage}\n".encode())


def _compile(job: Job) -> bytes:
    _announce("reading flags")
    set_flags(job.flags)
    pipeline = Pipeline()
    with pipeline.context, ir.Location.unknown():
        module, declared = _read_onnx(job, pipeline) if job.source.form == "onnx" else _read_mlir(job, pipeline)
        if job.target is not None:
            lower(pipeline, module, declared, job.target, _announce)
        _announce("generating code")
        pipeline.advance("end")
    return pipeline.serialize()


def _read_mlir(job: Job, pipeline: Pipeline) -> tuple[ir.Operation, dict[str, interface.Interface]]:
    _announce("parsing")
    name, form, content = job.source
    data = content.read_bytes() if isinstance(content, Path) else content
    text = plain_text(data) if form == "text" else b""
    module = pipeline.parse(text if form == "text" else data, name, text=form == "text")
    declared = interface.read_source(module, text, name)
    if not declared and all(op.name in irtools.FUNCTIONS for op in irtools.children(module)):
        raise CompileError(f"{name} is empty of public functions.\nWrite at least one func.func or util.func public.")
    interface.fix_shapes(module, declared, job.shapes)
    return module, declared


def _read_onnx(job: Job, pipeline: Pipeline) -> tuple[ir.Operation, dict[str, interface.Interface]]:
    from shortrt.compiler.onnx_import import import_onnx

    _announce("importing")
    backend = job.target.backend if job.target else "cpu"
    imported = import_onnx(job.source.content, job.shapes or None, job.recipe, backend)
    module = pipeline.parse(imported.mlir, job.source.name, text=False)
    declared = interface.read_source(module, b"", job.source.name)
    main = declared["main"]
    for value, name in zip(main.inputs + main.outputs, imported.input_names + imported.output_names, strict=True):
        value.name = name
    return module, declared
