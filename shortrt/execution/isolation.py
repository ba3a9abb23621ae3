"""Objects and functions in a process of their own, where a build that crashes or hangs does no harm."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event, Lock, Timer
from typing import Any, Self, TypeVar

from shortrt.compiler.driver.endings import cause, is_fault, was_killed
from shortrt.compiler.driver.process import follow_parent, python_command
from shortrt.errors import ArgumentError, CompileError, Error

T = TypeVar("T")


class Crashed(Error):
    """A subprocess died or ran out of time. It was `killed` from outside its work, `faulted` in it, or neither."""

    def __init__(self, message: str, killed: bool = False, faulted: bool = False) -> None:
        super().__init__(message)
        self.killed, self.faulted = killed, faulted


class Remote:
    """The object that `make(*args)` gives, in another process. After a crash, the next call makes it anew."""

    def __init__(
        self, make: Callable[..., Any], *args: Any, seconds: float | None = None, environment: Mapping[str, str] = {}
    ) -> None:
        """`seconds` is the time for each call."""
        self._making, self._seconds, self._environment = (make, args), seconds, environment
        self._child: subprocess.Popen[bytes] | None = None
        self._cleanup, self._turn, self._is_closed = ExitStack(), Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        if child := self._child:
            child.kill()  # which also ends another thread's call
        with self._turn:
            self._end()

    def start(self) -> None:
        with self._turn:
            self._start()

    def call(self, method: str, *args: Any) -> Any:
        with self._turn:
            self._start()
            return self._exchange((method, args))

    def _start(self) -> None:
        if self._is_closed:
            raise Error("The process has been ended.")
        if self._child:
            return
        command, pipe = python_command("from shortrt.execution.isolation import serve; serve()"), subprocess.PIPE
        try:
            self._messages = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            options: dict[str, Any] = {"stderr": self._messages, "env": {**os.environ, **self._environment}}
            self._child = self._cleanup.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, **options))
        except OSError as error:
            raise CompileError(f"Cannot start {sys.executable} to run a build: {error}.") from None
        try:
            self._exchange(self._making)
        except Error:
            self._end()
            raise

    def _exchange(self, request: tuple[Any, ...]) -> Any:
        child = self._child
        assert child and child.stdin and child.stdout
        try:
            data = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ArgumentError(f"The inputs cannot be passed to a subprocess: {error}.\nGive NumPy arrays.") from None
        if self._is_closed:  # while it started
            child.kill()
        is_late = Event()

        def give_up() -> None:
            is_late.set()
            child.kill()

        alarm = Timer(self._seconds or 0, give_up)
        try:
            if self._seconds:
                alarm.start()
            child.stdin.write(data)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            crash = self._crash(child.wait())
            self._end()
            raise Crashed(f"did not finish in {self._seconds:.0f} s") if is_late.is_set() else crash from None
        finally:
            alarm.cancel()
        if isinstance(answer, Error):
            raise answer
        return answer

    def _crash(self, status: int) -> Crashed:
        self._messages.seek(0)
        last = self._messages.read().decode(errors="replace").strip().rpartition("\n")[2]
        killed = was_killed(status, last)
        how = f"crashed ({name})" if (name := cause(status)) else f"failed ({last})"
        return Crashed(how, killed, is_fault(status) and not killed)

    def _end(self) -> None:
        if self._child:
            self._child.kill()
        with suppress(OSError):  # from what is left in the pipe
            self._cleanup.close()
        self._child = None


def apart(cache_folder: str | None, seconds: float | None, function: Callable[..., T], *args: Any) -> T:
    """Call one function in a new process."""
    environment = {"SHORTRT_CACHE": cache_folder} if cache_folder else {}
    with Remote(partial, function, *args, seconds=seconds, environment=environment) as remote:
        result: T = remote.call("__call__")
        return result


def serve() -> None:
    """Make the object, then answer each call that comes on standard input with its result or its error."""
    gc.set_threshold(100_000)  # or else much of a short life goes on searches for garbage among what is imported
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    follow_parent()
    made = None
    while True:
        try:
            wanted, args = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # Threads of the object's may still be running.
        try:
            if made is None:
                made, answer = wanted(*args), None
            else:
                answer = getattr(made, wanted)(*args)
        except Error as error:
            answer = error
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
