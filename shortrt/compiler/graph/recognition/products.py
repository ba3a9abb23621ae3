"""Recognising dense layers, convolutions and pools."""

import numpy as np
from onnx_ir import Node

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import attributes, constant, dims, kind, operands, rank
from shortrt.compiler.graph.operators.blocks import BLOCKS
from shortrt.compiler.graph.operators.pools import read_window
from shortrt.compiler.graph.recognition.layers import Conv, Dense, Filter, Matrices, PackedDense, Pool, Unsuited
from shortrt.kernels.layers.image import Window


def dense(node: Node) -> Dense | Matrices | PackedDense:
    (source, given, added), options, (result,) = operands(node, 3), attributes(node), node.outputs
    if kind(node) == "MatMul" and kind(given.producer()) == BLOCKS:
        return PackedDense(source, result, given.producer())
    if (weights := constant(given)) is None or weights.ndim != 2:
        if kind(node) == "MatMul" and min(rank(source), rank(given)) > 1:
            return Matrices([source, given], result)
        raise Unsuited("its second factor is not a constant matrix")
    if options.get("transA"):
        raise Unsuited("its first factor is transposed")
    bias = None
    if added is not None:
        if (bias := constant(added)) is None or bias.shape[:-1] not in ((), (1,)):
            raise Unsuited("what it adds is not a constant row")
        bias = np.broadcast_to(bias * np.float32(options.get("beta", 1)), (1, dims(result)[-1]))
    return Dense(source, result, weights if options.get("transB") else weights.T, bias, options.get("alpha", 1))


def _window(node: Node, taps: tuple[int, ...]) -> Window:
    source, result = operands(node)[0], node.outputs[0]
    if rank(source) != len(taps) + 2 or (window := read_window(attributes(node), taps, dims(source)[2:])) is None:
        raise Unsuited("its padding depends on a dynamic size")
    for axis, (size, stated) in enumerate(zip(dims(source)[2:], dims(result)[2:], strict=True)):
        if isinstance(size, int) and window.positions(axis, size) != stated:
            raise Unsuited("its window does not fit its input")
    return window


def convolution(node: Node) -> Conv | Filter:
    source, given, added = operands(node, 3)
    weights, bias = constant(given), constant(added)
    if weights is None and attributes(node).get("group", 1) == 1 and sizes.is_fixed(dims(given)):
        return Filter(source, node.outputs[0], _window(node, dims(given)[2:]), given, added)
    if weights is None or (added is not None and (bias is None or bias.shape != weights.shape[:1])):
        raise Unsuited("its weights are not constants")
    if len(weights) % attributes(node).get("group", 1):
        raise Unsuited("its groups do not divide its results")
    return Conv(source, node.outputs[0], _window(node, weights.shape[2:]), np.moveaxis(weights, (0, 1), (-1, -2)), bias)


def pool(node: Node) -> Pool:
    if len(node.outputs) > 1:
        raise Unsuited("it gives the places of the maxima too")
    options = attributes(node)
    window, counts_padding = _window(node, tuple(options["kernel_shape"])), bool(options.get("count_include_pad"))
    return Pool(operands(node)[0], node.outputs[0], window, kind(node) == "AveragePool", counts_padding)
