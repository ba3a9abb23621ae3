"""The loops of one kernel. Each axis starts as one loop, and is split where a reshape asks for that."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from shortrt.compiler.backend import positions
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.primitives.expressions import Expr, Span, make


class Walk(NamedTuple):
    position: Expr  # which takes each value below the size of an axis
    loops: list[Expr]


class Loops:
    def __init__(self, factors: Mapping[Hashable, list[Size]] = {}) -> None:
        self._factors = dict(factors)  # for each axis, the extents of its loops
        self._owners: dict[Expr, tuple[Hashable, int]] = {}  # for each loop, its axis and its place among those

    def with_split(self, loop: Expr, inner: Size) -> "Loops":
        """A fresh start, in which a loop will be two."""
        axis, at = self._owners[loop]
        before = self._factors[axis]
        after = [*before[:at], sizes.exactly(before[at], inner), inner, *before[at + 1 :]]
        return Loops(self._factors | {axis: after})

    def single(self, extent: Size, is_whole: bool) -> Expr:
        """A loop that is never split."""
        return self._new(extent, is_whole, may_split=False, owner=(None, 0))

    def walk(self, axis: Hashable, size: Size, may_split: bool = True) -> Walk:
        factors = self._factors.setdefault(axis, [] if size == 1 else [size])
        loops = [self._new(extent, True, may_split, (axis, at)) for at, extent in enumerate(factors)]
        return Walk(positions.total((loop, sizes.product(factors[at + 1 :])) for at, loop in enumerate(loops)), loops)

    def _new(self, extent: Size, is_whole: bool, may_split: bool, owner: tuple[Hashable, int]) -> Expr:
        span = Span(len(self._owners), positions.wrap(extent), sizes.likely(extent), is_whole, may_split)
        self._owners[loop := make("loop", None, (), span)] = owner
        return loop
