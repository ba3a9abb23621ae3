"""Einsum, Fourier transforms and the odd forms of MatMul, all as plain products of matrices."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, rank, refusal
from shortrt.compiler.graph.inference import broadcast
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.reductions import is_narrow, reduce
from shortrt.compiler.graph.operators.shaping import expand, reshape, split, take_runs
from shortrt.compiler.graph.operators.tensors import arange, indexed, move_axis, new_axis, number, pick, take
from shortrt.compiler.graph.sizes import Size

Term = tuple[Value, list[str]]  # a tensor, and a name for each axis
_LARGEST_MATRIX = 512  # points of a transform that is one product


def _gemm(graph: Graph, node: Node) -> Result:
    """It stays only as a dense layer, whose kernel takes the bias in."""
    (a, b, c), options = operands(node, 3), attributes(node)
    is_row = c is None or (constant(c) is not None and dims(c)[:-1] in ((), (1,)))
    is_dense = rank(a) == rank(b) == 2 and constant(b) is not None and is_row and not options.get("transA")
    return None if is_dense and 0 not in dims(a) + dims(b) else general_product(graph, node)


def general_product(graph: Graph, node: Node) -> Result:
    (a, b, c), options = operands(node, 3), attributes(node)
    a, b = (graph.add("Transpose", x) if options.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    y = graph.add("MatMul", a, b)

    def scaled(x: Value, factor: float) -> Value:
        if factor == 1 or "float" in dtype(x).name:
            return x if factor == 1 else graph.add("Mul", x, factor)
        return graph.cast(graph.cast(x, np.float64) * factor, dtype(x))

    y, beta = scaled(y, options.get("alpha", 1)), options.get("beta", 1)
    if c is None or beta == 0:
        return y
    return reshape(graph, y + scaled(c, beta), dims(y))


def _product(graph: Graph, node: Node) -> Result:
    a, b = operands(node)
    if rank(b) == 1:
        return pick(graph, graph.add("MatMul", a, new_axis(graph, b, 1)), -1, 0)
    if rank(a) > 1 or (graph.machine and rank(b) == 2 and constant(b) is not None and dtype(a) == np.float32):
        return None  # the kernel takes a vector as it is
    return pick(graph, graph.add("MatMul", new_axis(graph, a, 0), b), -2, 0)


def _arranged(graph: Graph, term: Term, *groups: Sequence[str]) -> Value:
    """A term with one axis for each group of its own."""
    x, names = term
    size = dict(zip(names, dims(x), strict=True))
    x = graph.add("Transpose", x, perm=[names.index(name) for group in groups for name in group]) if names else x
    return reshape(graph, x, [sizes.product(size[name] for name in group) for group in groups])


def _einsum(graph: Graph, node: Node) -> Result:
    left, arrow, right = attributes(node)["equation"].replace(" ", "").replace("...", ".").partition("->")
    inputs, spelled = operands(node), left.split(",")
    graph.require(len(spelled) == len(inputs), "the equation does not match the operands")
    extra = max(rank(x) - len(text) + 1 if "." in text else 0 for x, text in zip(inputs, spelled, strict=True))

    def named(text: str, count: int) -> list[str]:
        return [
            name
            for letter in text
            for name in ([str(i) for i in range(extra - count, extra)] if letter == "." else letter)
        ]

    terms = [(x, named(text, rank(x) - len(text) + 1)) for x, text in zip(inputs, spelled, strict=True)]
    wanted = named(
        right if arrow else "." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1)), extra
    )
    size: dict[str, Size] = {}
    for x, names in terms:
        graph.require(len(names) == rank(x), "the equation does not match the operands")
        for name, own in zip(names, dims(x), strict=True):
            (size[name],) = broadcast(graph, (size.get(name, 1),), (own,))

    def reduced(term: Term, needed: Sequence[str]) -> Term:
        """With each name once and at its full size, and without those that nothing else needs."""
        x, names = term
        kept = list(dict.fromkeys(names))
        for name, own in zip(names, dims(x), strict=True):
            graph.require_equal([size[name] if own == 1 else own], [size[name]])
        x = expand(graph, x, [size[name] for name in names])
        if kept != names:
            x = indexed(graph, x, [size[name] for name in kept], lambda *at: [at[kept.index(name)] for name in names])
        axes = tuple(axis for axis, name in enumerate(kept) if name not in needed)
        return reduce(graph, "ReduceSum", x, axes, 0) if axes else x, [name for name in kept if name in needed]

    first, *others = terms
    for at, second in enumerate(others, 1):
        later = wanted + [name for _, names in others[at:] for name in names]
        first, second = reduced(first, later + second[1]), reduced(second, later + first[1])
        shared = [name for name in first[1] if name in second[1]]
        batch, depth = ([name for name in shared if (name in later) == stays] for stays in (True, False))
        rows, columns = ([name for name in names if name not in shared] for _, names in (first, second))
        leading = [[name] for name in batch]
        factors = _arranged(graph, first, *leading, rows, depth), _arranged(graph, second, *leading, depth, columns)
        names = batch + rows + columns
        first = reshape(graph, graph.add("MatMul" if depth else "Mul", *factors), [size[name] for name in names]), names
    return _arranged(graph, reduced(first, wanted), *([name] for name in wanted))


def _fourier(graph: Graph, x: Value, bins: Size, sign: int) -> Value:
    """The first `bins` sums of x[..., n, 1 or 2] times e^(sign 2 pi i j k / n), as [..., bins, 2]."""
    add, (*rows, count, parts), real = graph.add, dims(x), dtype(x)
    if not sizes.is_fixed([count, bins]):
        angles = arange(graph, count, real) * (sign * math.tau) / number(graph, count, real)
        turns = add("Mod", arange(graph, bins, ones=1) * arange(graph, count), graph.integers(count))
        cosine, sine = (take(graph, add(name, angles), turns) for name in ("Cos", "Sin"))
        a, b = (new_axis(graph, pick(graph, x, -1, min(at, parts - 1)), -2) for at in (0, 1))
        terms = (a * cosine, a * sine) if parts == 1 else (a * cosine - b * sine, a * sine + b * cosine)
        return add("Concat", *(reduce(graph, "ReduceSum", term, (-1,)) for term in terms), axis=-1)

    def roots(first: int, second: int) -> np.ndarray:
        return np.asarray(
            np.exp(sign * 1j * math.tau / count * (np.outer(np.arange(first), np.arange(second)) % count))
        )

    inner = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    if count > _LARGEST_MATRIX and inner > 1:  # Cooley and Tukey's step
        outer = count // inner
        y = _fourier(graph, move_axis(graph, reshape(graph, x, [*rows, outer, inner, parts]), -2, -3), outer, sign)
        (a, b), twist = split(graph, y, -1, [1, 1]), roots(inner, outer)[..., None]
        y = add("Concat", a * twist.real - b * twist.imag, a * twist.imag + b * twist.real, axis=-1)
        y = move_axis(graph, _fourier(graph, move_axis(graph, y, -2, -3), inner, sign), -2, -3)
        return take_runs(graph, reshape(graph, y, [*rows, count, 2]), {-2: (0, bins, 1)})
    matrix = roots(count, bins)[:, None] * np.array([[1], [1j]])[:parts]
    if parts == 1 and count.bit_count() > 1:
        # PyTorch exports the angle of a negative number as -pi unless its imaginary part is above zero. At these
        # lengths ONNX Runtime's rounding lifts it there, and vocoders rely on that. So a real bin leans the same way.
        matrix[..., (2 * np.arange(bins)) % count == 0] *= 1 - 2.0**-40 * 1j
    matrix = matrix.view(np.float64).reshape(count * parts, 2 * bins).astype(real)
    return reshape(graph, add("MatMul", reshape(graph, x, [*rows, count * parts]), matrix), [*rows, bins, 2])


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


PRODUCTS: dict[str, Callable[[Graph, Node], Result]] = {
    "DFT": _dft,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _product,
    "STFT": _stft,
}
