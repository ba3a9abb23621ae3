"""Running the compiler in a child process, where its crashes, its memory and its global flags stay."""

import ctypes
import logging
import os
import pickle
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from threading import TIMEOUT_MAX, Event, Thread, Timer
from typing import IO

from shortrt.compiler.driver.diagnostics import UNKNOWN_CHIP, condense, unknown_chip
from shortrt.compiler.driver.endings import cause, was_killed
from shortrt.compiler.driver.jobs import STAGE, Built, Job, Killed
from shortrt.compiler.failures import RecipeFailed, foreign_call
from shortrt.compiler.frontends.sources import MODELS
from shortrt.errors import ArgumentError, CompileError, Error

DEFAULT_SECONDS = 1800
_LIMIT = "SHORTRT_COMPILE_SECONDS"
PATIENCE = 2.0  # Seconds before a compilation shows its progress.

_START = "from shortrt.compiler.driver.worker import main; main()"
# MLIR's bindings import NumPy if they can, which is an eighth of a small compilation. Only ONNX needs it.
_WITHOUT_NUMPY = "sys.modules['numpy'] = None; "
# NumPy's BLAS would start a thread a core, and LLVM would spend seconds on naming the frames of a crash.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "LLVM_DISABLE_SYMBOLIZATION": "1"}


def python_command(code: str) -> list[str]:
    """A child that sees the same packages as we do, but no module that happens to lie in the working directory."""
    paths = [path for path in sys.path if isinstance(path, str) and os.path.isabs(path)]
    start = f"import sys; sys.path[:] = sys.argv[1:]; {code}"
    return [sys.executable, "-P", "-c", start, *paths, str(Path(__file__).parents[3])]


def follow_parent() -> None:
    """In a child: stop when nobody is left to want the result."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def time_limit() -> float:
    """The seconds that compiling one source may take, with all its recipes."""
    with suppress(ValueError):
        if (seconds := float(os.environ.get(_LIMIT, DEFAULT_SECONDS))) > 0:
            return seconds
    raise ArgumentError(f"{_LIMIT} must be a positive number, but is {os.environ[_LIMIT]!r}.")


def run(job: Job, started: float | None = None) -> Built:
    """The .vmfb for a job. Its time counts from the `time.monotonic()` at which the work on its source `started`."""
    started, limit = started or time.monotonic(), time_limit()
    command = python_command(_START if job.source.form in MODELS else _WITHOUT_NUMPY + _START)
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | _ENVIRONMENT)
    except OSError as error:
        raise CompileError(f"Cannot start {sys.executable} to compile {job.source.name}: {error}.") from None
    assert child.stdin and child.stdout and child.stderr
    stages, lines = ["starting"], list[str]()
    listener = Thread(target=_listen, args=(child.stderr, stages, lines), daemon=True)
    guard = Timer(min(started + limit - time.monotonic(), TIMEOUT_MAX), child.kill)
    guard.daemon = True
    with child, _progress(job.source.name, stages):
        try:
            listener.start()
            guard.start()
            with suppress(BrokenPipeError), child.stdin:  # A child that has died says why below.
                pickle.dump(job, child.stdin)
            answer = child.stdout.read()
            child.wait()
        finally:
            guard.cancel()
            child.kill()
            listener.join()
    if child.returncode and time.monotonic() >= started + limit:
        raise CompileError(
            f"{job.source.name} did not compile within {limit:g} s, and was still {stages[-1]}.\n"
            f"To allow more, set {_LIMIT}. Fixed shapes compile faster."
        )
    # A child that died cannot have answered in full.
    result = pickle.loads(answer) if child.returncode == 0 and answer else None
    messages = "".join(lines)
    # LLVM only remarks on a CPU that it does not know, and goes on with a generic one.
    if job.target and UNKNOWN_CHIP.search(messages):
        raise unknown_chip(f"{job.target.backend}:{job.target.chip}", messages)
    if isinstance(result, RecipeFailed) and was_killed(child.returncode, messages):
        raise Killed(f"{result}\n{condense(messages)}")
    if isinstance(result, Error):
        if details := condense(messages):
            logging.getLogger("shortrt").debug("IREE's messages:\n%s", details)
        raise result
    if not isinstance(result, Built):
        if flags := _link_with_libm(job, messages):
            return run(job._replace(flags=(*job.flags, *flags)), started)
        raise _failure(job, child.returncode, stages[-1], messages)
    return result


def _listen(stream: IO[bytes], stages: list[str], lines: list[str]) -> None:
    for raw in stream:
        line = raw.decode(errors="replace")
        if line.startswith(STAGE):
            stages.append(line.removeprefix(STAGE).strip())
        else:
            lines.append(line)


@contextmanager
def _progress(name: str, stages: list[str]) -> Iterator[None]:
    """Keep a line with the stage and the time up to date, if compiling takes long and somebody is looking."""
    terminal, finished = sys.stderr, Event()
    if not (terminal and terminal.isatty()):
        yield
        return

    def show() -> None:
        if finished.wait(PATIENCE):
            return
        from tqdm import tqdm

        with tqdm(file=terminal, leave=False, bar_format="{desc}") as line:
            while not finished.is_set():
                line.set_description_str(f"Compiling {Path(name).name}: {stages[-1]}, {time.monotonic() - start:.0f} s")
                finished.wait(0.25)

    start, painter = time.monotonic(), Thread(target=show, daemon=True)
    painter.start()
    try:
        yield
    finally:
        finished.set()
        painter.join()


def _link_with_libm(job: Job, messages: str) -> tuple[str, ...]:
    """Flags for a second try, if all that the code lacks is in the C library.

    IREE's freestanding executables have no `exp`, `tanh` and the like for f64. A shared library finds them in the
    process that loads it.
    """
    missing = re.findall(r"undefined symbol: (\w+)", messages)
    if not missing or sys.platform != "linux" or any("llvmcpu-link-embedded" in flag for flag in job.flags):
        return ()
    spec, process = find_spec("iree.compiler"), ctypes.CDLL(None)
    if not (spec and spec.origin and all(hasattr(process, name) for name in missing)):
        return ()
    linker = shlex.quote(str(Path(spec.origin).with_name("_mlir_libs") / "iree-lld"))
    return "--iree-llvmcpu-link-embedded=false", f"--iree-llvmcpu-system-linker-path={linker} -flavor gnu"


def _failure(job: Job, status: int, stage: str, messages: str) -> CompileError:
    name = job.source.name
    where = f" for {job.target.backend}:{job.target.chip}" if job.target else ""
    details = condense(messages)
    if stage == "reading flags":
        return CompileError(f"The compiler refused a flag.\n{details}")
    if stage == "parsing" and status == 0:
        return CompileError(f"{name} is not valid MLIR.\n{details}")
    if target := re.search(r'legalize operation .stablehlo.custom_call.*?call_target_name = "([^"]+)', messages):
        return foreign_call(name, target[1])
    failed = Killed if was_killed(status, messages) else RecipeFailed
    if ending := cause(status):
        hint = "It may have run out of memory." if failed is Killed else "This is a fault in IREE."
        return failed(f"The compiler died ({ending}) on {name}{where}, {stage}. {hint}\n{details}".strip())
    return failed(f"{name} does not compile{where}.\n{details}")
