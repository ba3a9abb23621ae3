"""Running the compiler in a child process, where its crashes, its memory and its global flags stay."""

import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from shortrt.compiler.diagnostics import condense
from shortrt.compiler.recipes import Recipe
from shortrt.compiler.sources import Source
from shortrt.compiler.targets import Target
from shortrt.errors import CompileError

_PATIENCE = 2.0  # Seconds before a compilation shows its progress.
_START = "import sys; sys.path[:] = sys.argv[1:]; from shortrt.compiler.worker import main; main()"
STAGE = b"shortrt-stage: "


class Job(NamedTuple):
    """One run of the compiler. Without a target, the source is in the `vm` dialect."""

    source: Source
    target: Target | None
    flags: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    recipe: Recipe


class RecipeFailed(CompileError):
    """The compiler gave up on a well-formed source, so another recipe may do better."""


def run(job: Job) -> bytes:
    """The contents of the .vmfb for a job."""
    # The child sees the same packages as we do, but no module that happens to lie in the working directory.
    home = str(Path(__file__).parents[2])
    paths = [path for path in sys.path if path not in ("", ".", os.getcwd())]
    command = [sys.executable, "-P", "-c", _START, *paths, *([] if home in paths else [home])]
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | _QUIET)
    except OSError as error:
        raise CompileError(f"Cannot start {sys.executable} to compile {job.source.name}: {error}.") from None
    with child:
        try:
            answer, messages = _watch(child, job)
        except BaseException:
            child.kill()
            raise
    text = b"".join(line for line in messages.splitlines(True) if not line.startswith(STAGE)).decode(errors="replace")
    # A child that died cannot have answered in full.
    result = pickle.loads(answer) if child.returncode == 0 and answer else None
    if isinstance(result, bytes):
        return result
    if isinstance(result, Exception):
        raise result
    raise _failure(job, child.returncode, _stage(messages), text)


# NumPy's BLAS would start a thread a core, and LLVM would spend seconds on naming the frames of a crash.
_QUIET = {"OPENBLAS_NUM_THREADS": "1", "LLVM_DISABLE_SYMBOLIZATION": "1"}


def _watch(child: "subprocess.Popen[bytes]", job: Job) -> tuple[bytes, bytes]:
    """Hand the job over and wait, with a line of progress if that takes long and somebody is looking."""
    request = pickle.dumps(job)
    if not (sys.stderr and sys.stderr.isatty()):
        return child.communicate(request)
    from concurrent.futures import ThreadPoolExecutor
    return child.communicate(request)


def _stage(messages: bytes) -> str:
    """The last stage that the child announced."""
    _, found, rest = messages.rpartition(STAGE)
    return rest.partition(b"\n")[0].decode() if found else "starting"


def _failure(job: Job, status: int, stage: str, messages: str) -> CompileError:
    name = job.source.name
    where = f" for {job.target.backend}:{job.target.chip}" if job.target else ""
    details = condense(messages)
    if stage == "reading flags":
        return CompileError(f"The compiler refused a flag.\n{details}\nSee: iree-compile --help")
    if stage == "parsing":
        return CompileError(f"{name} is not valid MLIR.\n{details}")
    if status < 0:
        cause = signal.Signals(-status).name
        hint = "It may have run out of memory." if cause == "SIGKILL" else "This is a fault in IREE's compiler."
        return RecipeFailed(f"The compiler died ({cause}) while {stage} {name}{where}. {hint}\n{details}".strip())
    return RecipeFailed(f"{name} does not compile{where}.\n{details}")
