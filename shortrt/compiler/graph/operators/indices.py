"""The operators that read and write at indices. One out of range is a fault of the call, and touches nothing."""

from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, rank, refusal
from shortrt.compiler.graph.operators.primitives import looked_up, scattered
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.operators.tensors import along, arange, full, pick, spread
from shortrt.compiler.graph.sizes import Size

_OUT_OF_RANGE = "an index is out of range"
_REDUCTIONS = {"none": "", "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _admitted(graph: Graph, indices: Value, length: Size) -> tuple[Value, bool]:
    """Check on the host what can be. Gives the indices, and whether a kernel has to check them."""
    known = constant(indices)
    if known is None:
        graph.require(
            sizes.either([sizes.less(0, length), sizes.equal(sizes.product(dims(indices)), 0)]), _OUT_OF_RANGE
        )
        return indices, True
    if known.size:
        graph.require(sizes.less(max(int(known.max()), ~int(known.min())), length), _OUT_OF_RANGE)
    if isinstance(length, int) and (known < 0).any():
        return graph.constant(np.where(known < 0, known + length, known)), False
    return indices, bool((known < 0).any())


def from_start(graph: Graph, node: Node) -> Result:
    """A negative index becomes one that no axis has."""
    (indices,) = operands(node)
    return graph.add("Where", graph.add("Less", indices, 0), int(np.iinfo(dtype(indices)).max), indices)


def _gather(graph: Graph, node: Node) -> Result:
    (x, given), shape = operands(node), dims(node.outputs[0])
    axis = attributes(node).get("axis", 0) % rank(x)
    indices, is_checked = _admitted(graph, given, dims(x)[axis])
    if (known := constant(given)) is not None and known.size == 1:
        start = known.item() + (dims(x)[axis] if known.item() < 0 else 0)
        return reshape(graph, take_runs(graph, x, {axis: (start, 1, 1)}), shape)
    return looked_up(graph, x, *spread(graph, x, indices, axis), is_checked)


def _by_elements(graph: Graph, node: Node) -> tuple[list[int | Value], bool]:
    x, given = operands(node)[:2]
    axis = attributes(node).get("axis", 0) % rank(x)
    graph.require(rank(given) == rank(x), "the numbers of axes do not agree")
    for other, (size, whole) in enumerate(zip(dims(given), dims(x), strict=True)):
        graph.require(other == axis or sizes.less(size, whole + 1))
    indices, is_checked = _admitted(graph, given, dims(x)[axis])
    return along(x, indices, axis), is_checked


def _by_tuples(graph: Graph, node: Node) -> tuple[list[Size], list[int | Value], bool]:
    """The shape of what is read or written, its places, and whether a kernel has to check them."""
    (x, given), first = operands(node)[:2], attributes(node).get("batch_dims", 0)
    *outer, depth = dims(given)
    graph.require(isinstance(depth, int), "the length of an index is not fixed")
    graph.require_equal(dims(x)[:first], outer[:first])
    rest = dims(x)[first + depth :]
    columns = [_admitted(graph, pick(graph, given, -1, at), dims(x)[first + at]) for at in range(depth)]
    indices = [reshape(graph, column, [*outer, *[1] * len(rest)]) for column, _ in columns]
    places = [*range(first), *indices, *range(len(outer), len(outer) + len(rest))]
    return [*outer, *rest], places, any(is_checked for _, is_checked in columns)


def _gather_elements(graph: Graph, node: Node) -> Result:
    x, indices = operands(node)
    return looked_up(graph, x, dims(indices), *_by_elements(graph, node))


def _scatter(graph: Graph, node: Node) -> Result:
    (x, indices, updates), reduction = operands(node), attributes(node).get("reduction", "none")
    by_tuples = node.op_type == "ScatterND"
    shape, places, is_checked = _by_tuples(graph, node) if by_tuples else (dims(indices), *_by_elements(graph, node))
    graph.require_equal(dims(updates), shape)
    updates = reshape(graph, updates, shape)
    if reduction == "mean" and dtype(x).kind not in "biu":
        ones = full(graph, dims(x), 1, dtype(x)), full(graph, shape, 1, dtype(x))
        sums, counts = (scattered(graph, a, b, places, "Add", is_checked) for a, b in ((x, updates), ones))
        return graph.add("Div", sums, counts)
    if reduction not in _REDUCTIONS:
        raise refusal(node, f"as a {reduction} of {dtype(x).name}")
    operator = (
        {"Add": "Or", "Mul": "And"}.get(name, name)
        if (name := _REDUCTIONS[reduction]) and dtype(x) == np.bool_
        else name
    )
    return scattered(graph, x, updates, places, operator, is_checked)


def _one_hot(graph: Graph, node: Node) -> Result:
    (indices, _, values), shape = operands(node), dims(node.outputs[0])
    axis = attributes(node).get("axis", -1) % len(shape)
    indices = graph.add("Unsqueeze", graph.cast(indices, np.int64), [axis])
    indices = graph.add("Where", graph.add("Less", indices, 0), indices + graph.integers(shape[axis]), indices)
    is_hot = graph.add("Equal", indices, arange(graph, shape[axis], ones=len(shape) - 1 - axis))
    return graph.add("Where", is_hot, pick(graph, values, 0, 1), pick(graph, values, 0, 0))


def _diagonals(graph: Graph, x: Value) -> Value:
    """For each element of a matrix, how far it lies to the right of the main diagonal."""
    return graph.add("Sub", arange(graph, dims(x)[-1]), arange(graph, dims(x)[-2], ones=1))


def _triangle(graph: Graph, node: Node) -> Result:
    x, diagonal = operands(node, 2)
    test = "GreaterOrEqual" if attributes(node).get("upper", 1) else "LessOrEqual"
    is_kept = graph.add(test, _diagonals(graph, x), 0 if diagonal is None else reshape(graph, diagonal, ()))
    return graph.add("Where", is_kept, x, 0)


def _eye(graph: Graph, node: Node) -> Result:
    is_one = graph.add("Equal", _diagonals(graph, operands(node)[0]), attributes(node).get("k", 0))
    return graph.cast(is_one, dtype(node.outputs[0]))


INDEXING: dict[str, Callable[[Graph, Node], Result]] = {
    "EyeLike": _eye,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda graph, node: looked_up(graph, operands(node)[0], *_by_tuples(graph, node)),
    "OneHot": _one_hot,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Trilu": _triangle,
}
