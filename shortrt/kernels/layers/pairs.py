"""The inner loops of a product on a CPU whose adders work beside its multipliers, and would otherwise be idle.

By Winograd's inner product, x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1. The last two terms belong to a row or a
column alone, so two terms cost one multiplication and two additions. Two thirds of the terms are paired so, which keeps
both kinds of unit busy. Every other pair has the opposite sign, so that what is subtracted stays small.

Adding a number to a weight loses digits unless the two are of a size. So features, rows and columns are first scaled by
powers of two, which is exact. A row or a column in which a few numbers outweigh all others is multiplied plainly, and
so is one with a NaN or an infinity. A result never depends on another row.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, static
from shortrt.kernels.layers.panels import Place, Row, Sums, Tile, accumulate, keep_order
from shortrt.kernels.layers.sums import summing
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packing import into_panels

# Once scaled, numbers are about 1. A column may have few `_SMALL` weights, and a row needs twice as many `_LARGE`
# numbers. Then every result has terms of both that are not small, beside which the lost digits do not count.
_SMALL, _LARGE = 2**-7, 2**-5
_WIDEST_SCALE = 30  # as a power of two, for a feature or a column
# For each term of a round, the sign with which its product with the next is corrected, if the two are a pair.
_SIGNS = (-1, 0, 0, 1, 0, 0)
_ROUND = len(_SIGNS)
_LEAST_ROWS, _LEAST_DEPTH, _LEAST_COLUMNS = 16, 96, 192  # below which the scaling costs more than the pairs save
_MOST_DEPTH = 1 << 15  # which bounds a worker's copy of its rows
_TURNS = 2  # totals that take turns, so that an addition need not wait for the last
_LINE = 16  # floats in a cache line


def suits_pairs(machine: Machine, rows: Index, depth: int, columns: int) -> bool:
    is_tall = not isinstance(rows, int) or rows >= _LEAST_ROWS
    return machine.adders and is_tall and _LEAST_DEPTH <= depth <= _MOST_DEPTH and columns >= _LEAST_COLUMNS


def _few(depth: int) -> int:
    """Normally distributed weights have under a third as many small ones."""
    return 4 + depth // 48


class _Balanced(NamedTuple):
    """The weights were `features[:, None] * weights * columns`."""

    weights: Array
    features: Array
    columns: Array
    is_plain: Array  # for each column


def _balanced(weights: Array) -> _Balanced:
    def root(mean_squares: Array) -> Array:
        """The nearest power of two, or 1 for zero and what is not finite."""
        exponents = np.clip(np.frexp(mean_squares)[1] // 2, -_WIDEST_SCALE, _WIDEST_SCALE)
        return np.asarray(np.ldexp(np.float32(1), exponents))

    depth, count = weights.shape
    with np.errstate(all="ignore"):
        squares = np.square(weights)
        features = root(squares @ root(squares.mean(0)) ** -2 / count)
        features = np.maximum(features / features.max(), np.float32(2**-_WIDEST_SCALE))
        mean_squares = features**-2 @ squares / depth
        columns = root(mean_squares)
        scaled = weights / features[:, None]
        scaled /= columns
        is_even = (np.count_nonzero(np.abs(scaled) < _SMALL, 0) <= _few(depth)) & (mean_squares / columns**2 < 4)
    # Sums of whole numbers are exact, which a model may rely on.
    may_be_whole = (weights[:_LEAST_DEPTH] == np.rint(weights[:_LEAST_DEPTH])).all(0)
    return _Balanced(scaled, features, columns, may_be_whole | ~is_even)


def _choose_tile(machine: Machine, rows: Index, columns: int) -> Tile:
    def cost(tile: Tile) -> float:
        tiles = static(ceil_div(rows if isinstance(rows, int) else 840, tile.rows))
        # The weights come from the second-level cache, so a tall and narrow tile is the fastest.
        step = max(tile.rows * tile.vectors, 13) + 0.7 * tile.vectors**2
        return tiles * math.ceil(columns / (tile.vectors * machine.lanes)) * step

    # Beside the sums, registers hold two vectors of weights for each of theirs, two numbers, and the two factors.
    tiles = [Tile(r, v) for r in range(4, 9) for v in (2, 3) if (r + 2) * v + 4 <= machine.registers]
    return min(tiles, key=cost)


class Pairs:
    """Weights of the program, [pieces, depth, columns]. They multiply rows that `stage` has copied and scaled."""

    groups = 1

    def __init__(self, k: Kernel, weights: Array, rows: Index) -> None:
        self._k, (self._pieces, self._piece, self.columns) = k, weights.shape
        self._depth = depth = self._pieces * self._piece
        self._rounds = depth // _ROUND
        self.rows, self._vectors = _choose_tile(k.machine, rows, self.columns)
        self.width = self._vectors * k.lanes
        self.work, self.nbytes = depth * self.rows * self._vectors * 3 // 4, 4 * weights.size
        # A staged row ends with three numbers about it. An odd number of lines keeps the rows in different cache sets.
        self._notes = static(ceil_div(depth, _LINE) + 1) * _LINE
        self._stride = (self._notes // _LINE + 1 | 1) * _LINE
        self.room = self.rows * self._stride  # floats for the rows of a tile

        scaled, features, columns, is_plain = _balanced(weights.reshape(depth, -1).astype(np.float32, copy=False))
        signs = np.pad(np.tile(np.array(_SIGNS, np.float32), self._rounds), (0, depth % _ROUND + k.lanes))
        firsts = np.flatnonzero(signs)
        with np.errstate(all="ignore"):
            own_terms = np.einsum("i,ij,ij->j", signs[firsts], scaled[firsts], scaled[firsts + 1], dtype=np.float64)
        self._panels = k.constant(into_panels(scaled, self.width))
        self._features, self._signs = k.constant(features), k.constant(signs)
        notes = into_panels(np.stack([own_terms, columns, is_plain]), self.width).copy()
        notes[:, 2, 0] = notes[:, 2].max(-1)  # One column decides for its panel.
        self._column_notes = k.constant(notes)

    def stage(self, source: Callable[[Value], Row], room: Pointer, count: Index) -> list[Row]:
        """A tile's rows as they lie in `room`. The first `count` are copied there now."""
        for r in self._k.range(0, count):
            self._stage_row(source(r), room + r * self._stride)
        return [lambda _, r=r: room + r * self._stride for r in range(self.rows)]  # type: ignore[misc]

    def _stage_row(self, source: Row, row: Pointer) -> None:
        """Copy it scaled. Note its own terms, what undoes the scale, and whether it has to be plain."""
        k, depth = self._k, self._depth

        for piece in k.range(0, self._pieces, carry=(squares := [k.lift(0)] * _TURNS)):
            given, start = source(piece), piece * self._piece
            for turn, at, count in _in_vectors(k, self._piece, squares):
                x = (given + at).load(count) * (self._features + (start + at)).load(count)
                (row + (start + at)).store(x)
                squares[turn] = k.fma(x, x, squares[turn])
        (row + depth).store(k.lift(0))
        mean_square = _total(k, squares) * (1 / depth)
        half = (mean_square.cast("bitcast", "i32") >> 23 & 255) >> 1  # of its exponent, which has a bias of 127
        scale, undo = (((exponent << 23).cast("bitcast", "f32")) for exponent in (190 - half, 64 + half))

        for turn, at, _ in _in_vectors(k, depth, totals := [k.lift(0)] * (2 * _TURNS)):
            x, following = (row + at).load() * scale, (row + (at + 1)).load() * scale
            (row + at).store(x)
            totals[turn] = k.select(k.compare("oge", abs(x), _LARGE), totals[turn] + 1, totals[turn])
            totals[_TURNS + turn] = k.fma(x * (self._signs + at).load(), following, totals[_TURNS + turn])
        large, products = totals[:_TURNS], totals[_TURNS:]
        is_even = k.compare("oge", _total(k, large), 2 * _few(depth)) & k.compare("olt", mean_square, math.inf)
        is_plain = k.select(is_even, k.lift(0, "f32", 1), 1)
        for at, note in enumerate((_total(k, products), undo, is_plain)):
            (row + (self._notes + at)).store(note)

    def multiply(self, place: Place) -> Sums:
        k, depth, width, vectors = self._k, self._depth, self.width, self._vectors
        rows, size = [row(0) for row in place.rows], depth * width
        panel, column_notes = self._panels + place.panel * size, self._column_notes + place.panel * (3 * width)
        finished, panel_is_plain = k.stack(len(rows) * width), (column_notes + 2 * width).read()
        are_plain = [(row + (self._notes + 2)).read() for row in rows]
        count = k.fma(panel_is_plain, len(rows), sum(are_plain[1:], are_plain[0]))

        for _ in k.when(k.compare("olt", count, len(rows))):
            own_terms = [(column_notes + v * k.lanes).load() for v in range(vectors)]
            sums = [each + (row + self._notes).read() for row in rows for each in own_terms]
            self._in_pairs(sums, rows, panel, place)
            for at, total in enumerate(sums):
                (finished + at * k.lanes).store(total)
        for _ in k.when(k.compare("ogt", count, 0)):
            sums = [k.lift(0)] * (len(rows) * vectors)
            accumulate(k, sums, rows, panel, depth, ahead=self._ahead(place, 1, _LINE // 4))
            for at, total in enumerate(sums):
                is_plain = k.compare("ogt", (rows[at // vectors] + (self._notes + 2)).read() + panel_is_plain, 0)
                (finished + at * k.lanes).store(k.select(is_plain, total, (finished + at * k.lanes).load()))

        def result(r: Index, column: Index) -> Value:
            total = (finished + (r * width + column)).load() * (column_notes + (column + width)).load()
            return total * (rows[0] + (r * self._stride + (self._notes + 1))).read()

        return result

    def _ahead(self, place: Place, terms: int, least: int) -> tuple[Pointer, int] | None:
        """This tile's share of the next panel, and how much of it to fetch for each round of that many terms."""
        if not place.sharers:
            return None
        share, size = math.ceil(self.width * terms / max(place.sharers, 4) / least) * least, self._depth * self.width
        return self._panels + (place.next_panel * size + place.down * (self._depth // terms * share) % size), share

    def _in_pairs(self, sums: list[Value], rows: list[Pointer], panel: Pointer, place: Place) -> None:
        k, vectors, ahead = self._k, self._vectors, self._ahead(place, _ROUND, _LINE)

        def weights(i: Index) -> list[Value]:
            return [(panel + (i * vectors + v) * k.lanes).load() for v in range(vectors)]

        def paired(i: Index, is_negative: bool) -> None:
            first, second = weights(i), weights(i + 1)
            for r, row in enumerate(rows):
                x0, x1 = (row + i).read(), (row + (i + 1)).read()
                for at, (w0, w1) in enumerate(zip(first, second, strict=True), r * vectors):
                    sums[at] = k.fma(w1 - x0, x1 - w0, sums[at]) if is_negative else k.fma(x0 + w1, x1 + w0, sums[at])
            keep_order(k)

        def alone(i: Index) -> None:
            factors = weights(i)
            for r, row in enumerate(rows):
                x = (row + i).read()
                for at, weight in enumerate(factors, r * vectors):
                    sums[at] = k.fma(x, weight, sums[at])
            keep_order(k)

        for number in summing(k, self._rounds, 1, sums, _ROUND):
            if ahead is not None:
                for line in range(0, ahead[1], _LINE):
                    (ahead[0] + (number * ahead[1] + line)).prefetch()
            for at in range(0, _ROUND, 3):
                paired(number * _ROUND + at, is_negative=_SIGNS[at] > 0)
                alone(number * _ROUND + (at + 2))
        for i in k.range(self._rounds * _ROUND, self._depth, carry=sums):
            alone(i)


def _in_vectors(k: Kernel, length: int, totals: list[Value]) -> Iterator[tuple[int, Index, int | None]]:
    """A loop over a row that carries `totals`. It gives whose turn it is, a vector's start, and its length if short."""
    step = _TURNS * k.lanes
    for start in k.range(0, length - length % step, step, carry=totals):
        yield from ((turn, start + turn * k.lanes, None) for turn in range(_TURNS))
    for turn, first in enumerate(range(length - length % step, length, k.lanes)):
        yield turn, first, length - first if length - first < k.lanes else None


def _total(k: Kernel, vectors: list[Value]) -> Value:
    return k.fold([sum(vectors[1:], vectors[0])])
