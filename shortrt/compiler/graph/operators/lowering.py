"""The layers that got no kernel of their own, and the reductions, as primitives."""

import itertools
from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, kind, operands, rank
from shortrt.compiler.graph.operators.factors import rounded, sum_of_products
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.pools import padding, per_axis
from shortrt.compiler.graph.operators.primitives import combined
from shortrt.compiler.graph.operators.reductions import AROUND, REDUCTIONS, is_narrow, reduced_axes
from shortrt.compiler.graph.operators.shaping import SHAPING, reshape
from shortrt.compiler.graph.operators.tensors import empty, indexed, new_axis, number, run_kernel
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import BITS, TO_MLIR
from shortrt.kernels.gpu.products import SHORTEST
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.matrices import matrices

_COMBINERS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul"}
_WORTH_TILES = 4  # rows, columns and terms
_MOST_PARTS = 4  # of a concatenation, among which a kernel chooses for each vector


def _in_float32(graph: Graph, x: Value) -> Value:
    return graph.cast(x, np.float32) if is_narrow(x) else x


def _reduction(graph: Graph, node: Node) -> Result:
    given, name, axes = operands(node)[0], kind(node), reduced_axes(node)
    before, after = AROUND.get(name, (None, None))
    x = _in_float32(graph, given)
    if dtype(x).kind != "f" and (after or name == "ReduceLogSumExp"):
        x = graph.cast(x, np.float64)
    elif dtype(x).kind in "iu" and name == "ReduceMean":
        x = graph.cast(x, np.uint64 if dtype(x).kind == "u" else np.int64)
    if name == "ReduceLogSumExp":
        top = combined(graph, "Max", x, axes)
        top = graph.add("Where", graph.add("IsInf", top), 0, top)
        y = graph.add("Log", combined(graph, "Add", graph.add("Exp", x - top), axes)) + top
    else:
        x = x * x if before == "Square" else graph.add(before, x) if before else x
        y = combined(graph, _COMBINERS.get(name, "Add"), x, axes)
    if name == "ReduceMean":
        count = sizes.product(dims(x)[axis] for axis in axes)
        y = y / number(graph, count if dtype(x).kind == "f" else sizes.greatest(count, 1), dtype(x))
    y = graph.add(after, y) if after else y
    return reshape(graph, graph.cast(y, dtype(given)), dims(node.outputs[0]))


def _softmax(graph: Graph, node: Node) -> Result:
    """A SafeSoftmax gives zeros where every element is -inf."""
    add, (x,), axes = graph.add, operands(node), [attributes(node).get("axis", -1)]
    top, is_safe = combined(graph, "MaxOfNumbers", x, axes), node.op_type == "SafeSoftmax"
    shifted = x - (add("Where", add("Equal", top, -np.inf), 0, top) if is_safe else top)
    total = combined(graph, "Add", weights := add("ExpOfNegative", shifted), axes)
    return add("Mul", weights, add("Reciprocal", add("Where", add("Equal", total, 0), 1, total) if is_safe else total))


def _log_softmax(graph: Graph, node: Node) -> Result:
    """The largest term is 1, and is kept out of the sum so that a small loss keeps its digits."""
    add, (x,), axes = graph.add, operands(node), [attributes(node).get("axis", -1)]
    shifted = x - combined(graph, "MaxOfNumbers", x, axes)
    is_top = add("Equal", shifted, 0)
    ties = combined(graph, "Add", add("Where", is_top, graph.constant(1, dtype(x)), 0), axes) - 1
    others = combined(graph, "Add", add("Where", is_top, 0, add("ExpOfNegative", shifted)), axes)
    return add("Sub", shifted, add("Log1p", others + ties))


def _product(graph: Graph, node: Node) -> Result:
    a, b = (rounded(graph, x) for x in operands(node))
    a = new_axis(graph, a, 0) if rank(a) == 1 else a
    shape = dims(node.outputs[0])
    is_tiled = rank(a) <= len(shape) > 1 and min(map(sizes.likely, (*shape[-2:], dims(a)[-1]))) >= _WORTH_TILES
    if graph.machine and dtype(a) in (np.float64, np.int32, np.int64) and is_tiled:
        factors = (reshape(graph, x, (1,) * (len(shape) - rank(x)) + dims(x)) for x in (a, b))
        return run_kernel(
            graph, matrices, shape, *factors, Epilogue("", element=TO_MLIR[dtype(a)]), why="it multiplies two tensors"
        )
    b = reshape(graph, b, [*dims(b)[:-2], 1, dims(a)[-1], dims(b)[-1]])
    sums = sum_of_products(graph, new_axis(graph, a, rank(a)), b, [-2])
    return graph.cast(reshape(graph, sums, dims(node.outputs[0])), dtype(node.outputs[0]))


def _convolution(graph: Graph, node: Node) -> Result:
    """Of [batch, group, column, *positions, channel, *taps], summed over the channels and the taps."""
    (x, w, *others), options, (batch, columns, *positions) = operands(node, 4), attributes(node), dims(node.outputs[0])
    if kind(node) == "ConvInteger":
        x, w, *zeros = (each and graph.cast(each, np.int32) for each in (x, w, *others))
        x = x - reshape(graph, zeros[0], ()) if zeros[0] else x
        w = w - reshape(graph, zeros[1], [sizes.product(dims(zeros[1])), *[1] * (rank(w) - 1)]) if zeros[1] else w
        others = [None]
    (_, depth, *taps), groups, count = dims(w), options.get("group", 1), len(positions)
    if sizes.likely(sizes.quotient(dims(w)[0], groups)) >= SHORTEST:
        x, w = rounded(graph, x), rounded(graph, w)
    before, after = padding(options, tuple(taps), dims(x)[2:])
    strides, dilations = per_axis(options, count, "strides", "dilations")

    def places(image: Size, group: Size, _: Size, *rest: Size) -> list[Size]:
        under = zip(rest[:count], strides, rest[count + 1 :], dilations, strict=True)
        return [image, group * depth + rest[count], *(at * stride + tap * step for at, stride, tap, step in under)]

    padded = pad(graph, x, [0, 0, *before], [0, 0, *after], graph.constant(0, dtype(x)))
    seen = indexed(graph, padded, [batch, groups, 1, *positions, depth, *taps], places)
    factors = reshape(graph, w, [1, groups, sizes.quotient(dims(w)[0], groups), *[1] * count, depth, *taps])
    sums = sum_of_products(graph, seen, factors, range(-count - 1, 0))
    y = reshape(graph, sums, [batch, columns, *positions])
    if others[0] is not None:
        y += reshape(graph, _in_float32(graph, others[0]), [columns, *[1] * count])
    return graph.cast(y, dtype(node.outputs[0]))


def _concatenation(graph: Graph, node: Node) -> Result:
    """Each of many parts is written into its place by a dispatch of its own."""
    if len(node.inputs) <= _MOST_PARTS or BITS.get(dtype(node.outputs[0])) == 4:
        return None
    if sum(kind(user) == "Concat" for user in operands(node)[0].consumers()) > 1:
        # A list that grows, as a DenseNet's does, is joined again and again. All of those share the copy of its start.
        start = graph.again(node, *operands(node)[:_MOST_PARTS])[0]
        return graph.again(node, start, *operands(node)[_MOST_PARTS:])
    shape, element = dims(node.outputs[0]), dtype(node.outputs[0])
    axis, whole = attributes(node)["axis"] % len(shape), empty(graph, shape, element)
    starts = itertools.accumulate((dims(x)[axis] for x in operands(node)), initial=0)
    for part, start in zip(operands(node), starts, strict=False):
        corner = [start if each == axis else 0 for each in range(len(shape))]
        whole = graph.own("Insert", [whole, part], corner, element, shape)
    return whole


LOWERINGS: dict[str, Callable[[Graph, Node], Result]] = {
    "Concat": _concatenation,
    "LogSoftmax": _log_softmax,
    "MatMul": _product,
    "Transpose": SHAPING["Transpose"],
    **dict.fromkeys(("Conv", "ConvInteger"), _convolution),
    **dict.fromkeys(("Softmax", "shortrt.SafeSoftmax"), _softmax),
    **dict.fromkeys(REDUCTIONS, _reduction),
}
