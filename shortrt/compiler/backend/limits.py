"""The numbers that a kernel must be able to count to, where its positions have only 32 bits."""

from functools import cache

from shortrt.compiler.backend import positions
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.primitives.expressions import Expr, Nest, parts

MOST_IN_32_BITS = 2**31 - 2**23  # which leaves room for a grid's step beyond the last item


@cache
def counts(nest: Nest) -> list[Size]:
    """A sum of positions may wrap around on its way, but not where it is divided, compared or made a number."""
    found = [sizes.product(map(positions.extent, nest.loops))]
    for expr in parts(nest.address, nest.value):
        if expr.op == "reduce":
            found += map(positions.extent, expr.detail[1])
        elif expr.op in ("divide", "modulo", "less", "equal", "least", "greatest", "number"):
            found += map(_bound, expr.args)
    return list(dict.fromkeys(found))


@cache
def _bound(expr: Expr) -> Size:
    """What a position cannot exceed, with either sign."""
    if expr.op == "sum":
        terms = (sizes.times(_bound(term), _absolute(factor)) for term, factor in positions.terms(expr))
        return sizes.normal(sum(terms, _absolute(positions.offset(expr))))
    if expr.op == "loop":
        return positions.extent(expr)
    if expr.op == "position":
        return positions.unwrap(expr.detail)
    if expr.op == "parameter":  # an offset within a buffer
        return 0
    first, second = map(_bound, expr.args[-2:])
    if expr.op == "divide":
        return first if expr.args[1].args else sizes.quotient(first, second)
    if expr.op == "modulo":
        return second
    return sizes.times(first, second) if expr.op == "times" else sizes.greatest(first, second)


def _absolute(size: Size) -> Size:
    return sizes.greatest(size, sizes.times(size, -1))
