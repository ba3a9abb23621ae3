"""The inner loops of a product whose packed weights become floats: in registers, or for many rows on the stack."""

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, static
from shortrt.kernels.layers.panels import Place, Sums, accumulate, on_stack
from shortrt.kernels.weights.packed import STREAMS, Packed, Panel, numbers

_SUMS = 2112  # floats on the stack, whose rows share the widening
_PIECE = 4096  # weights that are widened together, and stay in the first-level cache
_LONGEST_BLOCK = 256
_FEW_ROWS = 2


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
        if self.rows > 2:
            return self._in_pieces(place.rows[0](0), k.at_most(self._total - place.top, self.rows), panels)
        sums = [k.lift(0)] * (self.rows * len(panels))
        for column, weights in numbers(k, panels, self._length, sums):
            for r, row in enumerate(place.rows):
                x = (row(0) + column).read()
                for i, weight in enumerate(weights, r * len(panels)):
                    sums[i] = k.fma(x, weight, sums[i])
        return (lambda r, _: sums[static(r)]) if k.machine.gpu else on_stack(k, sums, self.width)

    def _in_pieces(self, first: Pointer, height: Value, panels: list[Panel]) -> Sums:
        k, width, length = self._k, self.width, self._length
        sums, floats = k.stack(self.rows * width), k.stack(_LONGEST_BLOCK * width, shared=True)
        step = min(max(_PIECE // width, panels[0].type.block), _LONGEST_BLOCK)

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
        return lambda r, column: (sums + (r * width + column)).load()
