"""Weights that were laid out ahead of time, and how a kernel reads them. Every number keeps its value.

A panel is 16 columns, for every device. It is a run of blocks, and in a block each field is stored for all the
columns in turn. A quantised block has its scales, perhaps a minimum or zeros, and then groups of 32 levels. Each may
begin with whole numbers that multiply the scale and the minimum. A word has a byte for each of four levels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.weights.packing import EACH_BYTE
from shortrt.kernels.weights.types import GROUP, PANEL, WeightType

_AHEAD = 4096  # bytes that a core has asked for at any time; the hardware's own prefetcher stops at each page's end


class Packed(NamedTuple):
    """A matrix [columns, length] in a tensor of words, or several such in turn."""

    home: Tensor
    type: WeightType
    columns: int
    length: int


class Columns:
    """A kernel's way to them. Columns beyond the last panel repeat that."""

    def __init__(self, k: Kernel, weight: Packed) -> None:
        self._k, self._weight, self._start = k, weight, k.input(weight.home).pointer.view("u8")

    def vectors(self, first: Value, count: int, matrix: Index = 0) -> list["Panel"]:
        """Some vectors of columns, of which the first begins at a multiple of all their lanes."""
        lanes = self._k.lanes
        streams = max(count * lanes // PANEL, 1)
        starts = range(0, count * lanes, lanes)
        return [self._panel(first + at, matrix, lanes, 0 if at % PANEL else streams) for at in starts]

    def single(self, column: Value) -> "Panel":
        return self._panel(column, 0, 1, 1)

    def _panel(self, column: Value, matrix: Index, lanes: int, streams: int) -> "Panel":
        _, kind, columns, length = self._weight
        number = self._k.at_most(column // PANEL, (columns - 1) // PANEL)
        nbytes = kind.matrix_bytes(PANEL, length)
        start = self._start + (matrix * kind.matrix_bytes(columns, length) + number * nbytes)
        return Panel(start, kind, 0 if lanes == PANEL else column % PANEL, lanes, streams, nbytes, nbytes)


class Group(NamedTuple):
    scales: list[Value]
    minimums: list[Value]  # none, one, or one for each scale
    zeros: list[Value]  # one for each scale, if they are stored
    levels: Callable[[Index], Value]  # one of its eight words


@dataclass(frozen=True)
class Panel:
    """Some columns of one, as the lanes of a vector."""

    start: Pointer
    type: WeightType
    column: Index
    lanes: int
    streams: int  # the panels that are read together, or 0 if another vector prefetches for this one
    nbytes: int  # of a whole panel
    left: Index  # bytes from `start` to its end

    def _field(self, offset: Index, element: str) -> Value:
        return ((self.start + offset * PANEL).view(element) + self.column).load(lanes=self.lanes)

    def after(self, count: Index) -> "Panel":
        """Without its first numbers, which are whole blocks."""
        skipped = count // self.type.block * (self.type.stride * PANEL)
        return replace(self, start=self.start + skipped, left=self.left - skipped)

    def prefetch(self, block: Index, group: Index = 0) -> None:
        """Past its end lies a neighbour that has been read, so it goes on with the panel that will take its place."""
        if not self.streams or (k := self.start.code).machine.gpu:
            return
        size = self.type.stride * PANEL
        ahead = k.lift(block * size + group * (size // self.type.groups) + _AHEAD // max(self.streams, 2), "index")
        ahead = k.select(k.compare("slt", ahead, self.left), ahead, ahead + (self.streams - 1) * self.nbytes)
        for line in range(0, size // self.type.groups, 64):
            (self.start + ahead + line).prefetch()

    def pair(self, block: Index, at: int) -> Value:
        """Two of bf16 share a word, from which one instruction widens either."""
        return self._field(block * self.type.stride + at * 4, "i32")

    def float(self, block: Index, at: int) -> Value:
        kind = self.type
        if kind.element != "bf16":
            return self._field(block * kind.stride + at * kind.bits // 8, kind.element)
        word = self.pair(block, at // 2)
        return (word & -(1 << 16) if at % 2 else word << 16).cast("bitcast", "f32")

    def group(self, block: Index, number: Index) -> Group:
        kind, start = self.type, block * self.type.stride
        width, count = WIDTHS[kind.scale_type], kind.own_scales + kind.has_minimum
        floats = [self._scale(start + at * width) for at in range(count)]
        scales, minimums = floats[: kind.own_scales], floats[kind.own_scales :]
        places = [at * WIDTHS[kind.zero_type] for at in range(kind.own_scales)] if kind.zero_type else []
        zeros = [self._field(start + count * width + at, kind.zero_type) for at in places]
        start = start + kind.head + number * (kind.factors + 4 * kind.bits)
        if kind.factors:
            whole = [self._field(start + at, "u8" if kind.joins_factors else "i8") for at in range(kind.factors)]
            if kind.joins_factors:
                whole = [*(x & 15 for x in whole), *(x >> 4 for x in whole)]
            factors = list(map(as_float, whole))
            scales = [scales[0] * x for x in factors[: kind.scales]]
            minimums = [minimums[0] * x for x in factors[kind.scales :]]
        return Group(scales, minimums, zeros, lambda at: self._levels(start + kind.factors, at))

    def _scale(self, offset: Index) -> Value:
        k, x = self.start.code, self._field(offset, self.type.scale_type)
        if x.is_float:
            return x
        return k.select(k.compare("ult", x, 2), (x + 1) << 21, (x - 1) << 23).cast("bitcast", "f32")

    def _levels(self, start: Index, at: Index) -> Value:
        kind, low = self.type, self.type.low_bits
        word = self._bits(start, at, low, 0)
        if kind.bits > low:
            word |= self._bits(start + 4 * low, at, kind.bits - low, low)
        return _looked_up(word, kind.table) if kind.table else word

    def _bits(self, start: Index, at: Index, bits: int, place: int) -> Value:
        """Of one word of levels, the bits that the packer has narrowed together, from the bit `place` of each byte."""
        word, shift = self._field(start + at % bits * 4, "i32"), at - at % bits
        if bits == 8:
            return word
        if isinstance(shift, int):
            moved = word >> shift - place if shift > place else word << place - shift
        else:
            moved = word >> word.code.integer(shift) << place
        return moved & ((1 << bits) - 1 << place) * EACH_BYTE


def _looked_up(word: Value, table: tuple[int, ...]) -> Value:
    """For each byte, which is below 16, that entry of the table."""
    k, count = word.code, 4 * word.lanes
    if (name := k.machine.instructions.pick_bytes) and word.lanes == k.lanes:
        entries = k.op(f"arith.constant dense<{list(table) * (count // 16)}> : vector<{count}xi8>", "i8", count)
        return k.instruction(name, "i8", count, entries, word.reinterpret("i8", count)).reinterpret("i32", k.lanes)
    choices = [k.lift(entry * EACH_BYTE, "i32", word.lanes) for entry in table]
    for bit in range(4):
        is_set = (word >> bit & EACH_BYTE) * 255
        choices = [(even ^ odd) & is_set ^ even for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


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
    word, scale, zero = group.levels(j + 4 * half), group.scales[own], group.zeros[own] if group.zeros else kind.zero
    if isinstance(zero, Value) and not zero.is_float and kind.bits == 4:  # one addition moves all four levels
        word, zero = word + (16 - zero) * EACH_BYTE, 16
    levels = [(word >> 8 * at & 255).cast("sitofp", "f32") for at in range(4)]
    if isinstance(zero, Value):
        return [(level - as_float(zero)) * scale for level in levels]
    offset = scale * -zero  # exact, since that is a power of two
    if group.minimums:
        minimum = group.minimums[half % len(group.minimums)]
        offset = offset - minimum if zero else -minimum
    return [k.fma(level, scale, offset) for level in levels]


def as_float(x: Value) -> Value:
    return x if x.is_float else x.cast("sitofp", "f32")
