"""Fourier transforms of any length, also one that is known only at run time, as products of small matrices."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank, refusal
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.reductions import is_narrow
from shortrt.compiler.graph.operators.shaping import reshape, split, take_runs
from shortrt.compiler.graph.operators.tensors import arange, full, indexed, move_axis, new_axis, number, pick
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import Array, DType

_LARGEST_MATRIX = 512  # points of a transform that is one product
_LEAN = 1e-12  # no power of two, so that the two parts round differently
# A convolution's length is the cube of one of these. Each cube is about twice the one before.
_RADICES = (4, 6, *(first << power for power in range(8) for first in (8, 10, 12)))


class _Complex(NamedTuple):
    real: Value
    imag: Value

    def each(self, change: Callable[[Value], Value]) -> "_Complex":
        return _Complex(change(self.real), change(self.imag))

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)


def _roots(rows: int, columns: int, period: int, sign: int) -> Array:
    """e^(sign 2 pi i row column / period)."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % period
    return np.asarray(np.exp(sign * 1j * math.tau / period * turns))


def _on_circle(graph: Graph, turns: Value, period: Size, sign: int, element: DType) -> _Complex:
    """e^(sign 2 pi i turns / period). Whole periods are taken off while the turns are still exact."""
    period = sizes.greatest(period, 1)
    turns = graph.cast(graph.add("Mod", turns, graph.integers(period)), element)
    angles = turns / number(graph, period, element) * (sign * math.tau)
    return _Complex(graph.add("Cos", angles), graph.add("Sin", angles))


def _table(graph: Graph, rows: Size, columns: Size, period: Size, sign: int, element: DType) -> _Complex:
    """`_roots` for any sizes."""
    if not sizes.is_fixed([rows, columns, period]):
        return _on_circle(graph, arange(graph, rows, ones=1) * arange(graph, columns), period, sign, element)
    roots = _roots(rows, columns, period, sign)
    return _Complex(graph.constant(roots.real, element), graph.constant(roots.imag, element))


def _by_matrix(graph: Graph, z: _Complex, sign: int) -> _Complex:
    """The transform along the last axis as one real product, with the two parts side by side."""
    add, count = graph.add, dims(z.real)[-1]
    cosine, sine = _table(graph, count, count, count, sign, dtype(z.real))
    matrix = add("Concat", add("Concat", cosine, sine, axis=1), add("Concat", -sine, cosine, axis=1), axis=0)
    return _Complex(*split(graph, add("MatMul", add("Concat", *z, axis=-1), matrix), -1, [count, count]))


def _by_factors(graph: Graph, z: _Complex, factors: Sequence[Size], sign: int) -> _Complex:
    """Cooley and Tukey's way: as a matrix, the signal is transformed along its columns and then along its rows."""
    (*rows, count), (outer, *others) = dims(z.real), factors
    if not others:
        is_large = isinstance(count, int) and count > _LARGEST_MATRIX
        return _transform(graph, z, sign) if is_large else _by_matrix(graph, z, sign)

    def turned(x: Value) -> Value:
        return move_axis(graph, x, -1, -2)

    inner = sizes.product(others)
    z = _by_factors(graph, z.each(lambda x: turned(reshape(graph, x, [*rows, outer, inner]))), [outer], sign)
    z = z.times(_table(graph, inner, outer, count, sign, dtype(z.real)))
    z = _by_factors(graph, z.each(turned), others, sign)
    return z.each(lambda x: reshape(graph, turned(x), [*rows, count]))


def _radix_for(length: Size) -> Size:
    """The first whose cube is at least a length."""
    steps = ((larger - radix) * sizes.less(radix**3, length) for radix, larger in itertools.pairwise(_RADICES))
    return sizes.least(_RADICES[0] + sum(steps), _RADICES[-1])  # as one term, which keeps its powers short


def _by_convolution(graph: Graph, z: _Complex, sign: int) -> _Complex:
    """Bluestein's way: 2jk is j² + k² - (k - j)², so a transform is a convolution, which may have a longer period."""
    count, element = dims(z.real)[-1], dtype(z.real)
    factors = [_radix_for(2 * count - 1)] * 3
    period = sizes.product(factors)
    graph.require(sizes.less(2 * count - 2, period), "a transform is too long")

    def chirp(places: Value, direction: int) -> _Complex:
        return _on_circle(graph, places * places, 2 * count, direction, element)

    def lengthened(x: Value) -> Value:
        after = [*[0] * (rank(x) - 1), sizes.greatest(period - count, 0)]
        padded = pad(graph, x, [0] * rank(x), after, graph.constant(0, element))
        return reshape(graph, padded, [*dims(x)[:-1], period])

    places = arange(graph, period)
    distances = graph.add("Min", places, graph.integers(period) - places)
    response = _by_factors(graph, chirp(distances, -sign), factors, -1)
    response = response.each(lambda x: x / number(graph, period, element))
    weights = chirp(arange(graph, count), sign)
    spectrum = _by_factors(graph, z.times(weights).each(lengthened), factors, -1)
    convolved = _by_factors(graph, spectrum.times(response), factors, 1)
    return convolved.each(lambda x: take_runs(graph, x, {-1: (0, count, 1)})).times(weights)


def _transform(graph: Graph, z: _Complex, sign: int) -> _Complex:
    """Along the last axis, which is too long for one product, or may be."""
    count = dims(z.real)[-1]
    divisors = [n for n in range(2, math.isqrt(count) + 1) if count % n == 0] if isinstance(count, int) else []
    if not divisors:
        return _by_convolution(graph, z, sign)
    return _by_factors(graph, z, [count // divisors[-1], divisors[-1]], sign)


def _fourier(graph: Graph, x: Value, bins: Size, sign: int) -> Value:
    """The first `bins` sums of x[..., n, 1 or 2] times e^(sign 2 pi i j k / n), as [..., bins, 2]."""
    add, (*rows, count, parts), element = graph.add, dims(x), dtype(x)
    if sizes.is_fixed([count, bins]) and count <= _LARGEST_MATRIX:
        return _short(graph, x, bins, sign)
    imag = full(graph, [*rows, count], 0, element) if parts == 1 else pick(graph, x, -1, 1)
    z = _transform(graph, _Complex(pick(graph, x, -1, 0), imag), sign)
    real, imag = z.each(lambda y: take_runs(graph, y, {-1: (0, bins, 1)}))
    if parts == 1:  # The first bin and the middle one are real, and rounding must not decide their angle.
        twice = arange(graph, bins) * 2
        imag = add("Where", add("Or", add("Equal", twice, 0), add("Equal", twice, graph.integers(count))), 0, imag)
    return add("Concat", new_axis(graph, real, -1), new_axis(graph, imag, -1), axis=-1)


def _short(graph: Graph, x: Value, bins: int, sign: int) -> Value:
    """The same as one product, which reads and writes the parts as they lie."""
    *rows, count, parts = dims(x)
    matrix = _roots(count, bins, count, sign)[:, None] * np.array([[1], [1j]])[:parts]
    if parts == 1:
        # The first bin and the middle one are real. PyTorch exports an angle as atan(imag / real), which is NaN where a
        # sum cancels exactly, and -pi for a negative number unless `imag` is above zero. At lengths that are no power
        # of two, ONNX Runtime's rounding prevents both, and vocoders rely on that. So these bins lean a little.
        is_real = 2 * np.arange(bins) % count == 0
        matrix[..., is_real] = matrix[..., is_real].real * (1 - _LEAN * 1j * (count.bit_count() > 1))
    matrix = matrix.view(np.float64).reshape(count * parts, 2 * bins).astype(dtype(x))
    return reshape(graph, graph.add("MatMul", reshape(graph, x, [*rows, count * parts]), matrix), [*rows, bins, 2])


def _resized(graph: Graph, x: Value, length: Size) -> Value:
    after = [0] * (rank(x) - 2) + [length - dims(x)[-2], 0]
    return pad(graph, x, [0] * rank(x), after, graph.constant(0, dtype(x)))


def _dft(graph: Graph, node: Node) -> Result:
    (given, length, axis), options = operands(node, 3), attributes(node)
    x, inverse, halved = (
        graph.cast(given, np.float32) if is_narrow(given) else given,
        options.get("inverse"),
        options.get("onesided"),
    )
    (axis,) = [options.get("axis", 1 if graph.opset < 20 else -2)] if axis is None else graph.elements(axis)
    if not isinstance(axis, int):
        raise refusal(node, "whose axis is known only at run time", "Export the model with a constant axis.")
    own = dims(x := move_axis(graph, x, axis, -2))[-2]
    (count,) = [2 * (own - 1) if inverse and halved else own] if length is None else graph.elements(length)
    half = sizes.quotient(count, 2) + 1
    if inverse and halved:  # each bin but the first and the middle stands for its mirror image too
        mirrored = graph.add("Mod", arange(graph, half, ones=1) * 2, graph.integers(count))
        x = _resized(graph, x, half) * (2 - graph.cast(graph.add("Equal", mirrored, 0), dtype(x)))
    y = _fourier(graph, _resized(graph, x, count), half if halved and not inverse else count, 1 if inverse else -1)
    y = take_runs(graph, y, {-1: (0, 1, 1)}) if inverse and halved else y
    return graph.cast(move_axis(graph, y / number(graph, count, dtype(y)) if inverse else y, -2, axis), dtype(given))


def _stft(graph: Graph, node: Node) -> Result:
    given, hop, window, length = operands(node, 4)
    x = graph.cast(given, np.float32) if is_narrow(given) else given
    x = new_axis(graph, x, 2) if rank(x) == 2 else x
    (batch, samples, parts), (hop,) = dims(x), graph.elements(hop)
    (count,) = dims(window) if window else [samples] if length is None else graph.elements(length)
    graph.require(
        sizes.less(0, hop) * sizes.less(0, count) * sizes.less(count, samples + 1), "a frame does not fit the signal"
    )
    shape = [batch, sizes.quotient(sizes.greatest(samples - count, 0), hop) + 1, count, parts]
    frames = indexed(graph, x, shape, lambda n, frame, i, part: [n, frame * hop + i, part])
    frames = frames * new_axis(graph, graph.cast(window, dtype(x)), 1) if window else frames
    bins = sizes.quotient(count, 2) + 1 if attributes(node).get("onesided", 1) else count
    return graph.cast(_fourier(graph, frames, bins, -1), dtype(given))


FOURIER: dict[str, Callable[[Graph, Node], Result]] = {"DFT": _dft, "STFT": _stft}
