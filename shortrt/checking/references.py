"""What a build is compared with: ONNX Runtime for a graph, and for a framework's program that framework."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from shortrt.checking import comparing
from shortrt.checking.description import Description, NoReference, Rejected
from shortrt.checking.trials import Trial
from shortrt.compiler.frontends.sources import Exported
from shortrt.dtypes import Array, kind
from shortrt.errors import ArgumentError, Error
from shortrt.execution.isolation import Crashed

_MOST_CRASHES = 4
_INPUT_NOISE = 2e-5  # relative: it stands for all the rounding within a program whose steps cannot be reached


class Reference(Protocol):
    def describe(self) -> Description: ...

    def run(self, trial: Trial) -> list[Array]:
        """The right results."""

    def roundings(self, trial: Trial, expected: Sequence[Array]) -> Iterator[list[Array]]:
        """The errors of each output in runs that round otherwise, for as long as they can be made."""

    def open_outputs(self, trial: Trial, expected: Sequence[Array]) -> dict[int, str]:
        """The outputs that have more than one right result for these inputs, and why."""

    def second_opinion(self, trial: Trial) -> list[Array]:
        """Other results that are right too, or none."""


class GraphReference:
    """`call` calls a method of a `graphs.evaluator.Evaluator` by its name, usually in another process."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call, self._crashes = call, 0

    def ask(self, method: str, *args: Any) -> Any:
        try:
            return self._call(method, *args)
        except Crashed as error:
            self._crashes += 1
            if method == "describe" or self._crashes > _MOST_CRASHES:
                raise NoReference(f"ONNX Runtime {error}", error.killed) from None
            raise Rejected(f"ONNX Runtime {error}") from None

    @cached_property
    def _description(self) -> Description:
        return Description(*self.ask("describe"))

    def describe(self) -> Description:
        return self._description

    def run(self, trial: Trial) -> list[Array]:
        return list(self.ask("run", trial.feed))

    def roundings(self, trial: Trial, expected: Sequence[Array]) -> Iterator[list[Array]]:
        with suppress(Error):
            calm = self.ask("run_without_noise", trial.feed)
            # A graph that gives another shape than its framework is wrong, whatever rounding does to it.
            is_alike = list(map(comparing.is_alike, calm, expected))
            for seed in itertools.count():
                moved = map(comparing.errors, self.ask("run_with_noise", trial.feed, seed), calm)
                yield [errors if alike else errors[:0] for errors, alike in zip(moved, is_alike, strict=True)]

    def open_outputs(self, trial: Trial, expected: Sequence[Array], cases: Sequence[str] = ("nan",)) -> dict[int, str]:
        with suppress(Error):
            return dict(self.ask("open_outputs", trial.feed, cases))
        return {}

    def second_opinion(self, trial: Trial) -> list[Array]:
        with suppress(Error):
            return list(self.ask("second_opinion", trial.feed))
        return []


class FrameworkReference:
    """The framework runs in this process. The graph that its program became tells what rounding may do."""

    def __init__(self, exported: Exported, shapes: Mapping[str, Sequence[int]], graph: GraphReference) -> None:
        self._exported, self._shapes, self._graph = exported, shapes, graph

    @cached_property
    def _description(self) -> Description:
        return self._graph.describe()._replace(ports=self._exported.ports(self._shapes))

    def describe(self) -> Description:
        return self._description

    def run(self, trial: Trial) -> list[Array]:
        if self.describe().has_loop and trial.style and not self._graph_ends(trial):
            raise Rejected("the model's loop does not end")
        try:
            return self._exported.run(trial.feed)
        except Exception as error:  # the user's code, on sizes or values that it may not take
            reason = f"{self._exported.framework} rejects the inputs ({error})".partition("\n")[0][:300]
            if trial.style is None:
                raise ArgumentError(f"check: {reason}.\nGive what a call would take.") from None
            raise Rejected(reason) from None

    def _graph_ends(self, trial: Trial) -> bool:
        """Nothing could stop the framework, so ONNX Runtime goes first."""
        with suppress(Error):
            return bool(self._graph.ask("ends", trial.feed))
        return True

    def roundings(self, trial: Trial, expected: Sequence[Array]) -> Iterator[list[Array]]:
        yield from self._graph.roundings(trial, expected)
        # ONNX Runtime cannot run the graph, so only the inputs can be disturbed.
        for seed in itertools.count():
            try:
                moved = self.run(Trial([_disturbed(x, seed, at) for at, x in enumerate(trial.feed)], trial.style))
            except Error:
                return
            yield list(map(comparing.errors, moved, expected))

    def open_outputs(self, trial: Trial, expected: Sequence[Array]) -> dict[int, str]:
        outputs, found = self.describe().outputs, self._graph.open_outputs(trial, expected, ["ties"])
        if trial.style:
            # Made-up floats may lie outside a function's domain. A NaN that only the graph has is a fault.
            for at, reason in self._graph.open_outputs(trial, expected, ["nan"]).items():
                if kind(expected[at].dtype) != "f" or np.isnan(expected[at]).any():
                    found[at] = reason
        for _ in range(3):
            with suppress(Error):
                pairs = enumerate(zip(self.run(trial), expected, strict=True))
                varying = [at for at, pair in pairs if comparing.excess(*pair, outputs[at].tolerance) > 1]
                found |= {at: f"{outputs[at].name!r} is made of random numbers" for at in varying}
        return found

    def second_opinion(self, trial: Trial) -> list[Array]:
        return []


def _disturbed(x: Array, seed: int, at: int) -> Array:
    """Whole numbers stay, since they may be a mask. An odd seed has the noise of the one before, negated."""
    if kind(x.dtype) not in "fc":
        return x
    size = max(_INPUT_NOISE, float(ml_dtypes.finfo(x.dtype).eps)) * (-1) ** seed
    wide = x.astype(np.complex128 if kind(x.dtype) == "c" else np.float64)
    factors = 1 + size * np.random.default_rng([seed // 2, at]).uniform(-1, 1, x.shape)
    return np.asarray(np.where(wide == np.round(wide), wide, wide * factors)).astype(x.dtype)
