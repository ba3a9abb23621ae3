"""Rewrites of standard operators into others, for every target."""

import numpy as np
from onnx import NodeProto, TensorProto

from shortrt.compiler.onnx_graph import Graph, attributes, kind

_WIDENING = ("Cast", "DequantizeLinear")


def split_by_slices(graph: Graph) -> bool:
    """IREE and onnxslim both make equal parts of a Split whose sizes are not constants. Gives whether there was one."""
    splits = [n for n in graph.nodes if kind(n) == "Split" and any(n.input[1:]) and graph.constant(n.input[1]) is None]
    for node in splits:
        (x, sizes), axis, start = node.input, graph.integers([attributes(node).get("axis", 0)]), graph.integers([0])
        for at, name in enumerate(node.output):
            size = graph.add("Slice", [sizes, graph.integers([at]), graph.integers([at + 1])], TensorProto.INT64, (1,))
            end = graph.add("Add", [start, size], TensorProto.INT64, (1,))
            graph.define(name, "Slice", x, start, end, axis)
            start = end
    return bool(splits)


def widening_products(graph: Graph) -> set[str]:
    """The float32 products of which an operand was widened just before, as in a quantised model.

    IREE would widen inside the product's kernel, and its SPIR-V code generator never finishes with that.
    """

    def is_widened(name: str) -> bool:
        node = graph.producer(name)
        if node is not None and kind(node) in ("Add", "Sub", "Mul", "Div", "Reshape", "Transpose"):
            return any(kind(graph.producer(source)) in _WIDENING for source in node.input) or is_widened(node.input[0])
        return kind(node) in _WIDENING

    products = [node for node in graph.nodes if kind(node) in ("MatMul", "Gemm", "Conv")]
    typed = [node for node in products if all(graph.tensor(name) for name in node.input[:2])]
    return {node.output[0] for node in typed if any(map(is_widened, node.input[:2]))}


def tidy(graph: Graph) -> None:
    """Replace what exporters and the opset upgrade write with forms that fuse and vectorise."""
    for node in graph.nodes:
        if kind(node) == "Pow":
            _multiply_out(graph, node)
        elif kind(node) == "Reshape":
            _unflatten_softmax(graph, node)
        elif kind(node) == "Cast" and attributes(node)["to"] == TensorProto.FLOAT:
            _multiply_as_floats(graph, node)


def _multiply_out(graph: Graph, node: NodeProto) -> None:
    """x^2 and x^3, of layer normalisation and GELU."""
    x, exponent = node.input
    dims = graph.dims(x)
    if dims is None or graph.dims(exponent) not in ((), (1,) * min(len(dims), 1)):
        return
    if graph.scalar(exponent) == 2:
        graph.define(node.output[0], "Mul", x, x)
    elif graph.scalar(exponent) == 3:
        graph.define(node.output[0], "Mul", graph.add("Mul", [x, x], graph.element_type(x), dims), x)


def _unflatten_softmax(graph: Graph, reshape: NodeProto) -> None:
    """The upgrade turns Softmax(x) into Reshape(Softmax(Flatten(x)), Shape(x)), needlessly on the last axis."""
    softmax = graph.producer(reshape.input[0])
    if softmax is None or kind(softmax) != "Softmax" or attributes(softmax).get("axis", -1) not in (-1, 1):
        return
    flatten = graph.producer(softmax.input[0])
    if flatten is None or kind(flatten) != "Flatten":
        return
    x, shape = flatten.input[0], graph.producer(reshape.input[1])
    dims = graph.dims(x)
    if not dims or attributes(flatten).get("axis", 1) not in (-1, len(dims) - 1):
        return
    restores = shape is not None and kind(shape) == "Shape" and shape.input[0] == x and not shape.attribute
    if restores or (None not in dims and graph.dims(reshape.output[0]) == dims):
        graph.define(reshape.output[0], "Softmax", x, axis=-1)


def _multiply_as_floats(graph: Graph, cast: NodeProto) -> None:
    """Cast(MatMulInteger(x, weights)), of dynamic quantisation. IREE sums in 64 bits, several times slower than floats.

    The terms are whole numbers, so every sum below 2^24 is exact, and the cast would have rounded the larger ones.
    """
    node = graph.producer(cast.input[0])
    if node is None or kind(node) not in ("MatMulInteger", "ConvInteger"):
        return
    x, weights, x_zero, weights_zero = (*node.input, "", "")[:4]
    dims, values = graph.dims(x), graph.constant(weights)
    offset = graph.constant(weights_zero) if weights_zero else np.zeros(())
    if dims is None or values is None or offset is None or (x_zero and graph.dims(x_zero) not in ((), (1,))):
        return
    if node.op_type == "ConvInteger":
        offset = offset.reshape(-1, *[1] * (values.ndim - 1))
    real = TensorProto.FLOAT
    x = graph.add("Cast", [x], real, dims, to=real)
    if x_zero:
        x = graph.add("Sub", [x, graph.add("Cast", [x_zero], real, graph.dims(x_zero) or (), to=real)], real, dims)
    weights = graph.add_constant(values.astype(np.float32) - offset.astype(np.float32))
    graph.define(cast.output[0], node.op_type.removesuffix("Integer"), x, weights, **attributes(node))
