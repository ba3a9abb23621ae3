"""Products with packed weights, which may normalise their rows first, and the rows of a packed table."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer, choose
from shortrt.kernels.language.values import Index, product, static
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.experts import Routed, Routes
from shortrt.kernels.layers.normalization import Norm, normalized
from shortrt.kernels.layers.packed import integers
from shortrt.kernels.layers.packed.halves import Halves
from shortrt.kernels.layers.packed.widened import OnGpu, Widened
from shortrt.kernels.layers.panels import Factor
from shortrt.kernels.layers.product import Tiles, in_rows, multiply
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packed import Columns, Packed, numbers
from shortrt.kernels.weights.types import GROUP

_STACK_WORDS = 7168  # for one row, beside the sums within a worker's 128 KiB


class Form(Enum):
    """The numbers in which a product reads its rows."""

    FLOATS = auto()
    HALVES = auto()
    BYTES = auto()

    @staticmethod
    def best(machine: Machine, weight: Packed) -> "Form":
        if not weight.type.element:
            return Form.BYTES if integers.is_possible(machine) else Form.FLOATS
        may_halve = machine.rounds and machine.instructions.dot_bf16 and weight.length % GROUP == 0
        return Form.HALVES if may_halve and weight.type.element == "bf16" else Form.FLOATS


_FACTORS: dict[Form, Callable[[Kernel, Packed, Index, int], Factor]] = {
    Form.FLOATS: Widened,
    Form.HALVES: Halves,
    Form.BYTES: integers.Integers,
}


class Rows(NamedTuple):
    """The first factor, x[..., length]. With `routes`, each row meets the matrix of its own expert."""

    x: Tensor
    form: Form
    norm: Norm | None = None  # only on a CPU, and if the length is whole groups
    routes: Tensor | None = None

    @property
    def length(self) -> int:
        return static(self.x.shape[-1])

    @property
    def words(self) -> int:
        """The size of a row as the product reads it."""
        if self.form is Form.BYTES:
            return self.length // GROUP * integers.LINE
        return self.length // 2 if self.form is Form.HALVES else self.length

    @property
    def are_changed(self) -> bool:
        return self.form is not Form.FLOATS or self.norm is not None

    @property
    def may_be_inline(self) -> bool:
        """A dispatch costs more than it does to prepare one row, so then each thread does that for itself."""
        may_be_one = all(size in (1, None) for size in self.x.shape[:-1])
        return self.are_changed and may_be_one and self.routes is None and self.words <= _STACK_WORDS

    @property
    def need_rounding(self) -> bool:
        """Whether the product may need the result of `rounding`."""
        return self.are_changed and (None in self.x.shape or not self.may_be_inline)


class Part(NamedTuple):
    """One result of a product. Its epilogue starts from one of the products with `weights`, and may name the others."""

    weights: Mapping[str, Packed]
    epilogue: Epilogue


def projection(machine: Machine, rows: Rows, rounded: Tensor | None, parts: Sequence[Part]) -> Kernel:
    """The rows times the transpose of each part's weights."""
    k = Kernel("projection", machine)
    given, (*positions, _) = k.input(rows.x)
    count, routes = product(positions), Routes(k, rows.routes) if rows.routes else None
    source = k.input(rounded).pointer if rounded else given
    own, write = (k.stack(rows.words), _writer(k, rows)) if rows.may_be_inline else (None, None)
    results = []
    for weights, epilogue in parts:
        make = OnGpu if machine.gpu else _FACTORS[rows.form]
        factors = {name: make(k, weight, count, at) for at, (name, weight) in enumerate(weights.items(), 1)}
        results.append(Routed(k, routes, factors, epilogue) if routes else Tiles(k, positions, factors, epilogue))

    def prepare() -> None:
        nonlocal source
        if own and write:
            for _ in k.when(is_alone := k.compare("eq", count, 1)):
                write(given, own, integers.LINE)
            source = choose(is_alone, own, source)

    return multiply(k, results, lambda numbers: in_rows(source, rows.words)(numbers), prepare)


def rounding(machine: Machine, rows: Rows) -> Kernel:
    """The rows in their form, and normalised."""
    k = Kernel("rounding", machine)
    pointer, (*positions, _) = k.input(rows.x)
    count, routes, write = product(positions), Routes(k, rows.routes) if rows.routes else None, _writer(k, rows)
    result, k.may_idle = k.output([*positions, rows.words]), rows.may_be_inline
    row = k.distribute(k.select(k.compare("eq", count, 1), 0, count) if k.may_idle else count, work=rows.length)
    place, height = row * rows.words, k.lift(1, "index")
    if rows.form is Form.BYTES:  # whose lines alternate within a tile
        first, stop = routes.span(row) if routes else (0, count)
        within = (row - first) % integers.TILE
        place, height = (row - within) * rows.words + within * integers.LINE, stop - (row - within)
    write(pointer + row * rows.length, result + place, k.at_most(height, integers.TILE) * integers.LINE)
    return k


def _writer(k: Kernel, rows: Rows) -> Callable[[Pointer, Pointer, Index], None]:
    """`writer(row, target, step)`, where the step is that between the lines of a row of bytes."""
    reader = normalized(k, rows.norm, rows.length)

    def write(row: Pointer, target: Pointer, step: Index) -> None:
        load = reader(row)
        if rows.form is Form.BYTES:
            return integers.round_row(k, load, rows.length, target, step)
        for column in k.range(0, rows.length, k.lanes):
            (target.view("bf16" if rows.form is Form.HALVES else "f32") + column).store(load(column))

    return write


def embed(machine: Machine, ids: Tensor, table: Packed) -> Kernel:
    """The table's row for each int32 in the first column of `ids`, or NaN where it has none."""
    k = Kernel("embed", machine)
    (pointer, (rows, *rest)), columns = k.input(ids), Columns(k, table)
    result, item = k.output([rows, table.length]), k.distribute(rows, work=4 * table.length)
    known = k.compare("ult", number := (pointer + item * math.prod(map(static, rest))).read(), table.columns)
    row = k.select(known, number, 0).cast("index_cast", "index")
    for column, (weight,) in numbers(k, [columns.single(row)], table.length, []):
        (result + (item * table.length + column)).store(k.select(known, weight, math.nan))
    return k
