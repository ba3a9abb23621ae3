"""Quantised numbers, and the operators on them, as the arithmetic that they stand for."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import DataType, Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, rank
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs


def _spread(graph: Graph, value: Value, x: Value, options: dict[str, Any]) -> Value:
    """A scale or a zero point, in a shape that broadcasts against `x`."""
    if sizes.product(dims(value)) == 1:
        return reshape(graph, value, ())
    axis, block, shape = options.get("axis", 1) % rank(x), options.get("block_size"), dims(value)
    if not block:
        return reshape(graph, value, shape + (1,) * (rank(x) - 1 - axis))
    spaced = reshape(graph, value, [*shape[: axis + 1], 1, *shape[axis + 1 :]])
    whole = expand(graph, spaced, [*shape[: axis + 1], block, *shape[axis + 1 :]])
    whole = reshape(graph, whole, [*shape[:axis], shape[axis] * block, *shape[axis + 1 :]])
    graph.require(sizes.less(dims(x)[axis], shape[axis] * block + 1))
    return take_runs(graph, whole, {axis: (0, dims(x)[axis], 1)})


def dequantize(graph: Graph, node: Node) -> Result:
    (x, scale, zero), options = operands(node, 3), attributes(node)
    y = graph.cast(x, np.float32)
    y = y if zero is None else y - _spread(graph, graph.cast(zero, np.float32), x, options)
    wanted = DataType(options["output_dtype"]).numpy() if options.get("output_dtype") else dtype(scale)
    return graph.cast(y * _spread(graph, graph.cast(scale, np.float32), x, options), wanted)


def quantize(graph: Graph, node: Node) -> Result:
    (x, scale, zero), options = operands(node, 3), attributes(node)
    wanted = dtype(zero) if zero else DataType(options.get("output_dtype") or DataType.UINT8).numpy()
    if "int" not in wanted.name or "int4" in wanted.name:
        return None
    working = DataType(options.get("precision") or DataType.FLOAT).numpy()
    y = graph.cast(graph.cast(x, working) / _spread(graph, graph.cast(scale, working), x, options), np.float32)
    y = graph.add("Round", y)
    y = y if zero is None else y + _spread(graph, graph.cast(zero, np.float32), x, options)
    limits = ml_dtypes.iinfo(wanted)  # type: ignore[no-untyped-call]
    return graph.cast(graph.add("Clip", y, int(limits.min), int(limits.max)), wanted)


def integer_product(graph: Graph, node: Node) -> Result:
    a, b, *zeros = (x and graph.cast(x, np.int32) for x in operands(node, 4))
    a = (
        a
        if zeros[0] is None
        else a - (reshape(graph, zeros[0], [*dims(zeros[0]), 1]) if rank(zeros[0]) == 1 else zeros[0])
    )
    return graph.add("MatMul", a, b if zeros[1] is None else b - zeros[1])


def scaled_sums(graph: Graph, sums: Value, first: Value, second: Value, ones: int = 0) -> Value:
    """Integer sums times two scales, the second of which may vary along the axis before the last `ones`."""
    first, second = (graph.cast(each, np.float32) for each in (first, second))
    second = reshape(graph, second, dims(second) + (1,) * ones) if rank(second) == 1 else second
    return graph.cast(sums, np.float32) * (first * second)


def _linear_product(graph: Graph, node: Node) -> Result:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, bias = operands(node, 9)
    if node.op_type == "QLinearMatMul":
        y = scaled_sums(graph, graph.add("MatMulInteger", a, b, a_zero, b_zero), a_scale, b_scale)
    else:
        y = scaled_sums(
            graph, graph.add("ConvInteger", a, b, a_zero, b_zero, **attributes(node)), a_scale, b_scale, rank(a) - 2
        )
        if bias is not None:
            y = y + scaled_sums(
                graph, reshape(graph, bias, dims(bias) + (1,) * (rank(a) - 2)), a_scale, b_scale, rank(a) - 2
            )
    return graph.add("QuantizeLinear", y, graph.cast(scale, np.float32), zero)


QUANTIZATION: dict[str, Callable[[Graph, Node], Result]] = {
    # Weights become floats at once, and the rest only once kernels are chosen.
    "DequantizeLinear": lambda graph, node: None if constant(operands(node)[0]) is None else dequantize(graph, node),
    "QLinearConv": _linear_product,
    "QLinearMatMul": _linear_product,
}
