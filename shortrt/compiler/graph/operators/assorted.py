"""Operators that are each rewritten into others by one small function."""

import math
from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    OWN,
    Graph,
    Result,
    attributes,
    constant,
    dims,
    dtype,
    kind,
    operands,
    rank,
    refusal,
)
from shortrt.compiler.graph.operators.ordering import place_of_extreme
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.operators.tensors import arange
from shortrt.compiler.graph.sizes import Size

_LARGEST_DETERMINANT = 32  # rows, each of which is a step of the program


def _normalized(graph: Graph, x: Value, axes: tuple[int, ...], epsilon: float) -> tuple[Value, Value, Value]:
    """Less its mean and over its deviation, then the mean and the inverse of the deviation."""
    mean = reduce(graph, "ReduceMean", x, axes)
    centered = graph.add("Sub", x, mean)
    variance = reduce(graph, "ReduceMean", graph.add("Mul", centered, centered), axes)
    deviation = graph.add("Sqrt", graph.add("Add", variance, epsilon))
    return graph.add("Mul", centered, graph.add("Reciprocal", deviation)), mean, deviation


def _group_normalization(graph: Graph, node: Node) -> Result:
    """The scale and the bias have an element for each channel, or in older models for each group."""
    (x, scale, bias), options = operands(node), attributes(node)
    batch, channels, *_ = dims(x)
    groups, count = options.get("num_groups", channels), dims(scale)[0]
    whole = operands(x.producer())[0] if kind(x.producer()) == f"{OWN}.Reshape" else x  # as PyTorch exports it
    if rank(whole) < 3 or dims(whole)[0] != batch or sizes.remainder(dims(whole)[1], groups) != 0:
        whole = x
    y = graph.own("GroupNorm", [whole], (), dtype(x), dims(whole), groups=groups, epsilon=options.get("epsilon", 1e-5))
    y = reshape(graph, y, [batch, groups, _group_size(x, groups)] if count == groups != channels else dims(x))
    for operator, given, neutral in (("Mul", scale, 1), ("Add", bias, 0)):
        if (known := constant(given)) is None or (known != neutral).any():
            y = graph.add(operator, y, reshape(graph, given, [count] + [1] * (rank(y) - 2)))
    return reshape(graph, y, dims(x))


def _group_size(x: Value, groups: Size) -> Size:
    return sizes.quotient(dims(x)[1], groups) * sizes.product(dims(x)[2:])


def as_groups(graph: Graph, x: Value, groups: Size) -> Value:
    return reshape(graph, x, [dims(x)[0], groups, _group_size(x, groups)])


def normalize_groups(graph: Graph, node: Node) -> Result:
    (x,), details = operands(node), node.meta["details"]
    if details["groups"] == dims(x)[1]:
        return _normalized(graph, x, tuple(range(2, rank(x))), details["epsilon"])[0]
    return reshape(
        graph, _normalized(graph, as_groups(graph, x, details["groups"]), (2,), details["epsilon"])[0], dims(x)
    )


def layer_normalization(graph: Graph, node: Node) -> Result:
    (x, scale, bias), options = operands(node, 3), attributes(node)
    axes = tuple(range(options.get("axis", -1) % rank(x), rank(x)))
    y, mean, deviation = _normalized(graph, x, axes, options.get("epsilon", 1e-5))
    y = graph.add("Mul", y, scale)
    statistics = zip((mean, graph.add("Reciprocal", deviation)), node.outputs[1:], strict=False)
    return [y if bias is None else graph.add("Add", y, bias), *(graph.cast(new, dtype(old)) for new, old in statistics)]


def _mean_variance_normalization(graph: Graph, node: Node) -> Result:
    (x,) = operands(node)
    _, mean, deviation = _normalized(graph, x, tuple(attributes(node).get("axes", (0, 2, 3))), 0)
    return graph.add(
        "Div", graph.add("Sub", x, mean), graph.add("Add", deviation, attributes(node).get("epsilon", 1e-9))
    )


def _lp_normalization(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    norm = reduce(graph, f"ReduceL{options.get('p', 2)}", x, (options.get("axis", -1),))
    return graph.add("Where", graph.add("Equal", norm, 0), 0, graph.add("Div", x, norm))


def _local_response(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    size, rest = options["size"], [0] * (rank(x) - 2)
    zero = graph.constant(0, dtype(x))
    squares = pad(graph, graph.add("Mul", x, x), [0, (size - 1) // 2, *rest], [0, size // 2, *rest], zero)
    total = graph.add("Sum", *(take_runs(graph, squares, {1: (at, dims(x)[1], 1)}) for at in range(size)))
    base = graph.add("Add", graph.add("Mul", total, options.get("alpha", 1e-4) / size), options.get("bias", 1.0))
    return graph.add("Div", x, graph.add("Pow", base, options.get("beta", 0.75)))


def global_pool(graph: Graph, node: Node) -> Result:
    (x,) = operands(node)
    axes = tuple(range(2, rank(x)))
    if kind(node) != "GlobalLpPool":
        return reduce(graph, "ReduceMax" if kind(node) == "GlobalMaxPool" else "ReduceMean", x, axes)
    p = attributes(node).get("p", 2)
    return graph.add("Pow", reduce(graph, "ReduceSum", graph.add("Pow", graph.add("Abs", x), p), axes), 1 / p)


def _hardmax(graph: Graph, node: Node) -> Result:
    (x,), axis = operands(node), attributes(node).get("axis", -1) % rank(operands(node)[0])
    places = arange(graph, dims(x)[axis], ones=rank(x) - 1 - axis)
    return graph.cast(graph.add("Equal", graph.add("ArgMax", x, axis=axis), places), dtype(x))


def batch_normalization(graph: Graph, node: Node) -> Result:
    (x, *given), options = operands(node), attributes(node)
    shape, running = [*dims(x)[1:2], *[1] * (rank(x) - 2)], []
    gain, bias, mean, variance = (reshape(graph, graph.cast(each, dtype(x)), shape) for each in given)
    if options.get("training_mode"):
        axes, momentum, before = (0, *range(2, rank(x))), options.get("momentum", 0.9), (mean, variance)
        mean = reshape(graph, reduce(graph, "ReduceMean", x, axes), shape)
        variance = reshape(graph, reduce(graph, "ReduceMean", (x - mean) * (x - mean), axes), shape)
        for old, new, like in zip(before, (mean, variance), given[2:], strict=True):
            running.append(graph.cast(reshape(graph, old * momentum + new * (1 - momentum), dims(like)), dtype(like)))
    elif len(node.outputs) > 1:
        raise refusal(node, "that gives statistics outside training")
    factor = gain / graph.add("Sqrt", variance + options.get("epsilon", 1e-5))
    return [(x - mean) * factor + bias, *running][: len(node.outputs)]


def _cosine_window(graph: Graph, node: Node) -> Result:
    add, options, (length,) = graph.add, attributes(node), dims(node.outputs[0])
    hamming = [options.get("alpha", 0.54), options.get("beta", 0.46)] if graph.opset >= 29 else [25 / 46, 21 / 46]
    terms = {"BlackmanWindow": [0.42, 0.5, 0.08], "HammingWindow": hamming, "HannWindow": [0.5, 0.5]}[kind(node)]
    steps = graph.cast(add("Range", graph.integers(0), graph.integers(length), 1), np.float32)
    period = graph.cast(graph.integers(length - (not options.get("periodic", 1))), np.float32)
    angles = add("Div", add("Mul", steps, 2 * math.pi), period)
    window = add("Sub", terms[0], add("Mul", add("Cos", angles), terms[1]))
    for term in terms[2:]:
        window = add("Add", window, add("Mul", add("Cos", add("Mul", angles, 2)), term))
    return graph.cast(window, dtype(node.outputs[0]))


def _move_blocks(graph: Graph, node: Node) -> Result:
    """DepthToSpace and SpaceToDepth."""
    (x,), options = operands(node), attributes(node)
    (batch, channels, height, width), side = dims(x), options["blocksize"]
    # Where the axes of [batch, channels, rows, side, columns, side] stand when the blocks are in the depth.
    order = [0, 1, 3, 5, 2, 4] if options.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    if kind(node) == "SpaceToDepth":
        height, width = sizes.quotient(height, side), sizes.quotient(width, side)
        blocks = graph.add("Transpose", reshape(graph, x, [batch, channels, height, side, width, side]), perm=order)
        return reshape(graph, blocks, [batch, channels * side * side, height, width])
    channels = sizes.quotient(channels, side * side)
    blocks = reshape(graph, x, [(batch, channels, height, side, width, side)[axis] for axis in order])
    blocks = graph.add("Transpose", blocks, perm=np.argsort(order).tolist())
    return reshape(graph, blocks, [batch, channels, height * side, width * side])


def _determinant(graph: Graph, node: Node) -> Result:
    """Elimination with pivoting."""
    add, (x,) = graph.add, operands(node)
    *batch, _, count = dims(x)
    if not isinstance(count, int) or count > _LARGEST_DETERMINANT:
        raise refusal(node, f"of a matrix that may have more than {_LARGEST_DETERMINANT} rows")
    result = expand(graph, graph.constant(1, dtype(x)), [*batch, 1, 1])
    for size in range(count, 0, -1):
        place = add("ArgMax", add("Abs", take_runs(graph, x, {-1: (0, 1, 1)})), axis=-2)
        chosen = add("Equal", place, np.arange(size).reshape(-1, 1))
        row = reduce(graph, "ReduceSum", add("Where", chosen, x, 0), (-2,))
        pivot = take_runs(graph, row, {-1: (0, 1, 1)})
        result = add("Mul", result, add("Where", add("Equal", place, 0), pivot, add("Neg", pivot)))
        swapped = take_runs(
            graph, add("Where", chosen, take_runs(graph, x, {-2: (0, 1, 1)}), x), {-2: (1, size - 1, 1)}
        )
        factors = add("Div", take_runs(graph, swapped, {-1: (0, 1, 1)}), add("Where", add("Equal", pivot, 0), 1, pivot))
        x = take_runs(graph, add("Sub", swapped, add("Mul", factors, row)), {-1: (1, size - 1, 1)})
    return reshape(graph, result, batch)


OPERATORS: dict[str, Callable[[Graph, Node], Result]] = {
    "Det": _determinant,
    "Hardmax": _hardmax,
    "LpNormalization": _lp_normalization,
    **dict.fromkeys(("ArgMax", "ArgMin"), place_of_extreme),
    "LRN": _local_response,
    "MeanVarianceNormalization": _mean_variance_normalization,
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), _cosine_window),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _move_blocks),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _group_normalization),
}
