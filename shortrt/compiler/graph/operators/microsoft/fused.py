"""Fused activations, norms and products, taken apart again. The kernels fuse them in their own way."""

import math
from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank
from shortrt.compiler.graph.operators.factors import wide_product
from shortrt.compiler.graph.operators.reductions import is_narrow, narrow, reduce
from shortrt.compiler.graph.operators.sampling import grid_sample
from shortrt.compiler.graph.operators.tensors import arange, move_axis, new_axis


def _gelu(graph: Graph, node: Node) -> Result:
    x, bias = operands(node, 2)
    x = x + bias if bias else x
    if node.op_type == "FastGelu":
        return graph.add("Mul", x, graph.add("Sigmoid", x * math.sqrt(8 / math.pi) * (x * x * 0.044715 + 1)))
    return graph.add("Gelu", x)


def root_mean_square(graph: Graph, given: Value, gain: Value, axis: int, epsilon: float) -> list[Value]:
    """The normalised tensor, and the inverse of the root."""
    x = graph.cast(given, np.float32) if is_narrow(given) else given
    root = graph.add("Sqrt", reduce(graph, "ReduceMean", x * x, tuple(range(axis % rank(x), rank(x)))) + epsilon)
    y = graph.cast(x / root * graph.cast(gain, dtype(x)), dtype(gain))
    return [y, graph.add("Reciprocal", graph.add("Identity", root))]


def rms_normalization(graph: Graph, node: Node) -> Result:
    (x, gain), options = operands(node), attributes(node)
    return root_mean_square(graph, x, gain, options.get("axis", -1), options.get("epsilon", 1e-5))[: len(node.outputs)]


def _skip_normalization(graph: Graph, node: Node) -> Result:
    epsilon, (x, skip, gain, *rest) = attributes(node).get("epsilon", 1e-12), operands(node, 5)
    shift, bias = (None, rest[0]) if "Simplified" in node.op_type else rest
    total = (x + bias if bias else x) + skip
    if "Simplified" in node.op_type:
        y, *statistics = root_mean_square(graph, total, gain, -1, epsilon)
        statistics.insert(0, statistics[0] * 0)
    else:
        y, *statistics = graph.add_many(3, "LayerNormalization", total, gain, shift, epsilon=epsilon)
    return [y, *statistics, total][: len(node.outputs)]


def _embedding(graph: Graph, node: Node) -> Result:
    ids, segments, words, places, kinds, gain, shift, mask, positions = operands(node, 9)
    total = graph.add("Gather", words, ids) + graph.add("Gather", places, positions or arange(graph, dims(ids)[1]))
    total = total + graph.add("Gather", kinds, segments) if segments and kinds else total
    y = graph.add("LayerNormalization", total, gain, shift, epsilon=attributes(node).get("epsilon", 1e-12))
    lengths = reduce(
        graph, "ReduceSum", graph.cast(graph.add("Equal", mask, 1), np.int32) if mask else ids * 0, (1,), 0
    )
    return [y, lengths, total][: len(node.outputs)]


def _product(graph: Graph, node: Node) -> Result:
    options, factors = attributes(node), []
    for x, side in zip(operands(node), "AB", strict=True):
        x = move_axis(graph, x, 0, -2) if options.get(f"transBatch{side}") else x
        factors.append(move_axis(graph, x, -1, -2) if options.get(f"trans{side}") and rank(x) > 1 else x)
    if options.get("alpha", 1) == 1:
        return graph.add("MatMul", *factors)
    return narrow(graph, wide_product(graph, *factors) * options["alpha"], dtype(factors[0]))


def _activated(graph: Graph, node: Node) -> Result:
    (*inputs, added), options = operands(node, 4), attributes(node)
    name, numbers = options.pop("activation", "Identity"), options.pop("activation_params", ())
    extra = {
        key.removeprefix("activation_"): options.pop(key) for key in list(options) if key.startswith("activation_")
    }
    y = graph.add(node.op_type.removeprefix("Fused"), *inputs, **options)
    y = y + added if added else y
    return (
        graph.add(name, y, *numbers)
        if name == "Clip"
        else graph.add(name, y, **extra, **dict(zip(("alpha", "beta"), numbers, strict=False)))
    )


def _distances(graph: Graph, node: Node) -> Result:
    a, b = operands(node)
    squares = reduce(graph, "ReduceSumSquare", new_axis(graph, a, 1) - b, (2,), 0)
    return graph.add("Sqrt", squares) if attributes(node).get("metric") == "euclidean" else squares


def standard(graph: Graph, node: Node) -> Result:
    """One that has since become a standard operator."""
    return graph.again(node, *node.inputs)


FUSED: dict[str, Callable[[Graph, Node], Result]] = {
    "CDist": _distances,
    "EmbedLayerNormalization": _embedding,
    "GridSample": grid_sample,
    "QuickGelu": lambda graph, node: (
        (x := operands(node)[0]) * graph.add("Sigmoid", x * attributes(node).get("alpha", 1.702))
    ),
    "SimplifiedLayerNormalization": rms_normalization,
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    **dict.fromkeys(
        ("DequantizeLinear", "GatherND", "LayerNormalization", "QuantizeLinear", "Range", "Trilu"), standard
    ),
    **dict.fromkeys(("FusedConv", "FusedGemm"), _activated),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _product),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_normalization),
}
