"""The inner loops of a product of quantised weights in integers, on x86. The rows are rounded to 8 bits for it.

Each group of 32 numbers of a row becomes one cache line: its levels, its scale, and what each kind of weight must
subtract for its zero or its minimum. A tile's lines lie by group and then by row, the order in which they are read.
"""

from collections.abc import Callable, Sequence

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.layers.dots import Dot
from shortrt.kernels.layers.panels import Place, Sums, on_stack
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import AHEAD, STREAMS, Group, Packed
from shortrt.kernels.weights.types import GROUP, WeightType

LINE = 16  # words
TILE = 32  # rows for which a group of weights is unpacked once
# Places in a line. The sums of a group, and those of its two halves, are by what multiplies them.
_SCALE, _SUMS, _HALVES = 8, {1: 9, 8: 10, 16: 11, 128: 12}, {32: 13}
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits


def is_possible(machine: Machine) -> bool:
    return bool(machine.instructions.byte_pairs)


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


class Integers:
    groups = 1

    def __init__(self, k: Kernel, weight: Packed, rows: Index, lines: Pointer) -> None:
        self._k, self._weight, self._panel, self._total, self._lines = k, weight, weight.bind(k), rows, lines
        self.columns, self.rows = weight.columns, 1 if rows == 1 else TILE
        self._vectors = STREAMS if rows == 1 else 2 if k.machine.registers > 16 else 1
        self.width, self.work = self._vectors * k.lanes, weight.length * self._vectors * (2 if rows == 1 else 8)

    def multiply(self, place: Place) -> Sums:
        k, kind, count = self._k, self._weight.type, self._weight.length // GROUP
        panels = [self._panel(place.panel * self._vectors + v) for v in range(self._vectors)]
        if self.rows == 1:
            for block in k.range(0, count // kind.groups, carry=(totals := [k.lift(0)] * len(panels))):
                for number in k.range(0, kind.groups, carry=totals):
                    for v, panel in enumerate(panels):
                        panel.prefetch(block, AHEAD, number)
                        step = _Step(k, kind, panel.group(block, number))
                        totals[v] = step.add(self._lines + (block * kind.groups + number) * LINE, totals[v])
            return on_stack(k, totals, self.width)
        height, sums = k.at_most(self._total - place.top, TILE), k.stack(TILE * self.width)
        for at in k.range(0, height * self.width, k.lanes):
            (sums + at).store(k.lift(0))
        for group in k.range(0, count):
            steps = [_Step(k, kind, panel.group(group // kind.groups, group % kind.groups)) for panel in panels]
            for panel in panels:
                panel.prefetch(group // kind.groups, AHEAD, group % kind.groups)
            lines = self._lines + (place.top * count + group * height) * LINE
            for r in k.range(0, height):
                places = [sums + (r * self.width + v * k.lanes) for v in range(len(steps))]
                totals = [step.add(lines + r * LINE, at.load()) for step, at in zip(steps, places, strict=True)]
                for pointer, x in zip(places, totals, strict=True):
                    pointer.store(x)
        return lambda r, column: (sums + (r * self.width + column)).load()


class _Step:
    """One group of a panel, unpacked."""

    def __init__(self, k: Kernel, kind: WeightType, group: Group) -> None:
        self._k, self._kind, self._group, self._has = k, kind, group, k.machine.instructions
        # Without a dot product of bytes, a pair of products must fit 16 bits, which only signed levels of 8 bits do.
        self._signed = kind.bits == 8 and not self._has.dot_bytes
        words = [
            k.apply("arith.xori", group.levels(j), -0x7F7F7F80) if self._signed else group.levels(j) for j in range(8)
        ]
        self._words = [x.reinterpret("i8", 4 * k.lanes) for x in words]

    def add(self, line: Pointer, total: Value) -> Value:
        k, kind, share = self._k, self._kind, 8 // self._kind.scales
        scale = (line + _SCALE).read()
        for half, factor in enumerate(self._group.scales):
            pairs = [
                (self._words[j], Dot("u8", "i8").spread(line + j)) for j in range(half * share, (half + 1) * share)
            ]
            whole = self._dot(pairs).cast("sitofp", "f32")
            if kind.zero and not self._signed:
                place = _SUMS[kind.zero] if kind.scales == 1 else _HALVES[kind.zero] + half
                total = k.fma(k.fma(whole, scale, (line + place).read()), factor, total)
            else:
                total = k.fma(whole * scale, factor, total)
        return total if self._group.minimum is None else k.fma(self._group.minimum, (line + _SUMS[1]).read(), total)

    def _dot(self, pairs: Sequence[tuple[Value, Value]]) -> Value:
        k, has = self._k, self._has
        if has.dot_bytes:
            totals = [k.lift(0, "i32", k.lanes)] * 2
            for at, (weights, row) in enumerate(pairs):
                totals[at % 2] = k.instruction(has.dot_bytes, "i32", k.lanes, totals[at % 2], weights, row)
            return totals[0] + totals[1]
        run, totals = 2 ** max(7 - self._kind.bits, 0), []  # as many as add up within 16 bits
        for start in range(0, len(pairs), run):
            first, *others = (self._sums_of_two(*pair) for pair in pairs[start : start + run])
            ones = k.lift(1, "i16", 2 * k.lanes)
            totals.append(k.instruction(has.short_pairs, "i32", k.lanes, sum(others, first), ones))
        return sum(totals[1:], totals[0])

    def _sums_of_two(self, weights: Value, row: Value) -> Value:
        k, has = self._k, self._has
        if self._signed:  # the weights' signs move to the row
            if has.byte_signs:
                row = k.instruction(has.byte_signs, "i8", row.lanes, row, weights)
            else:
                row = k.select(k.compare("slt", weights, 0), -row, row)
            weights = abs(weights)
        return k.instruction(has.byte_pairs, "i16", 2 * k.lanes, weights, row)
