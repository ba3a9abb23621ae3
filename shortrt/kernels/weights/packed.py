"""Weights that were laid out ahead of time, and how a kernel reads them. Every number keeps its value.

A panel is as many columns as a vector has lanes. It is a run of blocks, and in a block each field is stored for all the
columns in turn. A quantised block has its scales, perhaps a minimum or zeros, and then groups of 32 levels. Each may
begin with whole numbers that multiply the scale and the minimum. A word has a byte for each of four levels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.weights.types import GROUP, WeightType

_AHEAD = 64  # bytes of a column that weights are prefetched by; the hardware's own prefetcher stops at each page's end
STREAMS = 4  # panels that one row meets together, since a core reads several places faster than one
_EACH_BYTE = 0x01010101


class Packed(NamedTuple):
    """A matrix [columns, length] in a tensor of words."""

    home: Tensor
    type: WeightType
    columns: int
    length: int

    def bind(self, k: Kernel) -> Callable[..., "Panel"]:
        """A function from a panel's number, and perhaps one of its lanes, to that panel."""
        start, size = k.input(self.home).pointer.view("u8"), -(-self.length // self.type.block) * self.type.stride
        last = (self.columns - 1) // k.lanes
        return lambda number, lane=None: Panel(start + k.at_most(number, last) * (size * k.lanes), self.type, lane)


class Group(NamedTuple):
    scales: list[Value]
    minimum: Value | None
    zeros: list[Value]  # one for each scale, if they are stored
    levels: Callable[[int, Index], Value]  # of one of its two halves, one of the four words


@dataclass(frozen=True)
class Panel:
    start: Pointer
    type: WeightType
    lane: Value | None = None  # to read one column alone

    def _field(self, offset: Index, element: str) -> Value:
        place = (self.start + offset * self.start.code.lanes).view(element)
        return place.load() if self.lane is None else (place + self.lane).read()

    def after(self, count: Index) -> "Panel":
        """Without its first numbers, which are whole blocks."""
        return replace(self, start=self.start + count // self.type.block * (self.type.stride * self.start.code.lanes))

    def prefetch(self, block: Index, group: Index = 0) -> None:
        size, ahead = (count * self.start.code.lanes for count in (self.type.stride, _AHEAD))
        for line in range(0, size // self.type.groups, 64):
            (self.start + (block * size + group * (size // self.type.groups) + (ahead + line))).prefetch()

    def float(self, block: Index, at: int) -> Value:
        """Two of bf16 share a word, from which one instruction widens either."""
        kind, start = self.type, block * self.type.stride
        if kind.element != "bf16":
            return self._field(start + at * kind.bits // 8, kind.element)
        word = self._field(start + at // 2 * 4, "i32")
        return (word & -(1 << 16) if at % 2 else word << 16).cast("bitcast", "f32")

    def group(self, block: Index, number: Index) -> Group:
        k, kind, start = self.start.code, self.type, block * self.type.stride
        width, count = WIDTHS[kind.scale_type], kind.own_scales + kind.has_minimum
        scales = [self._field(start + at * width, kind.scale_type) for at in range(count)]
        minimum, first_zero = scales.pop() if kind.has_minimum else None, start + count * width
        places = [at * WIDTHS[kind.zero_type] for at in range(kind.own_scales)] if kind.zero_type else []
        zeros = [self._field(first_zero + at, kind.zero_type) for at in places]
        start = start + kind.head + number * (kind.factors + 4 * kind.bits)
        if kind.factors:
            factors = [self._field(start + at, "i8").cast("sitofp", "f32") for at in range(kind.factors)]
            scales, minimum = [scales[0] * x for x in factors[: kind.scales]], minimum and minimum * factors[-1]

        def word(at: Index) -> Value:
            return self._field(start + kind.factors + at * 4, "i32")

        def levels(half: int, at: Index) -> Value:
            j = at + 4 * half
            if kind.bits == 8:
                return word(j)
            low, extra = word(at) >> 4 * half & 15 * _EACH_BYTE, kind.bits - 4
            if not extra:
                return low
            high, place, mask = word(4 + j * extra // 8), j * extra % 8, ((1 << extra) - 1 << 4) * _EACH_BYTE
            if isinstance(place, int):
                return low | (high >> place - 4 if place > 4 else high << 4 - place) & mask
            return low | high >> k.integer(place) << 4 & mask

        return Group(scales, minimum, zeros, levels)


def numbers(k: Kernel, panels: list[Panel], length: int, carry: list[Value]) -> Iterator[tuple[Index, list[Value]]]:
    """Loops over a row: each place, and the weights there."""
    kind = panels[0].type
    if kind.element:
        whole = length // kind.block
        for block in k.range(0, whole, carry=carry):
            for panel in panels:
                panel.prefetch(block)
            yield from ((block * kind.block + at, [p.float(block, at) for p in panels]) for at in range(kind.block))
        yield from (
            (whole * kind.block + at, [p.float(whole, at) for p in panels]) for at in range(length % kind.block)
        )
        return
    for number in k.range(0, length // GROUP, carry=carry):
        groups = [panel.group(number // kind.groups, number % kind.groups) for panel in panels]
        for panel in panels:
            panel.prefetch(number // kind.groups, number % kind.groups)
        for j in k.range(0, 4, carry=carry):
            for half in (0, 1):
                words, first = [_widened(k, kind, group, half, j) for group in groups], number * GROUP + j * 4
                yield from ((first + (16 * half + at), [word[at] for word in words]) for at in range(4))


def _widened(k: Kernel, kind: WeightType, group: Group, half: int, j: Index) -> list[Value]:
    """The four numbers of a word."""
    own = half % kind.scales
    word, scale, zero = group.levels(half, j), group.scales[own], group.zeros[own] if group.zeros else kind.zero
    if isinstance(zero, Value) and not zero.is_float and kind.bits == 4:  # one addition moves all four levels
        word, zero = word + (16 - zero) * _EACH_BYTE, 16
    levels = [(word >> 8 * at & 255).cast("sitofp", "f32") for at in range(4)]
    if isinstance(zero, Value):
        return [(level - as_float(zero)) * scale for level in levels]
    offset = scale * -zero  # exact, since that is a power of two
    if group.minimum:
        offset = offset - group.minimum if zero else -group.minimum
    return [k.fma(level, scale, offset) for level in levels]


def as_float(x: Value) -> Value:
    return x if x.is_float else x.cast("sitofp", "f32")
