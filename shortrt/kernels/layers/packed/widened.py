"""The inner loops of a product whose packed weights become floats: in registers, or for many rows on the stack."""

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, static
from shortrt.kernels.layers.panels import Place, Sums, accumulate, on_stack
from shortrt.kernels.weights.packed import STREAMS, Packed, Panel, numbers
from shortrt.kernels.weights.types import LONGEST_BLOCK

_SUMS = 2112  # floats on the stack, whose rows share the widening
_PIECE = 4096  # weights that are widened together, and stay in the first-level cache
_FEW_ROWS = 4
_CHAINS = 4  # sums that are under way together, so that none waits for its last term


class Widened:
    groups = 1

    def __init__(self, k: Kernel, weight: Packed, rows: Index) -> None:
        self._k, self._length, self._panel, self._total = k, weight.length, weight.bind(k), rows
        self._tile, vectors = (6, 2) if k.machine.registers <= 16 else (8, 2) if k.lanes > 4 else (6, 4)
        if k.machine.gpu:
            self.rows, self._vectors = 1 if rows == 1 else 2, 1
        else:
            self.rows, self._vectors = (
                (1, STREAMS) if rows == 1 else (_SUMS // (vectors * k.lanes * self._tile) * self._tile, vectors)
            )
        self.columns, self.width = weight.columns, self._vectors * k.lanes
        self.work = weight.length * self._vectors * (4 if rows == 1 else 8)

    def multiply(self, place: Place) -> Sums:
        k = self._k
        panels = [self._panel(place.panel * self._vectors + v) for v in range(self._vectors)]
        if self.rows <= 2:
            totals = self._in_registers([row(0) for row in place.rows], panels)
            return (lambda r, _: totals[static(r)]) if k.machine.gpu else on_stack(k, totals, self.width)
        first, height = place.rows[0](0), k.at_most(self._total - place.top, self.rows)
        sums = k.stack(self.rows * self.width)

        def one_row() -> list[Value]:
            for v, total in enumerate(self._in_registers([first], panels)):
                (sums + v * k.lanes).store(total)
            return []

        def many_rows() -> list[Value]:
            self._in_pieces(first, height, panels, sums)
            return []

        if isinstance(self._total, int):
            many_rows()
        else:  # A decoder's number of tokens is dynamic, and mostly one.
            k.branch(k.compare("eq", height, 1), one_row, many_rows)
        return lambda r, column: (sums + (r * self.width + column)).load()

    def _in_registers(self, rows: list[Pointer], panels: list[Panel]) -> list[Value]:
        k, count = self._k, len(rows) * len(panels)
        chains = 1 if k.machine.gpu else max(_CHAINS // count, 1)
        sums = [k.lift(0)] * (chains * count)
        for at, (column, weights) in enumerate(numbers(k, panels, self._length, sums)):
            for r, row in enumerate(rows):
                x = (row + column).read()
                for i, weight in enumerate(weights, at % chains * count + r * len(panels)):
                    sums[i] = k.fma(x, weight, sums[i])
        return [sum(sums[i + count :: count], sums[i]) for i in range(count)]

    def _in_pieces(self, first: Pointer, height: Value, panels: list[Panel], sums: Pointer) -> None:
        k, width, length = self._k, self.width, self._length
        floats = k.stack(LONGEST_BLOCK * width, shared=True)
        step = min(max(_PIECE // width, panels[0].type.block), LONGEST_BLOCK)

        def piece(start: Index, depth: int) -> None:
            for column, weights in numbers(k, [panel.after(start) for panel in panels], depth, []):
                for v, weight in enumerate(weights):
                    (floats + (column * width + v * k.lanes)).store(weight)
            for top in k.range(0, height, self._tile):
                for test, count in (("sle", _FEW_ROWS), ("sgt", self._tile)):
                    for _ in k.when(k.compare(test, height - top, _FEW_ROWS)):
                        rows = [first + (k.at_most(top + r, height - 1) * length + start) for r in range(count)]
                        places = [sums + (top * width + at) for at in range(0, count * width, k.lanes)]
                        accumulate(k, totals := [each.load() for each in places], rows, floats, depth)
                        for each, total in zip(places, totals, strict=True):
                            each.store(total)

        for at in k.range(0, k.at_most(height + self._tile, self.rows) * width, k.lanes):
            (sums + at).store(k.lift(0))
        for start in k.range(0, length - length % step, step):
            piece(start, step)
        if length % step:
            piece(length - length % step, length % step)
