"""The inner loops of a product whose packed weights become floats: in registers, or for many rows on the stack."""

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, static
from shortrt.kernels.layers.packed.streams import Streams
from shortrt.kernels.layers.panels import Place, Sums, accumulate
from shortrt.kernels.weights.packed import Columns, Packed, Panel, numbers
from shortrt.kernels.weights.types import LONGEST_BLOCK

_SUMS = 2112  # floats on the stack, whose rows share the widening
_PIECE = 4096  # weights that are widened together, and stay in the first-level cache
_FEW_ROWS = 4


def _in_registers(k: Kernel, rows: list[Pointer], panels: list[Panel], length: int) -> list[Value]:
    sums = [k.lift(0)] * (len(rows) * len(panels))
    for column, weights in numbers(k, panels, length, sums):
        for r, row in enumerate(rows):
            x = (row + column).read()
            for i, weight in enumerate(weights, r * len(panels)):
                sums[i] = k.fma(x, weight, sums[i])
    return sums


class Widened(Streams):
    def __init__(self, k: Kernel, weight: Packed, rows: Index, number: int) -> None:
        self._tile, self._together = (6, 2) if k.machine.registers <= 16 else (8, 2) if k.lanes > 4 else (6, 4)
        super().__init__(k, weight, rows, number, _SUMS // (self._together * k.lanes * self._tile) * self._tile)

    def _one_row(self, row: Pointer, panels: list[Panel]) -> list[Value]:
        return _in_registers(self._k, [row], panels, self._weight.length)

    def _many_rows(self, first: Pointer, height: Value, panels: list[Panel], sums: Pointer) -> None:
        k, width, length = self._k, len(panels) * self._k.lanes, self._weight.length
        floats = k.stack(LONGEST_BLOCK * width, shared=-1)
        step = min(max(_PIECE // width, panels[0].type.block), LONGEST_BLOCK)

        def piece(start: Index, depth: int) -> None:
            for column, weights in numbers(k, [panel.after(start) for panel in panels], depth, []):
                for v, weight in enumerate(weights):
                    (floats + (column * width + v * k.lanes)).store(weight)
            for top in k.range(0, height, self._tile):
                for test, count in (("sle", _FEW_ROWS), ("sgt", self._tile)):
                    for _ in k.when(k.compare(test, height - top, _FEW_ROWS)):
                        rows = [first + (k.at_most(top + r, height - 1) * length + start) for r in range(count)]
                        lines = [sums + (top + r) * self.width for r in range(count)]
                        places = [line + at for line in lines for at in range(0, width, k.lanes)]
                        accumulate(k, totals := [each.load() for each in places], rows, floats, depth)
                        for each, total in zip(places, totals, strict=True):
                            each.store(total)

        self._clear(sums, k.at_most(height + self._tile, self.rows))
        for start in k.range(0, length - length % step, step):
            piece(start, step)
        if length % step:
            piece(length - length % step, length % step)


class OnGpu:
    """A thread takes one vector of columns through a few rows."""

    groups, rows = 1, 2

    def __init__(self, k: Kernel, weight: Packed, rows: Index, number: int) -> None:
        self._k, self._length, self._columns = k, weight.length, Columns(k, weight)
        self.columns, self.width, self.work = weight.columns, k.lanes, weight.length * 8

    def multiply(self, place: Place) -> Sums:
        panels = self._columns.vectors(place.panel * self.width, 1, place.matrix)
        totals = _in_registers(self._k, [row(0) for row in place.rows], panels, self._length)
        return lambda r, _: totals[static(r)]
