"""The inner loops of a product whose packed weights become floats in registers."""

from shortrt.kernels.kernel import Kernel
from shortrt.kernels.language import Index, Value, static
from shortrt.kernels.packed.layout import STREAMS, Packed, Panel, numbers
from shortrt.kernels.panels import Place, Sums, on_stack
from shortrt.kernels.pointers import Pointer

_FEW_ROWS = 2


class Widened:
    groups = 1

    def __init__(self, k: Kernel, weight: Packed, rows: Index) -> None:
        self._k, self._length, self._panel, self._total, self.columns = (
            k,
            weight.length,
            weight.bind(k),
            rows,
            weight.columns,
        )
        tile = (2, 1) if k.machine.gpu else (8, 3) if k.machine.registers > 16 else (6, 2)
        self.rows, self._vectors = (1, 1 if k.machine.gpu else STREAMS) if rows == 1 else tile
        self.width, self.work = self._vectors * k.lanes, weight.length * self._vectors * max(self.rows, 4)

    def multiply(self, place: Place) -> Sums:
        k, rows = self._k, [row(0) for row in place.rows]
        panels = [self._panel(place.panel * self._vectors + v) for v in range(self._vectors)]
        if k.machine.gpu:
            sums = self._sums(rows, panels)
            return lambda r, _: sums[static(r)]
        if self.rows == 1:
            return on_stack(k, self._sums(rows, panels), self.width)
        finished = k.stack(self.rows * self.width)
        for test, count in (("sle", _FEW_ROWS), ("sgt", self.rows)):
            for _ in k.when(k.compare(test, self._total - place.top, _FEW_ROWS)):
                for i, total in enumerate(self._sums(rows[:count], panels)):
                    (finished + i * k.lanes).store(total)
        return lambda r, column: (finished + (r * self.width + column)).load()

    def _sums(self, rows: list[Pointer], panels: list[Panel]) -> list[Value]:
        k, sums = self._k, [self._k.lift(0)] * (len(rows) * len(panels))
        for column, weights in numbers(k, panels, self._length, sums):
            for r, row in enumerate(rows):
                x = (row + column).read()
                for i, weight in enumerate(weights, r * len(panels)):
                    sums[i] = k.fma(x, weight, sums[i])
        return sums
