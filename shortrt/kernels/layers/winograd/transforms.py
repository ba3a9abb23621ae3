"""The Toom-Cook transforms of an image, of weights and of results, along each axis that has them."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.values import Value

# Where the polynomials are evaluated besides infinity, by the number of all points. These round less than the
# textbook's whole numbers. Each has its negative beside it, so that half of the arithmetic is shared.
_POINTS = {
    4: (0, 1, -1),
    5: (0.625, -0.625, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.5, -0.5, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
COUNTS = tuple(_POINTS)


class Axis(NamedTuple):
    """A window is cut into `chunks` of `taps`, and a tile has `results` along this axis. With one, it is direct."""

    results: int
    taps: int
    chunks: int = 1

    @property
    def points(self) -> int:
        return self.results + self.taps - 1


Tiling = tuple[Axis, ...]


def points(tiling: Tiling) -> int:
    return math.prod(axis.points for axis in tiling)


def chunks(tiling: Tiling) -> int:
    return math.prod(axis.chunks for axis in tiling)


class _Matrices(NamedTuple):
    image: Array
    weights: Array
    result: Array


@functools.cache
def _matrices(axis: Axis) -> _Matrices:
    if axis.points == 1:
        return _Matrices(*np.ones((3, 1, 1)))
    places = _POINTS[axis.points]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(places, terms, increasing=True), np.eye(terms)[-1]])

    others = [[q for q in places if q != p] for p in places]
    image = np.array([[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(places)[::-1]])
    # Moving the denominators to the weights, which are transformed once in float64, leaves the image's exact.
    scale = np.array([[math.prod(p - q for q in roots)] for p, roots in zip(places, others, strict=True)] + [[1]])
    return _Matrices(image, evaluation(axis.taps) / scale, evaluation(axis.results).T)


def tile_weights(weights: Array, tiling: Tiling) -> Array:
    """From [*window, channels, columns] to [points, columns, chunks * channels]."""
    *window, channels, columns = weights.shape
    lacking = [(0, axis.chunks * axis.taps - size) for axis, size in zip(tiling, window, strict=True)]
    cut = np.pad(weights, [*lacking, (0, 0), (0, 0)]).reshape(*(n for a in tiling for n in (a.chunks, a.taps)), -1)
    taps_first = cut.transpose(*range(1, cut.ndim - 1, 2), *range(0, cut.ndim, 2))
    matrix = functools.reduce(np.kron, (_matrices(axis).weights for axis in tiling))
    transformed = np.asarray(matrix @ taps_first.reshape(matrix.shape[1], -1), np.float32)
    return transformed.reshape(len(matrix), chunks(tiling) * channels, columns).mT


def from_image(tiling: Tiling, pixels: Sequence[Value]) -> list[Value]:
    """The points of a tile. Both they and its pixels are in row-major order."""
    return _along_each([_matrices(axis).image for axis in tiling], pixels)


def to_results(tiling: Tiling, products: Sequence[Value]) -> list[Value]:
    return _along_each([_matrices(axis).result for axis in tiling], products)


def _along_each(matrices: Sequence[Array], values: Sequence[Value]) -> list[Value]:
    """Each round transforms the last axis and makes it the first."""
    for matrix in reversed(matrices):
        count = matrix.shape[1]
        lines = [_times(matrix, values[start : start + count]) for start in range(0, len(values), count)]
        values = list(itertools.chain(*zip(*lines, strict=True)))
    return list(values)


def _times(matrix: Array, values: Sequence[Value]) -> list[Value]:
    """The rows or columns for a point and for its negative differ only in signs, and share their sums."""
    matrix, values = matrix.copy(), list(values)
    for at in range(len(values) - 1):
        first, second = matrix[:, at].copy(), matrix[:, at + 1].copy()
        if len(matrix) < len(values) and first.any() and (abs(first) == abs(second)).all() and first.all():
            values[at : at + 2] = values[at] + values[at + 1], values[at] - values[at + 1]
            matrix[:, at], matrix[:, at + 1] = (first + second) / 2, (first - second) / 2
    results: list[Value] = []
    while len(results) < len(matrix):
        first, second = matrix[len(results)], matrix[min(len(results) + 1, len(matrix) - 1)]
        if (abs(first) == abs(second)).all() and (first != second).any() and (first + second).any():
            even, odd = _dot((first + second) / 2, values), _dot((first - second) / 2, values)
            results += [even + odd, even - odd]
        else:
            results.append(_dot(first, values))
    return results


def _dot(factors: Array, values: Sequence[Value]) -> Value:
    k, number = values[0].code, float if values[0].is_float else round
    terms = [(number(factor), value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = (operator.add if factor == 1 else operator.sub)(total, value)
        else:
            total = k.fma(value, factor, total) if value.is_float else total + value * factor
    return total
