"""The inner loops of a product of bf16 weights with rows that are rounded to bf16, two terms at a time."""

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.layers.dots import Dot
from shortrt.kernels.layers.packed.streams import Streams
from shortrt.kernels.weights.packed import Packed, Panel
from shortrt.kernels.weights.types import FLOAT_BLOCK

_PAIRS = Dot("bf16", "bf16")
_STEP, _TILE = 6, 48  # rows whose sums fill the registers, and those that meet the weights while they are in the cache


class Halves(Streams):
    _together = 4

    def __init__(self, k: Kernel, weight: Packed, rows: Index, number: int) -> None:
        super().__init__(k, weight, rows, number, _TILE)

    def _one_row(self, row: Pointer, panels: list[Panel]) -> list[Value]:
        return self._in_registers([row], panels)

    def _many_rows(self, first: Pointer, height: Value, panels: list[Panel], sums: Pointer) -> None:
        k = self._k
        for top in k.range(0, height, _STEP):
            rows = [first + k.at_most(top + r, height - 1) * (self._weight.length // 2) for r in range(_STEP)]
            for at, total in enumerate(self._in_registers(rows, panels)):
                (sums + (top * self.width + at * k.lanes)).store(total)

    def _in_registers(self, rows: list[Pointer], panels: list[Panel]) -> list[Value]:
        k, words = self._k, FLOAT_BLOCK // 2
        sums = [k.lift(0)] * (len(rows) * len(panels))
        for block in k.range(0, self._weight.length // FLOAT_BLOCK, carry=sums):
            for panel in panels:
                panel.prefetch(block)
            for word in range(words):
                weights = [panel.pair(block, word).reinterpret("i16", 2 * k.lanes) for panel in panels]
                for r, row in enumerate(rows):
                    pair = _PAIRS.spread(row + (block * words + word))
                    for at, weight in enumerate(weights, r * len(panels)):
                        sums[at] = _PAIRS.add(pair, weight, sums[at])
        return sums
