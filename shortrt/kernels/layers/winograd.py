"""Winograd's 3x3 convolution: a tile of m x m results for (m + 2)^2 multiplications instead of 9 m^2.

It is one kernel, `in_blocks`, or for a small image with many channels three in a row: `to_tiles`, a grouped product
with `tile_weights`, and `from_tiles`.

The transforms mix all the pixels of a tile, and rely on cancellation to part them again. A NaN, an infinity or a pixel
far larger than its neighbours would spoil results whose windows do not cover it, so such a tile is convolved directly.

Integers of 16 bits take tiles of 2 x 2, for which four times the transformed weights are whole. Their sums are exact.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Code, Value, ceil_div, product, unravel
from shortrt.kernels.layers.dots import MOST_TERMS, Dot
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.panels import accumulate, choose_tile
from shortrt.kernels.layers.window import Image, Window
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packing import into_panels

# Where the polynomials are evaluated, besides infinity. 1/2 and -2 round less than the textbook's 2 and -2.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
# A tile's sum of squares may be this many times that of its weakest central pixel. For like pixels the ratio is 36.
_MOST_CONTRAST = 8192
# The tiles in a block. It is short where the weights for one point are few enough for all to stay near the core.
_SHORT_BLOCK, _LONG_BLOCK, _FEW_WEIGHTS = 12, 48, 128 * 128


def _count(m: int, result: Sequence[int]) -> int:
    batch, height, width, _ = result
    return batch * math.ceil(height / m) * math.ceil(width / m)


def choose_size(machine: Machine, window: Window, result: Sequence[int], channels: int, groups: int = 1) -> int:
    """The fastest m for a result of shape [batch, height, width, columns], or 0 if a direct convolution is.

    `channels` are those of one group.
    """
    batch, height, width, columns = result
    plain = window.sizes == (3, 3) and window.strides == window.dilations == (1, 1)
    plain = plain and max(window.before + window.after) < 3  # every window covers a pixel
    if not plain or channels % machine.lanes or columns % (groups * machine.lanes):
        return 0

    def cost(m: int) -> float:
        """In multiplications. Fetching a float from beyond the core's cache takes as long as 1.5 vectors of them."""
        fetch = 1.5 * machine.lanes
        if m == 0:
            return 9 * channels * columns * (batch * height * width + fetch) * 0.9  # the rounding is better, too
        tiles = _count(m, result)
        return (m + 2) ** 2 * (channels * columns * (tiles + fetch) + tiles * (groups * channels + columns) * fetch)

    return min((m for m in (0, *_POINTS) if m <= machine.winograd), key=cost)


def _matrices(m: int) -> tuple[Array, Array, Array]:
    """The transforms of the image, the weights and the result, by the Toom-Cook construction."""
    points = _POINTS[m]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the denominators to the weights, which are transformed once in float64, leaves the image's exact.
    scale = np.array([[math.prod(p - q for q in points if q != p)] for p in points] + [[1]])
    image = np.round(np.linalg.inv(evaluation(m + 2)).T * scale, 6)
    return image, evaluation(3) / scale, evaluation(m).T


def _transform(k: Code, matrix: Array, square: Sequence[Sequence[Value]]) -> Sequence[Sequence[Value]]:
    """matrix @ square @ matrix.T"""

    def dot(factors: Array, values: Sequence[Value]) -> Value:
        number = float if values[0].element == "f32" else round
        (factor, total), *rest = [(number(f), value) for f, value in zip(factors, values, strict=True) if f]
        total = total * factor
        for factor, value in rest:
            total = k.fma(value, factor, total) if number is float else total + value * factor
        return total

    for _ in range(2):
        square = [[dot(factors, row) for row in square] for factors in matrix]
    return square


def tile_weights(weights: Array, m: int) -> Array:
    """From [3, 3, channels, columns] to [(m + 2)^2, columns, channels]."""
    matrix = _matrices(m)[1]
    return np.asarray(np.kron(matrix, matrix) @ weights.reshape(9, -1), np.float32).reshape(-1, *weights.shape[2:]).mT


def _tiled(k: Kernel, x: Tensor, window: Window, m: int, fill: Tensor | float = 0.0) -> Image:
    after = tuple(pad + m - 1 for pad in window.after)  # so that the last, partial tile counts
    return Image(k, x, Window((m + 2, m + 2), (m, m), (1, 1), window.before, after), fill)


def _spread(k: Kernel, image: Image, tile: Value, m: int, target: Pointer, stride: int) -> None:
    """Transform one tile of the image. The channels of each of its points lie `stride` after those of the last."""
    corner = image.corner(tile)
    pixels = [[image.pixel(corner, (i, j)) for j in range(m + 2)] for i in range(m + 2)]
    for channel in k.range(0, image.channels, k.lanes):
        square = _transform(k, _matrices(m)[0], [[(pixel + channel).load() for pixel in row] for row in pixels])
        for i, value in enumerate(itertools.chain(*square)):
            (target + channel + i * stride).store(value)


def _is_uneven(k: Kernel, image: Image, corner: Sequence[Value], m: int) -> Value:
    """1 if a tile is too uneven for the transforms, else 0. Every window covers one of the four central pixels."""
    batch, top, left = corner

    def central(i: int, j: int) -> Pointer:
        place = [
            k.at_least(k.at_most(at, size - 1), 0) for at, size in zip((top + i, left + j), image.sizes, strict=True)
        ]
        return image.pixel([batch, *place], (0, 0))

    rows = [[image.pixel(corner, (i, j)) for j in range(m + 2)] for i in range(m + 2)]
    groups = rows + [[central(i, j)] for i in (m // 2, m // 2 + 1) for j in (m // 2, m // 2 + 1)]
    squares = [k.lift(0)] * len(groups)
    for channel in k.range(0, image.channels, k.lanes, carry=squares):
        for at, group in enumerate(groups):
            for pixel in group:
                value = (pixel + channel).load()
                squares[at] = k.fma(value, value, squares[at])
    whole = k.fold([functools.reduce(operator.add, squares[: len(rows)])])
    weakest = functools.reduce(k.at_most, (k.fold([each]) for each in squares[len(rows) :]))
    # Unordered, so that a NaN counts. The tiny term lets a tile of zeros pass.
    return k.select(k.compare("uge", whole, k.fma(weakest, _MOST_CONTRAST, 1e-30)), 1, 0)


class _Result:
    """The convolution's result. `weights` are its own, for the tiles that are convolved directly."""

    def __init__(self, k: Kernel, image: Image, window: Window, weights: Array, m: int, epilogue: Epilogue) -> None:
        self._k, self._image, self._m, self._columns = k, image, m, weights.shape[-1]
        exact, self._depth = weights.dtype.kind == "i", weights.shape[-2]
        self._per_group = self._columns * self._depth // image.channels
        self._panels = None if exact else k.constant(into_panels(weights.reshape(-1, self._columns), k.lanes))
        self._sizes = [window.positions(axis, length) for axis, length in enumerate(image.sizes)]
        self._output = Output(k, [image.positions[0], *self._sizes, self._columns], epilogue)

    def gather(self, tile: Value, source: Pointer, stride: int) -> None:
        """Transform one tile's products back and store them. They lie as `_spread` leaves its points."""
        k, image, m, (height, width) = self._k, self._image, self._m, self._sizes
        (batch, down, across), corner = unravel(tile, image.positions), image.corner(tile)
        uneven, finished = _is_uneven(k, image, corner, m) if self._panels else 0, k.stack(m * m * k.lanes)
        for column in k.range(0, self._columns, k.lanes):
            start, depth = source + column, self._depth
            square = [[(start + (i * (m + 2) + j) * stride).load() for j in range(m + 2)] for i in range(m + 2)]
            for n, value in enumerate(itertools.chain(*_transform(k, _matrices(m)[2], square))):
                (finished + n * k.lanes).store(value if self._panels else value.cast("sitofp", "f32") * 0.25)
            if self._panels:
                for i in k.range(0, uneven * m):
                    sums = [k.lift(0)] * m
                    for tap in k.range(0, 9, carry=sums):
                        pixels = [image.pixel(corner, (i + tap // 3, tap % 3 + j)) for j in range(m)]
                        given = [pixel + column // self._per_group * depth for pixel in pixels]
                        accumulate(k, sums, given, self._panels + (column * 9 + tap * k.lanes) * depth, depth)
                    for j, value in enumerate(sums):
                        (finished + (i * m + j) * k.lanes).store(value)
            for i in k.range(0, k.at_most(m, height - down * m)):
                for at in k.range(0, k.at_most(m, width - across * m)):
                    position = (batch * height + down * m + i) * width + across * m + at
                    self._output.store(position, column, (finished + (i * m + at) * k.lanes).load())


def to_tiles(machine: Machine, x: Tensor, window: Window, m: int) -> Kernel:
    """From [batch, height, width, channels] to [batch, tiles down, tiles across, (m + 2)^2 * channels]."""
    k = Kernel("to_tiles", machine)
    image = _tiled(k, x, window, m)
    size = (m + 2) ** 2 * image.channels
    pointer, tile = k.output([*image.positions, size]), k.distribute(product(image.positions), work=size)
    _spread(k, image, tile, m, pointer + tile * size, image.channels)
    return k


def from_tiles(
    machine: Machine, products: Tensor, x: Tensor, window: Window, weights: Array, m: int, epilogue: Epilogue
) -> Kernel:
    """From [batch, tiles down, tiles across, (m + 2)^2 * columns] to [batch, height, width, columns]."""
    k = Kernel("from_tiles", machine)
    pointer, (*tiles, size) = k.input(products)
    result = _Result(k, _tiled(k, x, window, m), window, weights, m, epilogue)
    tile = k.distribute(product(tiles), work=size)
    result.gather(tile, pointer + tile * size, weights.shape[-1])
    return k


def suits_blocks(m: int, result: Sequence[int], channels: int) -> bool:
    """Every block reads all the weights, which costs too much where they are many and the tiles are few."""
    return channels * result[-1] <= _FEW_WEIGHTS or _count(m, result) >= 2 * _LONG_BLOCK


def suits_integers(machine: Machine, window: Window, result: Sequence[int], channels: int) -> bool:
    """Whether `in_blocks` with m = 2 is faster than a direct convolution of i16, and cannot overflow."""
    pays = choose_size(machine._replace(winograd=min(machine.winograd, 2)), window, result, channels) == 2
    return pays and _count(2, result) >= _LONG_BLOCK and 4 * 9 * channels <= MOST_TERMS


def in_blocks(
    machine: Machine, x: Tensor, window: Window, weights: Array, m: int, epilogue: Epilogue, fill: Tensor | float = 0.0
) -> Kernel:
    """All three steps for a few tiles at a time, in a second result that is small enough to stay in the cache.

    The weights may have only one group's channels.
    """
    k, points, (depth, columns) = Kernel("winograd", machine), (m + 2) ** 2, weights.shape[2:]
    image = _tiled(k, x, window, m, fill)
    channels, per_group = image.channels, columns * depth // image.channels
    dot, terms, kind = (Dot("i16", "i16"), 2, "i32") if x.element == "i16" else (None, 1, "f32")
    rows, vectors = choose_tile(machine._replace(registers=machine.registers - bool(dot)), _LONG_BLOCK, per_group)
    vectors = vectors if depth == channels else math.gcd(vectors, per_group // k.lanes)  # a panel lies in one group
    width = vectors * k.lanes
    result, factors = _Result(k, image, window, weights, m, epilogue), tile_weights(weights, m)
    words = ((4 * factors).astype(np.int16) if dot else factors).reshape(points, columns, -1, terms).swapaxes(1, 2)
    panels = k.constant(into_panels(words.reshape(points, -1, columns * terms), width * terms), x.element)
    padded = columns + -columns % width
    sharers = math.ceil((_SHORT_BLOCK if depth * columns <= _FEW_WEIGHTS else _LONG_BLOCK) / rows)
    # A point's products take the place of the point before it. The extra line keeps the points in different cache sets.
    slot, tiles = sharers * rows * max(channels, padded) + 16, product(image.positions)
    groups, share = ceil_div(tiles, rows), math.ceil(width / sharers / 4) * 4
    rounds = k.at_most(k.at_least(groups // (k.workers * sharers), 1), machine.tasks_per_worker)
    parts = k.at_most(groups, k.workers * rounds)
    rooms, part = k.output([parts, (points + 1) * slot]), k.distribute(parts, work=1 << 20)
    room, end = rooms + part * ((points + 1) * slot), k.at_most((part + 1) * groups // parts * rows, tiles)

    def multiply(point: Value, count: Value) -> None:
        source, target = (room + (point + 1) * slot).view(x.element), (room + point * slot).view(kind)
        for left in k.range(0, padded, width):
            panel, start = panels + (point * padded + left) * depth, source + left // per_group * depth
            for top in k.range(0, count, rows):
                # Rows past the last tile repeat it, since leftover memory may hold numbers that are slow to multiply.
                given = [start + k.at_most(top + r, count - 1) * channels for r in range(rows)]
                sums, ahead = (
                    [k.lift(0, kind, k.lanes)] * (rows * vectors),
                    panel + (top // rows * share + width) * depth,
                )
                accumulate(k, sums, given, panel, depth // terms, ahead=(ahead, share * terms), dot=dot)
                for i, total in enumerate(sums):
                    (target + (top * padded + left) + (i // vectors * padded + i % vectors * k.lanes)).store(total)

    for first in k.range(part * groups // parts * rows, end, sharers * rows):
        count = k.at_most(sharers * rows, end - first)
        for at in k.range(0, count):
            _spread(k, image, first + at, m, (room + slot).view(x.element) + at * channels, slot * terms)
        for point in k.range(0, points):
            multiply(point, count)
        for at in k.range(0, count):
            result.gather(first + at, room.view(kind) + at * padded, slot)
    return k
