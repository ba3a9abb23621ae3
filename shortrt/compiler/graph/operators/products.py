"""Einsum and the odd forms of MatMul, all as plain products of matrices."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, rank
from shortrt.compiler.graph.inference import broadcast
from shortrt.compiler.graph.operators.factors import wide_product, widened
from shortrt.compiler.graph.operators.reductions import narrow, reduce
from shortrt.compiler.graph.operators.shaping import expand, reshape
from shortrt.compiler.graph.operators.tensors import indexed, move_axis, new_axis, pick
from shortrt.compiler.graph.sizes import Size

Term = tuple[Value, list[str]]  # a tensor, and a name for each axis


def _gemm(graph: Graph, node: Node) -> Result:
    """It stays only as a dense layer, whose kernel takes the bias in."""
    (a, b, c), options = operands(node, 3), attributes(node)
    is_row = c is None or (constant(c) is not None and dims(c)[:-1] in ((), (1,)))
    is_dense = rank(a) == rank(b) == 2 and constant(b) is not None and is_row and not options.get("transA")
    return None if is_dense and 0 not in dims(a) + dims(b) else general_product(graph, node)


def general_product(graph: Graph, node: Node) -> Result:
    (a, b, c), options = operands(node, 3), attributes(node)
    a, b = (move_axis(graph, x, -1, -2) if options.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    y = wide_product(graph, a, b)

    def scaled(x: Value, factor: float) -> Value:
        if factor == 1 or "float" in dtype(x).name:
            return x if factor == 1 else graph.add("Mul", x, factor)
        return graph.cast(graph.cast(x, np.float64) * factor, dtype(x))

    y, beta = scaled(y, options.get("alpha", 1)), options.get("beta", 1)
    if c is not None and beta != 0:
        y = reshape(graph, y + scaled(widened(graph, c), beta), dims(y))
    return narrow(graph, y, dtype(a))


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


PRODUCTS: dict[str, Callable[[Graph, Node], Result]] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _product,
}
