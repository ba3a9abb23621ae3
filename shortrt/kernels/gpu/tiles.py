"""A tile of sums in the registers of a workgroup, and the two ways to add products from shared memory to it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shortrt.dtypes import DType
from shortrt.kernels import arithmetic
from shortrt.kernels.gpu.axes import power_of_two
from shortrt.kernels.language import subgroups
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Elements
from shortrt.kernels.language.subgroups import recast
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.primitives.expressions import Expr
from shortrt.kernels.targets.machine import Workgroups
from shortrt.kernels.targets.matrices import Call, Factor, Matrix, Places

PAD = 4  # words after each line in shared memory, so that the next begins in other banks
_UNROLLED = 4  # terms, whose loads can then overlap the arithmetic


class Layout(NamedTuple):
    """Of some rows or columns of a factor in shared memory. A word is one term, or two of 16 bits."""

    size: int
    side_step: int
    depth_step: int


class Panel(NamedTuple):
    start: Elements
    layout: Layout

    def word(self, side: Index, depth: Index) -> Elements:
        return self.start + (side * self.layout.side_step + depth * self.layout.depth_step)

    def deeper(self, words: Index) -> "Panel":
        return self._replace(start=self.word(0, words))


class Method(NamedTuple):
    """How a workgroup multiplies: by a matrix instruction, or else one term at a time."""

    dtype: DType  # of the factors
    matrix: Matrix | None = None
    call: Call | None = None

    @staticmethod
    def for_factors(groups: Workgroups, *factors: Expr) -> "Method":
        """Floats of 16 bits have exact products in float32, so the instruction changes only the order of the sum."""
        narrow = {x.args[0].dtype if x.op == "convert" and x.dtype.name == "float32" else None for x in factors}
        dtype = narrow.pop() if len(narrow) == 1 else None
        calls = {"float16": groups.matrix.float16, "bfloat16": groups.matrix.bfloat16} if groups.matrix else {}
        if dtype is not None and (call := calls.get(dtype.name)):
            return Method(dtype, groups.matrix, call)
        return Method(factors[0].dtype)

    def taken(self, factor: Expr) -> Expr:
        """A factor in the type in which it is multiplied."""
        return factor.args[0] if self.matrix else factor

    @property
    def packing(self) -> int:
        """Terms in a word."""
        return 2 if self.matrix else 1

    @property
    def depth(self) -> int:
        """Terms that are staged at a time."""
        return 16 * self.packing

    @property
    def element(self) -> str:
        """Of shared memory."""
        return "f64" if self.dtype.itemsize == 8 else "i32"

    def layout(self, side: int, depth: int, along_depth: bool) -> Layout:
        """`along_depth`, neighbouring threads write neighbouring terms."""
        words = depth // self.packing
        if self.matrix and along_depth:
            return Layout(side * (words + PAD), words + PAD, 1)
        pitch = side + PAD * self.packing
        return Layout(words * pitch, 1, pitch)

    def threads(self, groups: Workgroups, rows: int, columns: int) -> int:
        """The most that a tile has work for."""
        if matrix := self.matrix:
            return min(rows // matrix.rows * (columns // matrix.columns) * matrix.subgroup, groups.threads)
        return power_of_two(rows * columns / 8, 64, groups.threads)

    def tile(self, k: Kernel, rows: int, columns: int) -> "Tile":
        return (_ByMatrices if self.matrix else _ByTerms)(k, self, rows, columns)


def _arrangement(count: int, rows: int, columns: int) -> tuple[int, int]:
    """Some threads or subgroups as a grid, in which each has as square a part of the tile as can be."""
    down = across = 1
    while down * across < count:
        if columns // across >= rows // down:
            across *= 2
        else:
            down *= 2
    return down, across


class Tile(ABC):
    """A thread has a sum for each of its `rows` with each of its `columns`, in row-major order."""

    rows: list[Value]
    columns: list[Value]

    def __init__(self, k: Kernel, method: Method, rows: int, columns: int) -> None:
        self.k, self.method, self.shape = k, method, (rows, columns)

    def zeros(self) -> list[Value]:
        element = "f32" if self.method.matrix else arithmetic.register_type(self.method.dtype)
        return [self.k.lift(0, element, 1)] * (len(self.rows) * len(self.columns))

    @abstractmethod
    def multiply(self, sums: list[Value], first: Panel, second: Panel) -> None:
        """Add the products of as many terms as are staged at a time."""

    def put_down(self, sums: Sequence[Value], sheet: Elements, top: Index = 0, height: int = 0) -> None:
        """Write the sums into shared memory, in rows that are padded. With a `height`, only so many from `top` on."""
        k, count = self.k, len(self.columns)
        for at, row in enumerate(self.rows):
            for _ in k.only_if(k.compare("ult", row - top, height)) if height else [None]:
                line = sheet + (row - top) * (self.shape[1] + PAD)
                for column, x in zip(self.columns, sums[at * count :], strict=False):
                    (line + column).put(recast(x, sheet.element))

    def hand_out(
        self, sums: Sequence[Sequence[Value]], sheet: Elements, room: int
    ) -> Iterator[tuple[Value, Iterator[tuple[Value, list[Value]]]]]:
        """Loops over a thread's columns and then its rows, with one number from each of several tiles of sums.

        They pass through `room` words of shared memory. So neighbouring threads get neighbouring columns, and what
        follows a sum is written only once.
        """
        k, (rows, columns) = self.k, self.shape
        pitch, across, height = columns + PAD, min(k.threads, columns), rows
        while len(sums) * height * pitch > room:
            height //= 2
        sheets = [sheet + at * height * pitch for at in range(len(sums))]

        def down(top: Value, column: Value) -> Iterator[tuple[Value, list[Value]]]:
            for row in k.range(k.thread // across, height, k.threads // across):
                yield top + row, [recast((x + row * pitch + column).get(), sums[0][0].element) for x in sheets]

        for top in k.range(0, rows, height):
            for own, place in zip(sums, sheets, strict=True):
                self.put_down(own, place, top, height if height < rows else 0)
            k.barrier()
            for column in k.range(k.thread % across, columns, across):
                yield column, down(top, column)
            k.barrier()


class _ByTerms(Tile):
    """A thread's rows and columns come in runs that one load reads, with the runs of all other threads between."""

    def __init__(self, k: Kernel, method: Method, rows: int, columns: int) -> None:
        super().__init__(k, method, rows, columns)
        down, across = _arrangement(k.threads, rows, columns)
        self._runs = min(rows // down, 16 // method.dtype.itemsize), min(columns // across, 16 // method.dtype.itemsize)
        self.rows = self._share(k.thread // across, down, rows, self._runs[0])
        self.columns = self._share(k.thread % across, across, columns, self._runs[1])

    @staticmethod
    def _share(own: Value, count: int, length: int, run: int) -> list[Value]:
        first = own * run
        return [first + (start + step) for start in range(0, length, count * run) for step in range(run)]

    def multiply(self, sums: list[Value], first: Panel, second: Panel) -> None:
        k, element = self.k, sums[0].element

        def read(panel: Panel, sides: list[Value], run: int, depth: Value) -> list[Value]:
            return [recast(x, element) for side in sides[::run] for x in panel.word(side, depth).get_aligned(run)]

        for start in k.range(0, self.method.depth, _UNROLLED, carry=sums):
            for depth in (start + step for step in range(_UNROLLED)):
                down = read(first, self.rows, self._runs[0], depth)
                across = read(second, self.columns, self._runs[1], depth)
                for at, (a, b) in enumerate(itertools.product(down, across)):
                    sums[at] = k.apply("math.fma", a, b, sums[at]) if a.is_float else a * b + sums[at]


class _ByMatrices(Tile):
    """Each subgroup has a block of the tile, which is a grid of the instruction's matrices."""

    def __init__(self, k: Kernel, method: Method, rows: int, columns: int) -> None:
        super().__init__(k, method, rows, columns)
        assert method.matrix
        self._matrix = matrix = method.matrix
        self._lane, subgroup = k.thread % matrix.subgroup, k.thread // matrix.subgroup
        down, across = _arrangement(k.threads // matrix.subgroup, rows // matrix.rows, columns // matrix.columns)
        height, width = rows // down, columns // across
        self._tops = [subgroup // across * height + top for top in range(0, height, matrix.rows)]
        self._lefts = [subgroup % across * width + left for left in range(0, width, matrix.columns)]
        self.rows = [top + row for top in self._tops for row in self._places(matrix.sum_rows)]
        self.columns = [left + column for left in self._lefts for column in self._places(matrix.sum_columns)]

    def _places(self, places: Places) -> list[Value]:
        first = self._lane // places.divisor % places.modulus * places.step
        return [first + offset for offset in places.offsets]

    def multiply(self, sums: list[Value], first: Panel, second: Panel) -> None:
        matrix, call = self._matrix, self.method.call
        assert call
        height, width = len(matrix.sum_rows.offsets), len(matrix.sum_columns.offsets)

        def read(panel: Panel, factor: Factor, starts: list[Value], depth: int) -> list[list[Value]]:
            places = list(zip(self._places(factor.sides), self._places(factor.words), strict=True))
            return [[panel.word(start + side, word + depth // 2).get() for side, word in places] for start in starts]

        for depth in range(0, self.method.depth, matrix.depth):
            down = read(first, matrix.first, self._tops, depth)
            across = read(second, matrix.second, self._lefts, depth)
            for (i, a), (j, b) in itertools.product(enumerate(down), enumerate(across)):
                own = [
                    (i * height + r) * len(self.columns) + j * width + c for r in range(height) for c in range(width)
                ]
                for at, x in zip(own, subgroups.multiply_matrices(call, a, b, [sums[at] for at in own]), strict=True):
                    sums[at] = x
