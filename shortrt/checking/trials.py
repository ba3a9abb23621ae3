"""Which inputs a build is tried on. What is most likely to show a fault comes first, since time may run out."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shortrt.checking import sizes
from shortrt.checking.axes import Axes, Shape, Sizes
from shortrt.checking.description import TOLERANCE, Description
from shortrt.checking.values import Floats, Style, make_up
from shortrt.compiler.driver.fingerprints import digest
from shortrt.dtypes import Array, kind

_SECONDS = 15  # after which no more trials are started, once the first few are done
_ALWAYS = 4  # kinds of trial that are made however long they take
_MOST_SECONDS = 5  # that a trial on larger inputs may take at worst
_MOST_GROWTH = 16  # of an input, from one trial to a larger one
_STEPS = 4  # by which sizes grow, after the first
_MOST_FIRST = 1 << 23  # elements of the first inputs, if their sizes are guessed
_MOST_GROWN = 1 << 21  # elements of larger inputs
_MOST_RESULTS = 1 << 24  # elements that the results of those may be expected to have


class Trial(NamedTuple):
    feed: list[Array]
    style: Style | None = None  # None for the user's own samples

    @property
    def key(self) -> str:
        return digest(repr([(x.dtype, x.shape, digest(x.tobytes())) for x in self.feed]).encode())


class Tried(NamedTuple):
    """Of a trial that both the reference and the build took."""

    seconds: float
    elements: int  # of its results
    has_nan: bool


Attempt = Callable[[Trial], Tried | None]
Candidate = tuple[Sizes, Style]


def explore(description: Description, attempt: Attempt) -> None:
    """Attempt each kind of trial, with other sizes or values until one is taken."""
    _Explorer(description, attempt).run()


class _Explorer:
    def __init__(self, description: Description, attempt: Attempt) -> None:
        self._description, self._attempt = description, attempt
        self._axes = Axes(description.ports)
        self._asked: dict[tuple[tuple[Shape, ...], Style], Tried | None] = {}
        self._seen: dict[str, Tried | None] = {}
        self._costs: list[tuple[list[int], Tried]] = []  # the elements of each input of a trial, and what it cost

    def run(self) -> None:
        deadline = time.monotonic() + _SECONDS
        if not (start := self._first_taken(itertools.product(sizes.first(self._axes), self._first_styles()))):
            return
        base, style = start
        ways = itertools.product(dict.fromkeys(["usual", style.integers]), self._usual_floats())
        made_up = (style._replace(floats=floats, integers=integers) for integers, floats in ways)
        usual = next((each for each in made_up if self._is_fruitful(base, each)), style)
        for count, candidates in enumerate(self._kinds(base, usual)):
            if count >= _ALWAYS and time.monotonic() > deadline:
                return
            self._first_taken(candidates)

    def _first_styles(self) -> list[Style]:
        has_example = self._axes.of_example() is not None
        usual = Style("example" if has_example else self._usual_floats()[0])
        return [usual, usual._replace(masks="zeros", integers="zeros"), usual._replace(integers="counts")]

    def _usual_floats(self) -> list[Floats]:
        """A loop that waits for a value to grow or to shrink is surest to end on positive ones."""
        return ["positive", "normal"] if self._description.has_loop else ["normal", "positive"]

    def _is_fruitful(self, base: Sizes, style: Style) -> bool:
        tried = self._try(base, style)
        return tried is not None and not tried.has_nan

    def _kinds(self, base: Sizes, usual: Style) -> Iterator[Iterable[Candidate]]:
        def sized(options: Iterable[Sizes], style: Style) -> Iterator[Candidate]:
            return ((each, one) for each in options for one in dict.fromkeys([style, usual]))

        def styled(**changes: str) -> list[Candidate]:
            return [(base, usual._replace(**changes))]  # type: ignore[arg-type]

        axes, description = self._axes, self._description
        yield sized(sizes.long(axes, base), usual._replace(masks="right"))
        yield styled(masks="empty row", integers="repeated") + styled(masks="empty row")
        yield styled(masks="left")
        yield [(dict.fromkeys(base, 1), usual)]
        for _ in range(_STEPS):  # each takes the largest sizes that the trials so far show to be affordable
            yield sized(sizes.long(axes, base), usual._replace(masks="right"))
            yield sized(sizes.many(axes, base), usual._replace(masks="holes"))
        yield from ([(each, usual)] for each in sizes.single(axes, base))
        yield sized(sizes.whole(axes, base), usual._replace(masks="left"))
        yield styled(floats="positive", masks="holes") + styled(floats="positive")
        yield styled(masks="right", integers="repeated")
        if sum(kind(port.dtype) == "f" and len(port.axes) > 1 for port in description.ports) > 1:
            yield styled(floats="weights")
        if description.has_loop:
            return
        yield styled(floats="halves")
        yield styled(integers="spread") + styled(integers="counts")
        yield styled(integers="negative")
        if all(output.tolerance == TOLERANCE for output in description.outputs):  # narrow floats would overflow
            yield styled(floats="large")
            yield styled(floats="small")

    def _first_taken(self, candidates: Iterable[Candidate]) -> Candidate | None:
        for wanted, style in candidates:
            for each in sizes.consistent(self._axes, wanted):
                if self._try(each, style):
                    return each, style
        return None

    def _try(self, chosen: Sizes, style: Style) -> Tried | None:
        if (shapes := self._axes.shapes(chosen)) is None:
            return None
        if (asked := (tuple(shapes), style)) not in self._asked:
            if not self._is_affordable(chosen, counts := list(map(math.prod, shapes))):
                return None
            trial = Trial(make_up(self._description.ports, self._description.roles, shapes, style), style)
            if (key := trial.key) not in self._seen:  # Many styles make no difference to this model's inputs.
                self._seen[key] = self._attempt(trial)
            self._asked[asked] = tried = self._seen[key]
            self._costs += [(counts, tried)] if tried else []
        return self._asked[asked]

    def _is_affordable(self, chosen: Sizes, counts: list[int]) -> bool:
        """From any earlier trial, results are taken to grow as the input that grows most, and time as its square.

        Attention over the pixels of an image does so, and would use up the memory as well.
        """
        if not self._costs:
            return not chosen or chosen == self._axes.of_example() or max(counts) <= _MOST_FIRST

        def growth(before: list[int]) -> float:
            return max((new / max(old, 1) for new, old in zip(counts, before, strict=True)), default=1)

        first = self._costs[0][0]
        if growth(first) <= 2:
            return True
        steps = [(growth(before), cost) for before, cost in self._costs if growth(before) <= _MOST_GROWTH]
        return sum(counts) - sum(first) <= _MOST_GROWN and any(
            factor * cost.elements <= _MOST_RESULTS and factor**2 * cost.seconds <= _MOST_SECONDS
            for factor, cost in steps
        )
