"""The inner loops of a product of quantised weights in integers. The rows are rounded to 8 bits for it.

Each group of 32 numbers of a row becomes one cache line: its levels, its scale, and what each kind of weight must
subtract for its zero or its minimum. A tile's lines lie by group and then by row, the order in which they are read.
"""

from collections.abc import Callable, Sequence
from itertools import chain

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.layers.dots import Dot, Squares, level_type, sums_of_four
from shortrt.kernels.layers.packed.streams import Streams
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import Group, Packed, Panel, as_float
from shortrt.kernels.weights.types import GROUP, PANEL, WeightType

LINE = 16  # words
TILE = 86  # rows for which a group of weights is unpacked once. At a power of two their lines would share a cache set.
# Places in a line. The sums of a group, and those of its two halves, are by what multiplies them.
_SCALE, _SUMS, _HALVES = 8, {1: 9, 8: 10, 16: 11, 128: 12}, {32: 13}
_FIRST_HALF = 15
_BYTES = Dot("i8", "i8")
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits


def is_possible(machine: Machine) -> bool:
    return bool(machine.instructions.byte_pairs) or level_type(machine) == "i8"


def round_row(k: Kernel, load: Callable[[Index], Value], length: int, lines: Pointer, step: Index) -> None:
    """`step` is the words from one of the row's lines to the next."""
    for number in k.range(0, length // GROUP):
        line, vectors = lines + number * step, [load(number * GROUP + at) for at in range(0, GROUP, k.lanes)]
        largest, *sizes = (x.cast("bitcast", "i32") & 0x7FFFFFFF for x in vectors)  # as bits, NaN is the largest
        for size in sizes:
            largest = k.at_least(largest, size)
        scale = k.fold([largest], k.at_least).cast("bitcast", "f32") / 127
        inverse = k.select(k.compare("ogt", scale, 1e-36), 1 / scale, 0)
        levels = [k.fma(x, inverse, _ROUNDER).cast("bitcast", "i32") - 0x4B400000 for x in vectors]
        for at, x in enumerate(levels):
            (line.view("i8") + at * k.lanes).store(x)
        half = len(levels) // 2
        sums = k.fold([sum(part[1:], part[0]) for part in (levels[:half], levels[half:])]).cast("sitofp", "f32") * scale
        (line + _SCALE).store(scale)
        for factor, place in _SUMS.items():
            (line + place).store((sums[0] + sums[1]) * -factor)
        for factor, place in _HALVES.items():
            (line + place).store(sums * -factor)
        (line + _FIRST_HALF).store(-sums[0])


class Integers(Streams):
    def __init__(self, k: Kernel, weight: Packed, rows: Index, number: int) -> None:
        self._streams = min(2 * PANEL // k.lanes, 4)
        super().__init__(k, weight, rows, number, TILE)
        self._together = 2 if k.machine.registers > 16 else 1  # vectors whose unpacked groups fit the registers

    def _one_row(self, lines: Pointer, panels: list[Panel]) -> list[Value]:
        k, kind, totals = self._k, self._weight.type, [self._k.lift(0)] * len(panels)
        for block in k.range(0, self._weight.length // kind.block, carry=totals):
            for number in k.range(0, kind.groups, carry=totals):
                for v, panel in enumerate(panels):
                    panel.prefetch(block, number)
                    step = _Step(k, kind, panel.group(block, number))
                    (totals[v],) = step.add([lines + (block * kind.groups + number) * LINE], [totals[v]])
        return totals

    def _many_rows(self, lines: Pointer, height: Value, panels: list[Panel], sums: Pointer) -> None:
        k, kind, at_once = self._k, self._weight.type, 1 + _BYTES.has_squares(self._k.machine)
        self._clear(sums, height)
        for group in k.range(0, self._weight.length // GROUP):
            steps = [_Step(k, kind, panel.group(group // kind.groups, group % kind.groups)) for panel in panels]
            for panel in panels:
                panel.prefetch(group // kind.groups, group % kind.groups)
            for top in k.range(0, height, at_once):
                rows = [top, k.at_most(top + 1, height - 1)][:at_once]  # an odd last row is its own neighbour
                given = [lines + (group * height + r) * LINE for r in rows]
                places = [[sums + (r * self.width + v * k.lanes) for r in rows] for v in range(len(steps))]
                totals = [step.add(given, [at.load() for at in own]) for step, own in zip(steps, places, strict=True)]
                for pointer, x in zip(chain(*places), chain(*totals), strict=True):
                    pointer.store(x)


def _negated_sum(line: Pointer, part: int, parts: int) -> Value:
    """Of the numbers in a whole group, or in one of its halves."""
    first = (line + (_FIRST_HALF if parts == 2 else _SUMS[1])).read()
    return (line + _SUMS[1]).read() - first if part else first


class _Step:
    """One group of a panel, unpacked."""

    def __init__(self, k: Kernel, kind: WeightType, group: Group) -> None:
        self._k, self._kind, self._group, self._has = k, kind, group, k.machine.instructions
        # Only `dot_bytes` takes unsigned levels of 8 bits. With `byte_pairs`, their sums would not fit 16.
        self._signed = kind.level_bits == 8 and not self._has.dot_bytes
        words = [group.levels(at) for at in range(8)]
        words = [word ^ -0x7F7F7F80 for word in words] if self._signed else words
        self._words = [x.reinterpret("i8", 4 * k.lanes) for x in words]
        self._zero = kind.zero - 128 * self._signed
        self._zeros = [as_float(zero - 128 if self._signed else zero) for zero in group.zeros]

    def add(self, lines: list[Pointer], totals: list[Value]) -> list[Value]:
        """For one row, or for two where the machine has squares."""
        k, share, minimums = self._k, 8 // self._kind.scales, self._group.minimums
        for half, factor in enumerate(self._group.scales):
            words = range(half * share, (half + 1) * share)
            sums = [self._dot(lines[0], words)] if len(lines) == 1 else self._squares(lines, words)
            terms = [self._centered(whole, line, half) for whole, line in zip(sums, lines, strict=True)]
            totals = [k.fma(term, factor, total) for term, total in zip(terms, totals, strict=True)]
        for half, minimum in enumerate(minimums):
            sums = [_negated_sum(line, half, len(minimums)) for line in lines]
            totals = [k.fma(minimum, each, total) for each, total in zip(sums, totals, strict=True)]
        return totals

    def _centered(self, whole: Value, line: Pointer, half: int) -> Value:
        """The row times the levels less their zero, from the product of both sets of levels."""
        k, is_halved = self._k, self._kind.scales == 2
        sums, scale = whole.cast("sitofp", "f32"), (line + _SCALE).read()
        if not self._zeros and not self._zero:
            return sums * scale
        if not self._zeros and self._zero in (places := _HALVES if is_halved else _SUMS):
            return k.fma(sums, scale, (line + (places[self._zero] + half)).read())
        negated = _negated_sum(line, half, self._kind.scales)
        return k.fma(sums, scale, negated * (self._zeros[half] if self._zeros else self._zero))

    def _squares(self, lines: list[Pointer], words: range) -> Sequence[Value]:
        squares = [self._k.lift(0, "i32", 4)] * 2
        for j in words[::2]:
            rows, columns = Squares.rows(lines[0] + j, lines[1] + j), Squares.columns(*self._words[j : j + 2])
            squares = [Squares.add(rows, each, square) for each, square in zip(columns, squares, strict=True)]
        return Squares.exchange(*squares)

    def _dot(self, line: Pointer, words: range) -> Value:
        k, has, pairs = self._k, self._has, [(self._words[j], _BYTES.spread(line + j)) for j in words]
        if name := has.dot_bytes or has.dot_signed:
            totals = [k.lift(0, "i32", k.lanes)] * 2
            for at, (weights, row) in enumerate(pairs):
                totals[at % 2] = k.instruction(name, "i32", k.lanes, totals[at % 2], weights, row)
            return totals[0] + totals[1]
        run = 2 ** max(8 - self._kind.level_bits - bool(has.byte_pairs), 0)  # as many as add up within 16 bits
        add_up = self._sums_by_pairs if has.byte_pairs else sums_of_four
        first, *others = (add_up(pairs[start : start + run]) for start in range(0, len(pairs), run))
        return sum(others, first)

    def _sums_by_pairs(self, pairs: Sequence[tuple[Value, Value]]) -> Value:
        k, (first, *others) = self._k, (self._sums_of_two(*pair) for pair in pairs)
        return k.instruction(self._has.short_pairs, "i32", k.lanes, sum(others, first), k.lift(1, "i16", 2 * k.lanes))

    def _sums_of_two(self, weights: Value, row: Value) -> Value:
        k, has = self._k, self._has
        if self._signed:  # the weights' signs move to the row
            if has.byte_signs:
                row = k.instruction(has.byte_signs, "i8", row.lanes, row, weights)
            else:
                row = k.select(k.compare("slt", weights, 0), -row, row)
            weights = abs(weights)
        return k.instruction(has.byte_pairs, "i16", 2 * k.lanes, weights, row)
