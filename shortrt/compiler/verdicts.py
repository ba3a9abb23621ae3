"""What a check of a build finds, and how `build` is asked for one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

State = Literal["match", "differs", "unchecked"]


class OutputCheck(NamedTuple):
    """One output of a model. `error` is its largest absolute difference from the reference."""

    name: str
    error: float
    match: bool


class Outcome(NamedTuple):
    """What one call of a program gave: its results, or else a problem."""

    results: Sequence[Any] = ()
    problem: str = ""
    crashed: bool = False
    names: Sequence[str] = ()  # of the results


class Verdict(NamedTuple):
    state: State
    reason: str = ""
    outputs: tuple[OutputCheck, ...] = ()
    feed: Mapping[str, Any] | None = None  # the inputs that show a difference
    by_chance: bool = False  # the check was cut short from outside, and may go better next time


class Check(NamedTuple):
    """How builds are checked. Each name has its own entries in the cache. Both functions take the job first."""

    name: str
    judge: Callable[[Any, bytes], Verdict]
    locate: Callable[[Any, Verdict], str | None] = lambda job, verdict: None
    framework: str = ""  # the reference, if it is not ONNX Runtime

    @property
    def reference(self) -> str:
        return self.framework or "ONNX Runtime"


def unchecked(name: str, reason: str) -> Check:
    return Check(name, lambda job, program: Verdict("unchecked", reason))


CHECKED = "checked"  # the name of the check on made-up inputs
OFF = unchecked("off", "the check was turned off")
ELSEWHERE = unchecked("elsewhere", "it was compiled for a chip by name, not for a device that is here")
NO_REFERENCE = unchecked("", "MLIR has no reference")
