"""Calling a function in a new process, where a build that crashes or hangs does no harm."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from shortrt.compiler.driver.process import follow_parent, python_command, was_killed
from shortrt.errors import ArgumentError, CompileError, Error

T = TypeVar("T")


class Crashed(Error):
    """A subprocess died or ran out of time. It was `killed` from outside its work, `faulted` in it, or neither."""

    def __init__(self, message: str, killed: bool = False, faulted: bool = False) -> None:
        super().__init__(message)
        self.killed, self.faulted = killed, faulted

    def __reduce__(self) -> tuple[Any, ...]:
        return Crashed, (str(self), self.killed, self.faulted)


def apart(cache_folder: str | None, seconds: float | None, function: Callable[..., T], *args: Any) -> T:
    command = python_command("from shortrt.execution.isolation import main; main()")
    environment = os.environ | ({"SHORTRT_CACHE": cache_folder} if cache_folder else {})
    try:
        request = pickle.dumps((function, args))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentError(f"The inputs cannot be passed to a subprocess: {error}.\nGive NumPy arrays.") from None
    try:
        child = subprocess.run(command, input=request, capture_output=True, timeout=seconds, env=environment)
    except subprocess.TimeoutExpired:
        raise Crashed(f"did not finish in {seconds:.0f} s") from None
    except OSError as error:
        raise CompileError(f"Cannot start {sys.executable} to run a build: {error}.") from None
    if child.returncode:
        messages = child.stderr.decode(errors="replace").strip()
        last = messages.rpartition("\n")[2]
        how = f"crashed ({signal.strsignal(-child.returncode)})" if child.returncode < 0 else f"failed ({last})"
        killed = was_killed(child.returncode, last)
        raise Crashed(how, killed, child.returncode < 0 and not killed)
    result: T | Error = pickle.loads(child.stdout)
    if isinstance(result, Error):
        raise result
    return result


def main() -> None:
    """Call the function that comes on standard input, and answer with its result or its error."""
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    follow_parent()
    try:
        function, args = pickle.load(sys.stdin.buffer)
        result = function(*args)
    except Error as error:
        result = error
    with answer:
        pickle.dump(result, answer)
    os._exit(0)  # Threads of the function's may still be running.
