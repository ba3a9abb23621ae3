"""What a check of a build finds, and how `build` is asked for one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

State = Literal["match", "differs", "unchecked"]


class OutputCheck(NamedTuple):
    """One output of a model. `error` is its largest absolute difference from the reference."""

    name: str
    error: float
    match: bool


class Verdict(NamedTuple):
    state: State
    reason: str = ""
    outputs: tuple[OutputCheck, ...] = ()
    feed: Sequence[Any] | None = None  # the inputs that show a difference
    wrong: Sequence[int] = ()  # the outputs that differ for those
    by_chance: bool = False  # the check was cut short from outside, and may go better next time


class Place(NamedTuple):
    """Where a difference starts: at this node, or if it is not exact, at one shortly before it."""

    node: str
    is_exact: bool


class Checker(Protocol):
    """It checks the builds of one source."""

    def judge(self, job: Any, program: Path | bytes) -> Verdict: ...

    def locate(self, job: Any, verdict: Verdict) -> Place | None: ...


class Check(NamedTuple):
    """How builds are checked. Each name has its own entries in the cache. `open` takes the first job for a source."""

    name: str
    open: Callable[[Any], AbstractContextManager[Checker]]
    framework: str = ""  # the reference, if it is not ONNX Runtime

    @property
    def reference(self) -> str:
        return self.framework or "ONNX Runtime"


class _NoChecker(NamedTuple):
    reason: str

    def judge(self, job: Any, program: Path | bytes) -> Verdict:
        return Verdict("unchecked", self.reason)

    def locate(self, job: Any, verdict: Verdict) -> None:
        return None


def _unchecked(name: str, reason: str) -> Check:
    return Check(name, lambda job: nullcontext(_NoChecker(reason)))


CHECKED = "checked"  # the name of the check on made-up inputs alone
OFF = _unchecked("off", "the check was turned off")
ELSEWHERE = _unchecked("elsewhere", "it was compiled for a chip by name, not for a device that is here")
NO_REFERENCE = _unchecked("", "MLIR has no reference")
