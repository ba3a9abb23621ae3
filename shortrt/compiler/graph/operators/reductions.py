"""Reductions with their axes spelled out, and sums of 16-bit floats kept in 32 bits."""

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import (
    Graph,
    Result,
    attributes,
    constant,
    dims,
    dtype,
    is_tensor,
    kind,
    operands,
    rank,
)
from shortrt.compiler.graph.operators.shaping import possible_axes, reshape
from shortrt.compiler.graph.sizes import Dims
from shortrt.dtypes import DType

REDUCTIONS = tuple(
    f"Reduce{each}" for each in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
)
# Each adds up many terms, or passes through values that 16 bits cannot hold.
ACCUMULATING = {
    "AveragePool", "BatchNormalization", "Det", "GlobalAveragePool", "GlobalLpPool", "GroupNormalization",
    "InstanceNormalization", "LayerNormalization", "LogSoftmax", "LpNormalization", "LpPool", "LRN", "Mean",
    "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "Softmax", "SoftmaxCrossEntropyLoss", "Sum",
}  # fmt: skip

# What a reduction does to the elements before it combines them, and to their sum afterwards.
AROUND = {
    "ReduceL1": ("Abs", None),
    "ReduceL2": ("Square", "Sqrt"),
    "ReduceLogSum": (None, "Log"),
    "ReduceSumSquare": ("Square", None),
}


def is_narrow(value: Value | None) -> bool:
    return value is not None and dtype(value).name in ("float16", "bfloat16")


def wide(graph: Graph, value: Value) -> Value:
    """A value in float32. One that was computed in float32 is not rounded on the way, as in ONNX Runtime."""
    exact: Value | None = value.meta.get("unrounded")
    return exact or graph.cast(value, np.float32)


def narrow(graph: Graph, value: Value, element: DType) -> Value:
    """A cast that `wide` can see through."""
    result = graph.cast(value, element)
    if result is not value and constant(result) is None:  # constants of one value are shared
        result.meta["unrounded"] = value
    return result


def widen_halves(graph: Graph, node: Node) -> Result:
    """On a CPU, float16 is only a way to store numbers. In float32 its products get the kernels."""
    return widen(graph, node) if is_tensor(node.outputs[0]) and dtype(node.outputs[0]) == np.float16 else None


def widen(graph: Graph, node: Node) -> Result:
    if not any(map(is_narrow, node.inputs)):
        return None
    results = graph.again(node, *(wide(graph, value) if is_narrow(value) else value for value in operands(node)))
    return [
        narrow(graph, new, dtype(old)) if is_tensor(old) else None
        for old, new in zip(node.outputs, results, strict=True)
    ]


def plan_safe_softmax(graph: Graph, node: Node) -> Result:
    """It stays one node until attention has been recognised."""
    (given,) = operands(node)
    x = wide(graph, given) if is_narrow(given) else given
    return narrow(graph, graph.own("SafeSoftmax", [x], (), dtype(x), dims(x)), dtype(given))


def reduce(graph: Graph, operator: str, x: Value, axes: tuple[int, ...], keepdims: int = 1) -> Value:
    """A reduction, with its axes where the model's opset has them."""
    if graph.opset >= 18 or operator == "ReduceSum":
        return graph.add(operator, x, axes, keepdims=keepdims)
    return graph.add(operator, x, axes=axes, keepdims=keepdims)


def reduced_axes(node: Node) -> tuple[int, ...]:
    """The axes of a reduction that `fix_axes` has made."""
    axes = constant(operands(node, 2)[1])
    return tuple(attributes(node)["axes"] if axes is None else axes.tolist())


def fix_axes(graph: Graph, node: Node) -> Result:
    """Give a reduction constant axes, in order and not negative."""
    (x, axes), options = operands(node, 2), attributes(node)
    keeps = options.get("keepdims", 1)

    def shape_for(chosen: tuple[int, ...]) -> Dims:
        return tuple(1 if axis in chosen else size for axis, size in enumerate(dims(x)) if keeps or axis not in chosen)

    axes = graph.integers(options.get("axes", [])) if axes is None else axes
    if dims(axes) != (0,) and rank(x):
        choices = possible_axes(graph, node, axes, rank(x), shape_for)
    else:
        choices = {() if options.get("noop_with_empty_axes") else tuple(range(rank(x))): 1}
    result = None
    if is_narrow(x) and kind(node) not in ("ReduceMax", "ReduceMin"):
        x = wide(graph, x)
    for chosen, condition in choices.items():
        value = _reduce_over(graph, node, x, chosen, keeps)
        value = reshape(graph, value, shape_for(chosen))
        result = value if result is None else graph.add("Where", graph.integers(condition, bool), value, result)
    return result and narrow(graph, result, dtype(operands(node)[0]))


def _reduce_over(graph: Graph, node: Node, x: Value, axes: tuple[int, ...], keeps: int) -> Value:
    if axes:
        return reduce(graph, kind(node), x, axes, keeps)
    for step in filter(None, AROUND.get(kind(node), ())):
        x = graph.add("Mul", x, x) if step == "Square" else graph.add(step, x)
    return x
