"""Sums of which a thread takes a square of results, so that each element that it loads serves a whole row of them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shortrt.kernels import arithmetic
from shortrt.kernels.language.values import Index, Value, ceil_div
from shortrt.kernels.primitives.expressions import Expr, Nest, parts
from shortrt.kernels.primitives.reductions import BLOCK, identity
from shortrt.kernels.primitives.scopes import Scope

_SIDES = (4, 2)
_LEAST_THREADS = 1 << 14  # that tiles must leave, since a GPU hides the time of a load only behind other threads
_LEAST_TERMS = 16


class Tile(NamedTuple):
    total: Expr  # a sum over whole loops
    rows: Expr
    columns: Expr
    side: int

    def extent(self, scope: Scope, loop: Expr) -> Index:
        """How many threads share one of the nest's loops."""
        return ceil_div(scope.extent(loop), self.side) if loop in (self.rows, self.columns) else scope.extent(loop)


def find_tile(nest: Nest) -> Tile | None:
    """As in a product or a convolution, each of two loops must leave some load of the terms where it is."""
    reductions = [expr for expr in parts(nest.value) if expr.op == "reduce"]
    if len(reductions) != 1 or nest.serial or reductions[0] not in parts(nest.value, enters=_is_always_computed):
        return None
    (total,), (operator, summed) = reductions, reductions[0].detail
    if operator != "Add" or not all(loop.detail.is_whole for loop in summed) or _rounds(summed) < _LEAST_TERMS:
        return None
    loads = [expr for expr in parts(total.args[0]) if expr.op == "load" and expr.loops.intersection(summed)]

    def unmoved(loop: Expr) -> set[Expr]:
        return {load for load in loads if loop not in load.loops}

    for side in _SIDES:
        long = [loop for loop in reversed(nest.loops) if loop in total.loops and loop.detail.likely >= 2 * side]
        pairs = ((a, b) for b in long for a in long if unmoved(a) - unmoved(b) and unmoved(b) - unmoved(a))
        if (pair := next(pairs, None)) and _rounds(nest.loops) >= _LEAST_THREADS * side**2:
            return Tile(total, *pair, side)
    return None


def _is_always_computed(expr: Expr) -> bool:
    return expr.op != "choose"


def _rounds(loops: tuple[Expr, ...]) -> int:
    return math.prod(loop.detail.likely for loop in loops)


def results(scope: Scope, tile: Tile, corner: dict[Expr, Value]) -> Iterator[Scope]:
    """A loop over the results of a thread's tile, each in a scope that knows its sum.

    A tile's rows and columns lie far apart, so that neighbouring threads still read neighbouring elements.
    """
    k, side, (term, *_), (*outer, innermost) = scope.k, tile.side, tile.total.args, tile.total.detail[1]

    def place(loop: Expr, at: Index) -> Value:
        return corner[loop] + at * tile.extent(scope, loop)

    # A tile that hangs over the edge repeats the last row or column, and drops the repeats below.
    rows, columns = ([k.at_most(place(n, at), scope.extent(n) - 1) for at in range(side)] for n in corner)

    def add_terms(inner: Scope, sums: list[Value]) -> None:
        down, across = [inner.at(tile.rows, at) for at in rows], [inner.at(tile.columns, at) for at in columns]
        for line in (*down, *across):
            line.prepare(term)
        for at in range(side**2):
            both = down[at // side].at(tile.columns, columns[at % side])
            both.known |= across[at % side].known
            sums[at] = arithmetic.compute(k, "Add", [sums[at], both.value(term)], [term.dtype] * 2)

    def walk(around: Scope, loops: list[Expr], totals: list[Value]) -> None:
        if loops:
            for inner in around.rounds(loops[0], 0, scope.extent(loops[0]), carry=totals):
                walk(inner, loops[1:], totals)
            return
        for start in k.range(0, scope.extent(innermost), BLOCK, carry=totals):
            block = [zero] * side**2
            for inner in around.rounds(
                innermost, start, k.at_most(start + BLOCK, scope.extent(innermost)), carry=block
            ):
                add_terms(inner, block)
            totals[:] = (
                arithmetic.compute(k, "Add", pair, [term.dtype] * 2) for pair in zip(totals, block, strict=True)
            )

    zero = identity(k, "Add", term.dtype, 1)
    walk(scope, outer, totals := [zero] * side**2)
    for number in k.range(0, side**2):  # not unrolled, since what follows a sum may be long
        row, column = place(tile.rows, number // side), place(tile.columns, number % side)
        exists = k.compare("slt", row, scope.extent(tile.rows)) & k.compare("slt", column, scope.extent(tile.columns))
        for _ in k.when(exists):
            inner = scope.at(tile.rows, row).at(tile.columns, column)
            inner.known[tile.total] = totals[0]
            for at in range(1, side**2):
                inner.known[tile.total] = k.select(k.compare("eq", number, at), totals[at], inner.known[tile.total])
            yield inner
