"""A query's attention to some of its keys: its highest score, and relative to that its total weight and its mix."""

from collections.abc import Sequence
from typing import NamedTuple

from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Code, Index, Value, static, unravel
from shortrt.kernels.layers.attention.operands import LOWEST
from shortrt.kernels.targets.machine import Machine

MIX = 16  # where it begins in memory, after the highest score and the total


def partial_size(depth: int) -> int:
    return MIX + depth + -depth % MIX


class Partial(NamedTuple):
    highest: Value
    total: Value
    mix: Sequence[Value]

    @staticmethod
    def empty(k: Code, vectors: int, lanes: int = 0) -> "Partial":
        return Partial(k.lift(LOWEST, "f32", 1), k.lift(0, "f32", 1), [k.lift(0, "f32", lanes)] * vectors)

    @staticmethod
    def at(place: Pointer, columns: Sequence[Index]) -> "Partial":
        return Partial(place.read(), (place + 1).read(), [(place + (MIX + column)).load() for column in columns])

    @staticmethod
    def of(values: Sequence[Value]) -> "Partial":
        return Partial(values[0], values[1], values[2:])

    def values(self) -> list[Value]:
        return [self.highest, self.total, *self.mix]

    def store(self, place: Pointer, columns: Sequence[int]) -> None:
        for offset, x in zip((0, 1, *(MIX + column for column in columns)), self.values(), strict=True):
            (place + offset).store(x)

    def joined(self, later: "Partial") -> "Partial":
        """Joining an empty one changes no bit, so it does not matter who joins the pages, if it is in their order."""
        k = self.total.code
        top = k.at_least(self.highest, later.highest)
        fade, gain = exp_of_negative(self.highest - top), exp_of_negative(later.highest - top)
        pairs = zip(self.values()[1:], later.values()[1:], strict=True)
        return Partial.of([top, *(k.fma(old, fade, new * gain) for old, new in pairs)])


def finish(
    k: Kernel, first: Pointer, count: Index, sink: Value | None, target: Pointer, depth: int, columns: Sequence[Index]
) -> None:
    """Join some partials, and store these vectors of the result. A sink is a score that weighs no value."""
    for at in k.range(0, count, carry=(state := Partial.empty(k, len(columns)).values())):
        state[:] = Partial.of(state).joined(Partial.at(first + at * partial_size(depth), columns)).values()
    whole = Partial.of(state)
    if sink is not None:
        whole = whole.joined(Partial.empty(k, len(columns))._replace(highest=sink, total=k.lift(1, "f32", 1)))
    inverse = 1 / whole.total
    for column, x in zip(columns, whole.mix, strict=True):
        (target + column).store(x * inverse, depth - column if depth % k.lanes else None)


def merge(machine: Machine, result: Tensor, partials: Tensor, sinks: Tensor | None) -> Kernel:
    """From partials[token, head, split, :] into result[token, head, feature]. With one split, that is there already."""
    k = Kernel("merge", machine)
    (target, (tokens, heads, size)), (given, (*_, splits, _)) = k.update(result), k.input(partials)
    depth, scores, k.may_idle = static(size), k.input(sinks).pointer if sinks else None, not machine.gpu
    width = k.lanes if machine.gpu else depth  # of an item
    grid = [tokens * heads, -(-depth // width)]
    row, part = unravel(k.distribute(k.select(k.compare("eq", splits, 1), 0, grid[0] * grid[1]), splits * width), grid)
    columns: Sequence[Index] = [part * width] if machine.gpu else range(0, depth, k.lanes)
    sink = (scores + row % heads).read() if scores else None
    finish(k, given + row * splits * partial_size(depth), splits, sink, target + row * depth, depth, columns)
    return k
