"""Winograd's 3x3 convolution: a tile of m x m results for (m + 2)^2 multiplications instead of 9 m^2.

Three kernels in a row: `to_tiles`, a grouped product with `tile_weights`, and `from_tiles`.

The transforms mix all the pixels of a tile, and rely on cancellation to part them again. A NaN, an infinity or a pixel
far larger than its neighbours would spoil results whose windows do not cover it, so such a tile is convolved directly.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.epilogue import Epilogue, Output
from shortrt.kernels.kernel import Kernel, Tensor
from shortrt.kernels.language import Code, Value, product, unravel
from shortrt.kernels.machine import Machine
from shortrt.kernels.panels import accumulate, pack
from shortrt.kernels.pointers import Pointer
from shortrt.kernels.window import Image, Window

# Where the polynomials are evaluated, besides infinity. 1/2 and -2 round less than the textbook's 2 and -2.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
# A tile's sum of squares may be this many times that of its weakest central pixel. For like pixels the ratio is 36.
_MOST_CONTRAST = 8192


def choose_size(machine: Machine, window: Window, result: Sequence[int], channels: int) -> int:
    """The fastest m for a result of shape [batch, height, width, columns], or 0 if a direct convolution is."""
    batch, height, width, columns = result
    plain = window.sizes == (3, 3) and window.strides == window.dilations == (1, 1)
    plain = plain and max(window.before + window.after) < 3  # every window covers a pixel
    if not plain or channels % machine.lanes or columns % machine.lanes:
        return 0

    def cost(m: int) -> float:
        """In multiplications. Fetching a float from beyond the core's cache takes as long as 1.5 vectors of them."""
        fetch = 1.5 * machine.lanes
        if m == 0:
            return 9 * channels * columns * (batch * height * width + fetch) * 0.9  # the rounding is better, too
        tiles = batch * math.ceil(height / m) * math.ceil(width / m)
        return (m + 2) ** 2 * (channels * columns * (tiles + fetch) + tiles * (channels + columns) * fetch)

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
        (factor, total), *rest = [(float(f), value) for f, value in zip(factors, values, strict=True) if f]
        total = total * factor
        for factor, value in rest:
            total = k.fma(value, factor, total)
        return total

    for _ in range(2):
        square = [[dot(factors, row) for row in square] for factors in matrix]
    return square


def tile_weights(weights: Array, m: int) -> Array:
    """From [3, 3, channels, columns] to [(m + 2)^2, columns, channels]."""
    matrix = _matrices(m)[1]
    return np.asarray(np.kron(matrix, matrix) @ weights.reshape(9, -1), np.float32).reshape(-1, *weights.shape[2:]).mT


def _tiled(k: Kernel, x: Tensor, window: Window, m: int) -> Image:
    after = tuple(pad + m - 1 for pad in window.after)  # so that the last, partial tile counts
    return Image(k, x, Window((m + 2, m + 2), (m, m), (1, 1), window.before, after))


def to_tiles(machine: Machine, x: Tensor, window: Window, m: int) -> Kernel:
    """From [batch, height, width, channels] to [batch, tiles down, tiles across, (m + 2)^2 * channels]."""
    k, side = Kernel("to_tiles", machine), m + 2
    image = _tiled(k, x, window, m)
    size = side * side * image.channels
    pointer, tile = k.output([*image.positions, size]), k.distribute(product(image.positions), work=size)
    corner = image.corner(tile)
    pixels = [[image.pixel(corner, (i, j)) for j in range(side)] for i in range(side)]
    for channel in k.range(0, image.channels, k.lanes):
        square = _transform(k, _matrices(m)[0], [[(pixel + channel).load() for pixel in row] for row in pixels])
        for i, value in enumerate(itertools.chain(*square)):
            (pointer + (tile * size + i * image.channels + channel)).store(value)
    return k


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


def from_tiles(
    machine: Machine, products: Tensor, x: Tensor, window: Window, weights: Array, m: int, epilogue: Epilogue
) -> Kernel:
    """From [batch, tiles down, tiles across, (m + 2)^2 * columns] to [batch, height, width, columns].

    `x` and `weights` are the convolution's own, for the tiles that are convolved directly.
    """
    k, side = Kernel("from_tiles", machine), m + 2
    pointer, (*tiles, size) = k.input(products)
    image, (channels, columns) = _tiled(k, x, window, m), weights.shape[2:]
    panels = k.constant(pack(weights.reshape(-1, columns), k.lanes))
    height, width = (window.positions(axis, length) for axis, length in enumerate(image.sizes))
    output, item = Output(k, [tiles[0], height, width, columns], epilogue), k.distribute(product(tiles), work=size)
    batch, down, across = unravel(item, tiles)
    corner = image.corner(item)
    uneven = _is_uneven(k, image, corner, m)
    finished = k.stack(m * m * k.lanes)
    for column in k.range(0, columns, k.lanes):
        start = pointer + (item * size + column)
        square = [[(start + (i * side + j) * columns).load() for j in range(side)] for i in range(side)]
        for n, value in enumerate(itertools.chain(*_transform(k, _matrices(m)[2], square))):
            (finished + n * k.lanes).store(value)
        for i in k.range(0, uneven * m):
            sums = [k.lift(0)] * m
            for tap in k.range(0, 9, carry=sums):
                pixels = [image.pixel(corner, (i + tap // 3, tap % 3 + j)) for j in range(m)]
                accumulate(k, sums, pixels, panels + (column * 9 + tap * k.lanes) * channels, channels)
            for j, value in enumerate(sums):
                (finished + (i * m + j) * k.lanes).store(value)
        for i in k.range(0, k.at_most(m, height - down * m)):
            for at in k.range(0, k.at_most(m, width - across * m)):
                position = (batch * height + down * m + i) * width + across * m + at
                output.store(position, column, (finished + (i * m + at) * k.lanes).load())
    return k
