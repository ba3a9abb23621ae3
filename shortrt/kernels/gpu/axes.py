"""Several loops counted as one, so that a workgroup can share out their rounds, and how those move through memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import floordiv, mod, mul

from shortrt.kernels.language.pointers import Elements
from shortrt.kernels.language.values import Index, Value, product, unravel
from shortrt.kernels.primitives.expressions import MOST_ALIGNED, Expr, Size, parts, stride
from shortrt.kernels.primitives.scopes import Scope

Places = dict[Expr, Value]  # the variables of some loops
_NEIGHBOURS, _SECTOR = 32, 32  # threads whose loads are served together, and bytes that memory gives at a time
_ON_POSITIONS: dict[str, Callable[[int, int], int]] = {
    "times": mul,
    "divide": floordiv,
    "modulo": mod,
    "least": min,
    "greatest": max,
}


def rounds(loops: Iterable[Expr]) -> int:
    """How many there are likely to be."""
    return math.prod(loop.detail.likely for loop in loops)


def is_fixed(loops: Iterable[Expr]) -> bool:
    return all(isinstance(loop.detail.extent, int) for loop in loops)


def power_of_two(count: float, least: int, most: int) -> int:
    """The first that is no less than `count`, within bounds."""
    return min(max(1 << max(math.ceil(count) - 1, 0).bit_length(), least), most)


def is_always_computed(expr: Expr) -> bool:
    """For `parts`: whether all of its operands are."""
    return expr.op != "choose"


def loads_of(*roots: Expr) -> list[Expr]:
    return [expr for expr in parts(*roots) if expr.op == "load"]


def spread(loads: Iterable[Expr], loops: Sequence[Expr]) -> float:
    """How many pieces of memory neighbouring threads would read, if they took neighbouring rounds of these loops."""
    count, places = min(rounds(loops), _NEIGHBOURS), []
    for number in range(count):
        places.append(place := dict[Expr, int]())
        for loop in reversed(loops):
            number, place[loop] = divmod(number, max(loop.detail.likely, 1))
    pieces = {(x, _guess(x.args[0], place) * x.dtype.itemsize // _SECTOR) for x in loads for place in places}
    return len(pieces) * _NEIGHBOURS / count if count else 0


def _likely(size: Size) -> int:
    return size if isinstance(size, int) else int(size.likely)


def _guess(expr: Expr, place: Mapping[Expr, int]) -> int:
    """A position, with the other loops at their starts. One that is read from memory is taken to jump about."""
    if expr.op == "sum":
        factors, offset = expr.detail
        terms = zip(expr.args, factors, strict=True)
        return _likely(offset) + sum(_likely(factor) * _guess(term, place) for term, factor in terms)
    if expr.op in _ON_POSITIONS:
        a, b = (_guess(arg, place) for arg in expr.args)
        return _ON_POSITIONS[expr.op](a, (b or 1) if expr.op in ("divide", "modulo") else b)
    if expr.op in ("select", "choose"):
        return _guess(expr.args[1], place)
    return place.get(expr, 0) if expr.op == "loop" else _SECTOR * sum(place.get(loop, 0) for loop in expr.loops)


def _unit(size: Size, multiples: frozenset[Size]) -> int:
    if size in multiples:
        return MOST_ALIGNED
    return math.gcd(size, MOST_ALIGNED) if isinstance(size, int) else int(size.unit)


def alignment(position: Expr, multiples: frozenset[Size], without: Expr | None = None) -> int:
    """A power of two that is sure to divide a position, less one of its terms."""
    if position.op in ("least", "greatest"):
        return min(alignment(arg, multiples) for arg in position.args)
    if position.op != "sum":
        return 1
    factors, offset = position.detail
    terms = [(term, factor) for term, factor in zip(position.args, factors, strict=True) if term is not without]
    units = [_unit(factor, multiples) * alignment(term, multiples) for term, factor in terms]
    return min([_unit(offset, multiples), *units])


def _consecutive_loads(expr: Expr, loop: Expr) -> list[Expr]:
    found = parts(expr, enters=lambda part: is_always_computed(part) and part.op != "reduce")
    return [x for x in found if x.op == "load" and x.dtype.kind != "b" and stride(x.args[0], loop) == 1]


def unaligned_sizes(expr: Expr, loop: Expr) -> list[Size]:
    """The dynamic sizes that keep `read_run` from taking wide loads along a loop, unless they are multiples."""
    addresses = [load.args[0].detail for load in _consecutive_loads(expr, loop)]
    sizes = [size for factors, offset in addresses for size in (*factors, offset, loop.detail.extent)]
    return [size for size in sizes if not isinstance(size, int) and size.unit < MOST_ALIGNED]


class Axis:
    """Its rounds are numbered in row-major order. The loops of a reduction have `bounds`: each one's start and stop."""

    def __init__(self, scope: Scope, loops: Sequence[Expr], bounds: Sequence[Expr] = ()) -> None:
        self.loops, self._starts, self._extents = list(loops), Places(), list[Index]()
        self.longest_run = 1  # The rounds come in runs of so many, within which only the last loop moves.
        for at, loop in enumerate(loops):
            if loop.detail.is_whole:
                self._extents.append(scope.extent(loop))
                self.longest_run = _unit(loop.detail.extent, scope.multiples)
            else:
                start, stop = bounds[2 * at : 2 * at + 2]
                self._starts[loop] = scope.value(start)
                self._extents.append(scope.k.at_least(scope.value(stop) - self._starts[loop], 0))
                self.longest_run = min(alignment(start, scope.multiples), alignment(stop, scope.multiples))
        self.length = product(self._extents)

    @staticmethod
    def of(scope: Scope, reduction: Expr) -> "Axis":
        return Axis(scope, reduction.detail[1], reduction.args[1:])

    def places(self, number: Value) -> Places:
        pairs = zip(self.loops, unravel(number, self._extents), strict=True)
        return {loop: at + self._starts[loop] if loop in self._starts else at for loop, at in pairs}

    def at(self, scope: Scope, number: Value) -> Scope:
        return opened(scope, self.places(number))


def opened(scope: Scope, places: Places) -> Scope:
    scope = scope.inner()
    scope.starts |= places
    return scope


def read_run(scope: Scope, expr: Expr, places: Places, along: Axis, length: int) -> list[Value]:
    """An expression in `length` rounds of an axis, from a multiple of that on. Where it can, one load serves all."""
    if length == 1:
        return [opened(scope, places).value(expr)]
    loop, groups = along.loops[-1], scope.k.machine.workgroups
    scope = opened(scope, {other: at for other, at in places.items() if other is not loop})
    scope.prepare(expr)
    each = [scope.at(loop, places[loop] + step) for step in range(length)]
    for load in _consecutive_loads(expr, loop):
        buffer, address = scope.operands.buffers[load.detail], load.args[0]
        assert groups and isinstance(buffer, Elements)
        count = min(length, alignment(address, scope.multiples, loop), max(groups.widest // load.dtype.itemsize, 1))
        for first in range(0, length, count):
            found = (buffer + each[first].value(address)).get_aligned(count)
            for inner, x in zip(each[first:], found, strict=False):
                inner.known[load] = x
    return [inner.value(expr) for inner in each]
