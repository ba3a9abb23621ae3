"""What all products with packed weights share: a row alone keeps its sums in registers, and many share the unpacking.

Either way each sum takes the same steps, so a row's result does not depend on the rows beside it.
"""

from abc import ABC, abstractmethod

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.layers.panels import Place, Sums, on_stack
from shortrt.kernels.weights.packed import Columns, Packed, Panel


class Streams(ABC):
    groups = 1
    _streams = 4  # the vectors that one row meets together, since a core reads several places faster than one
    _together: int  # the vectors that many rows meet together

    def __init__(self, k: Kernel, weight: Packed, rows: Index, number: int, tile: int) -> None:
        """Of the factors whose sums are needed at the same time, each has another `number`, from 1 on."""
        self._k, self._weight, self._total, self._number, self._columns = k, weight, rows, number, Columns(k, weight)
        self.columns, self.rows, self.width = weight.columns, 1 if rows == 1 else tile, self._streams * k.lanes
        self.work = weight.length * self._streams * (2 if rows == 1 else 8)

    @abstractmethod
    def _one_row(self, row: Pointer, panels: list[Panel]) -> list[Value]: ...

    @abstractmethod
    def _many_rows(self, first: Pointer, height: Value, panels: list[Panel], sums: Pointer) -> None: ...

    def _clear(self, sums: Pointer, height: Value) -> None:
        k = self._k
        for row in k.range(0, height):
            for v in range(self._together):
                (sums + (row * self.width + v * k.lanes)).store(k.lift(0))

    def multiply(self, place: Place) -> Sums:
        k, first, left = self._k, place.rows[0](0), place.panel * self.width

        def alone() -> list[Value]:
            return self._one_row(first, self._columns.vectors(left, self._streams, place.matrix))

        if self.rows == 1:
            return on_stack(k, alone(), self.width)
        height, sums = k.at_most(place.stop - place.top, self.rows), k.stack(self.rows * self.width, self._number)

        def one_row() -> list[Value]:
            for v, total in enumerate(alone()):
                (sums + v * k.lanes).store(total)
            return []

        def many_rows() -> list[Value]:
            for at in k.range(0, k.at_most(self.columns - left, self.width), self._together * k.lanes):
                panels = self._columns.vectors(left + at, self._together, place.matrix)
                self._many_rows(first, height, panels, sums + at)
            return []

        if isinstance(self._total, int):
            many_rows()
        else:  # A decoder's number of tokens is dynamic, and mostly one.
            k.branch(k.compare("eq", height, 1), one_row, many_rows)
        return lambda r, column: (sums + (r * self.width + column)).load()
