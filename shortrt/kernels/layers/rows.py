"""The inner loops of a product whose weights are read as a file has them: a vector holds the terms of one sum."""

import math

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value, static
from shortrt.kernels.layers.panels import Place, Sums
from shortrt.kernels.layers.sums import summing
from shortrt.kernels.weights.types import Weight

_AHEAD = 8192  # bytes that weights are prefetched by; the hardware's own prefetcher stops at each page's end


class Rows:
    """A weight [columns, depth] of any type of float, widened in registers."""

    groups = 1

    def __init__(self, k: Kernel, weight: Weight, rows: Index) -> None:
        self._k, self._weight, self._pointer = k, weight, weight.bind(k)
        self.columns, self._stride = map(static, weight.home.shape)
        # Rows and columns whose sums fill the registers. A GPU's thread takes little, so that there are many.
        tile = (2, 4) if k.machine.gpu else (4, 4) if k.machine.registers > 16 else (6, 2)
        self.rows, self._together = (1, 4) if rows == 1 else tile
        self.width = k.lanes if k.machine.gpu else 32
        self.work = weight.length * self.width * max(self.rows, 4) // k.lanes

    def multiply(self, place: Place) -> Sums:
        k, together, rows = self._k, self._together, [row(0) for row in place.rows]
        first = place.panel * self.width
        if k.machine.gpu:
            totals = list(map(k.fold, self._sums(rows, first, together)))
            return lambda r, _: totals[static(r)]
        # With one row a CPU waits for memory, which is fastest read in order: one column after the other.
        step, finished = 1 if self.rows == 1 else together, k.stack(self.rows * self.width)
        for column in k.range(0, k.at_most(self.width, self.columns - first), together):
            passes = [self._sums(rows, first + column + i, step) for i in range(0, together, step)]
            for r in range(self.rows):
                (finished + (column + r * self.width)).store(k.fold([x for sums in passes for x in sums[r]]))
        return lambda r, column: (finished + (r * self.width + column)).load()

    def _sums(self, rows: list[Pointer], first: Value, count: int) -> list[list[Value]]:
        """For each row and each of `count` columns, a vector whose lanes add up to their product."""
        k, depth = self._k, self._weight.length
        columns = [self._pointer + k.at_most(first + i, self.columns - 1) * self._stride for i in range(count)]
        line = 64 // WIDTHS[self._pointer.element]
        step = max(k.lanes, line if count == 1 else 0)
        sums = [k.lift(0)] * (len(rows) * count)

        def add(start: Index, length: int) -> None:
            for at in range(0, length, k.lanes):
                left = length - at if length - at < k.lanes else None
                factors = [(column + (start + at)).load(left) for column in columns]
                for r, row in enumerate(rows):
                    x = (row + (start + at)).load(left)
                    for i, factor in enumerate(factors, r * count):
                        sums[i] = k.fma(factor, x, sums[i])

        for start in summing(k, depth - depth % step, step, sums):
            ahead = columns[0] + (start * count + _AHEAD // 64 * line)
            for i in range(math.ceil(step * count / line)):
                (ahead + i * line).prefetch()
            add(start, step)
        add(depth - depth % step, depth % step)
        return [sums[i : i + count] for i in range(0, len(sums), count)]
