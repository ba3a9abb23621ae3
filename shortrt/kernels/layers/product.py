"""Products with weights: how their tiles are shared out, and dense layers."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, unravel
from shortrt.kernels.layers.dots import Dot
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.pairs import Pairs, suits_pairs
from shortrt.kernels.layers.panels import Factor, Panels, Place, Repacked, Row
from shortrt.kernels.targets.machine import Machine

# `locate(rows)[r](piece)` points at `groups * depth` elements. Each of the rows equals the last or follows it.
Locate = Callable[[Sequence[Value]], Sequence[Row]]
_FEW_BYTES = 256 << 10  # of weights, which then stay in a core's own cache
_FEWEST_ROWS = 2  # of a tile. With fewer it would only wait longer for each sum.
_MOST_UNROLLED = 16  # rows of a tile
_SHALLOW = 3000  # multiplications of vectors in a tile
_MANY_TILES = 32  # of rows, enough to share out by themselves


def in_rows(pointer: Pointer, length: Index) -> Locate:
    return lambda rows: [lambda _, row=row: pointer + row * length for row in rows]


class Tiles:
    """The items of one result. They run down a block of rows, then across the panels, so both stay in the cache.

    Where the weights are few, an item takes its rows across all the panels, and so finds them once and writes in order.
    """

    def __init__(
        self,
        k: Kernel,
        positions: Sequence[Index],
        factors: Mapping[str, Factor],
        epilogue: Epilogue,
        may_be_few: bool = False,
    ) -> None:
        """If the rows `may_be_few`, as in a decoder's step, there is a second, low tile for them."""
        self._k, self._factors, self._rows, self._source = k, factors, product(positions), epilogue.source
        self._first = first = factors[epilogue.source]
        self._per_group = math.ceil(first.columns / first.width)
        tiles, self._per_block = ceil_div(self._rows, first.rows), math.ceil(k.machine.rows_per_block / first.rows)
        self._tallest = self._per_block + self._per_block // 4
        blocks = ceil_div(tiles, self._tallest)
        height = ceil_div(tiles, blocks if isinstance(blocks, int) else k.at_least(blocks, 1))
        self._grid = [blocks, panels := first.groups * self._per_group, height]
        self.items, self.work = product(self._grid), first.work * len(factors)
        few = isinstance(first, Panels | Pairs) and first.nbytes * len(factors) <= _FEW_BYTES
        self._across = few and (isinstance(tiles, Value) or tiles >= _MANY_TILES)
        if self._across:
            self.items, self.work = tiles, self.work * panels
        # Each run of items stages its blocks of rows anew, so a block is cut into as few runs as may be.
        self.tasks = k.at_least(blocks // k.workers, 1) if isinstance(first, Pairs) and not self._across else None
        self._has_low_tile = may_be_few and isinstance(first, Panels | Pairs) and isinstance(self._rows, Value)
        # After few terms the stores take much of the time. A row past the last repeats it, and stores the same again.
        is_shallow = isinstance(first, Panels) and first.work <= _SHALLOW and first.rows <= _MOST_UNROLLED
        self._is_unrolled = (
            is_shallow and epilogue.is_brief(k) and (k.machine.masks or first.columns % first.width == 0)
        )
        self._output = Output(k, [*positions, first.groups * first.columns], epilogue)

    def compute(self, item: Value, locate: Locate) -> None:
        k, rows, (_, panels, height), tile = self._k, self._rows, self._grid, self._first.rows

        def located(top: Value) -> Sequence[Row]:
            """A tile that hangs over the last row repeats that row, and drops the repeats when it is stored."""
            return locate([k.at_most(top + r, rows - 1) for r in range(tile)])

        def staged(pairs: Pairs, top: Value, room: Pointer, is_new: Value) -> Sequence[Row]:
            count = k.select(self._is_low(top), _FEWEST_ROWS, tile) if self._has_low_tile else tile
            return pairs.stage(lambda r: locate([k.at_most(top + r, rows - 1)])[0], room, k.select(is_new, count, 0))

        pairs = self._first if isinstance(self._first, Pairs) else None
        if self._across:
            top = item * tile
            found = staged(pairs, top, k.stack(pairs.room), k.lift(1, "i1")) if pairs else located(top)
            for panel in k.range(0, panels):
                self._tile(Place(found, panel // self._per_group, panel, panel, item, 0, top, rows))
            return
        block, panel, down = unravel(item, self._grid)
        sharers = height if isinstance(height, int) else self._per_block
        next_panel = k.upcoming(height - down) // height % panels
        first = (block * height + down) * tile
        for top in k.range(first, k.at_most(first + 1, rows)):  # once, unless the last block is short
            if pairs:
                is_new = k.compare("eq", panel, 0) | k.compare("slt", item - k.first_item, height)
                room = k.scratch((height if isinstance(height, int) else self._tallest) * pairs.room)
                found = staged(pairs, top, room + down * pairs.room, is_new)
            else:
                found = located(top)
            self._tile(Place(found, panel // self._per_group, panel, next_panel, down, sharers, top, rows))

    def _is_low(self, top: Value) -> Value:
        return self._k.compare("sle", self._rows - top, _FEWEST_ROWS)

    def _tile(self, place: Place) -> None:
        if not self._has_low_tile:
            self._rows_by_panel(place)
            return
        for _ in self._k.when(is_low := self._is_low(place.top)):
            self._rows_by_panel(place._replace(rows=place.rows[:_FEWEST_ROWS]))
        for _ in self._k.when(~is_low):
            self._rows_by_panel(place)

    def _rows_by_panel(self, place: Place) -> None:
        k, width, columns = self._k, self._first.width, self._first.columns
        left = place.panel % self._per_group * width
        most = len(place.rows)  # A tall tile is often far from full.
        for row in range(most) if most <= _MOST_UNROLLED else k.up_to(place.stop - place.top, most):
            for line in range(0, width, self._output.line):
                self._output.prefetch(place.top + row, place.group * columns + left + line)
        finished = {name: factor.multiply(place) for name, factor in self._factors.items()}

        def store(r: Index, row: Value, column: Index, is_ragged: bool) -> None:
            sums = {name: get(r, column) for name, get in finished.items()}
            count = columns - column - left if is_ragged else None
            self._output.store(row, place.group * columns + left + column, sums.pop(self._source), count, sums)

        if self._is_unrolled:
            for r, column in itertools.product(range(most), range(0, width, k.lanes)):
                is_ragged = 0 < columns % width < column + k.lanes
                store(r, k.at_most(place.top + r, self._rows - 1), column, is_ragged)
            return
        for row in k.up_to(place.stop - place.top, most):
            for start in k.range(0, k.at_most(width, columns - left) if columns % width else width, k.lanes):
                store(row, place.top + row, start, is_ragged=columns % k.lanes != 0)


def multiply(k: Kernel, results: Sequence[Tiles], locate: Locate, first: Callable[[], None] | None = None) -> Kernel:
    starts = list(itertools.accumulate((tiles.items for tiles in results), initial=0))
    item = k.distribute(starts[-1], max(tiles.work for tiles in results), first, results[0].tasks)
    for tiles, start in zip(results, starts, strict=False):
        for _ in [0] if len(results) == 1 else k.when(k.compare("ult", item - start, tiles.items)):
            tiles.compute(item - start, locate)
    return k


def dense(machine: Machine, x: Tensor, weights: Array, epilogue: Epilogue) -> Kernel:
    """x[..., depth] times the transpose of weights[columns, depth]. Both may be the integers of a `Dot`.

    The weights may also be [groups, columns, depth] for x[..., groups * depth], each group on its own.
    """
    k = Kernel("dense", machine)
    pointer, (*positions, length) = k.input(x)
    grouped = weights.reshape(-1, 1, *weights.shape[-2:]).swapaxes(-1, -2)
    factor = packed_factor(k, grouped, "f32", product(positions), x.element, may_pair=True)
    k.require_equal([length], [factor.groups * weights.shape[-1]])
    tiles = Tiles(k, positions, {epilogue.source: factor}, epilogue, may_be_few=True)
    return multiply(k, [tiles], in_rows(pointer, length))


def repacked_dense(machine: Machine, x: Tensor, weights: Repacked, epilogue: Epilogue) -> Kernel:
    """x[..., depth] times weights[depth, columns]."""
    k = Kernel("dense", machine)
    pointer, (*positions, length) = k.input(x)
    k.require_equal([length], weights.shape[:1])
    factor = Panels(k, weights._replace(shape=(1, 1, *weights.shape)), "f32", product(positions))
    return multiply(k, [Tiles(k, positions, {epilogue.source: factor}, epilogue)], in_rows(pointer, length))


def dot_for(given: str, weights: Array) -> Dot | None:
    return None if given == "f32" else Dot.of(given, weights)


def packed_factor(k: Kernel, weights: Array, element: str, rows: Index, given: str, may_pair: bool) -> Factor:
    """For weights [groups, pieces, depth, columns] and rows of `given` elements."""
    groups, pieces, depth, columns = weights.shape
    is_plain = may_pair and groups == 1 and given == element == "f32"
    if is_plain and suits_pairs(k.machine, rows, pieces * depth, columns):
        return Pairs(k, weights[0], rows)
    return Panels(k, weights, element, rows, dot_for(given, weights))
