"""The child process: one job in on standard input, one .vmfb or exception out on standard output."""

import gc
import os
import pickle
import sys

from shortrt.compiler.driver.jobs import STAGE, Built, Failed, Job
from shortrt.compiler.driver.process import follow_parent
from shortrt.compiler.frontends.sources import MODELS
from shortrt.errors import Error, require

_OBJECTS = 1_000_000  # between two searches for garbage, which would else take a quarter of the time


def main() -> None:
    """Do one job. The compiler's diagnostics go to standard error, between lines that name the stage reached."""
    gc.set_threshold(_OBJECTS)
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
    """Each kind of source has heavy imports of its own."""
    if job.source.form in MODELS:
        require(*(("onnxscript", "onnx") if job.source.form == "onnx" else ("onnx_ir", "llm")))
        from shortrt.compiler.driver.models import compile_model

        return compile_model(job, _announce)
    from shortrt.compiler.driver.modules import compile_module

    return compile_module(job, _announce)
