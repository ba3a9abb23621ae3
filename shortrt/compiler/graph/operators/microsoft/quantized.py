"""The quantised operators, in terms of ONNX's own."""

from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, refusal
from shortrt.compiler.graph.operators.quantization import scaled_sums
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import move_axis
from shortrt.dtypes import Array


def _to_float(graph: Graph, node: Node) -> Result:
    if node.op_type == "DynamicQuantizeMatMul":
        x, b, b_scale, b_zero, bias = operands(node, 5)
        a, a_scale, a_zero = graph.add_many(3, "DynamicQuantizeLinear", x)
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = operands(node, 7)
    y = graph.cast(
        scaled_sums(graph, graph.add("MatMulInteger", a, b, a_zero, b_zero), a_scale, b_scale), dtype(b_scale)
    )
    return y + bias if bias else y


def _gemm(graph: Graph, node: Node) -> Result:
    (a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero), options = operands(node, 9), attributes(node)
    a, b = (graph.add("Transpose", x) if options.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    a_scale = a_scale * options.get("alpha", 1.0)
    y = scaled_sums(graph, graph.add("MatMulInteger", a, b, a_zero, b_zero), a_scale, b_scale)
    y = y + scaled_sums(graph, bias, a_scale, b_scale) if bias else y
    return graph.add("QuantizeLinear", y, scale, zero) if scale else y


def _between_floats(graph: Graph, node: Node) -> Result:
    """QLinearAdd and its kin: each operand and the result come with a scale and a zero point."""
    name, options, given = node.op_type.removeprefix("QLinear"), attributes(node), operands(node)
    leading = [given.pop(0)] if name == "Where" else []
    given = [*given[2:], *given[:2]] if name == "Concat" else given + [None] * (len(given) % 3 == 1)
    inputs = [graph.add("DequantizeLinear", *given[at : at + 3]) for at in range(0, len(given) - 2, 3)]
    last, flattens = options.pop("channels_last", 0), options.pop("opset", 13) < 13
    shape, x = dims(inputs[0]), inputs[0]
    if flattens:
        x, options["axis"] = graph.add("Flatten", x, axis=options["axis"]), 1
    y = graph.add(name, *leading, move_axis(graph, x, -1, 1) if last else x, *inputs[1:], **options)
    y = move_axis(graph, y, 1, -1) if last else reshape(graph, y, shape) if flattens else y
    return graph.add("QuantizeLinear", y, given[-2], given[-1] or graph.constant(0, dtype(given[0])))


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes of the last axis, lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers: Array = (packed[..., None] >> shifts & 2**bits - 1).reshape(*packed.shape[:-1], -1)
    return numbers


def _in_blocks(
    node: Node, numbers: Array, scales: Value, zeros: Value | None, bits: int, block: int, axis: int
) -> Array:
    """Constant weights as floats, where each block along an axis has a scale and a zero point."""
    factors, offsets = (
        constant(scales),
        np.array(2 ** (bits - 1) * (numbers.dtype == np.uint8)) if zeros is None else constant(zeros),
    )
    if factors is None or offsets is None:
        raise refusal(node, "whose scales are not constants")
    numbers = np.moveaxis(numbers, axis, -1)
    *rows, length = numbers.shape
    factors, offsets = (np.moveaxis(x, axis, -1) if x.ndim == numbers.ndim else x for x in (factors, offsets))
    if offsets.ndim:
        offsets = offsets.reshape(*rows, -1)
        offsets = (_unpacked(offsets, bits) if offsets.dtype == np.uint8 else offsets).repeat(block, -1)[..., :length]
    real = (numbers.astype(np.float32) - offsets.astype(np.float32)) * factors.reshape(*rows, -1).repeat(block, -1)[
        ..., :length
    ]
    return np.moveaxis(real.astype(factors.dtype), -1, axis)


def _few_bits(graph: Graph, node: Node) -> Result:
    (x, given, scales, zeros, _, bias), options = operands(node, 6), attributes(node)
    if (packed := constant(given)) is None:
        raise refusal(node, "whose weights are not constants")
    numbers = _unpacked(packed.reshape(options["N"], -1), bits := options.get("bits", 4))[:, : options["K"]]
    y = graph.add("MatMul", x, _in_blocks(node, numbers, scales, zeros, bits, options["block_size"], 1).T)
    return y + bias if bias else y


def _gather_blocks(graph: Graph, node: Node) -> Result:
    (given, places, scales, zeros), options = operands(node, 4), attributes(node)
    if (numbers := constant(given)) is None:
        raise refusal(node, "whose table is not a constant")
    numbers, bits = (
        (_unpacked(numbers, options.get("bits", 4)) if numbers.dtype == np.uint8 else numbers),
        options.get("bits", 4),
    )
    real = _in_blocks(
        node, numbers, scales, zeros, bits, options.get("block_size", 128), options.get("quantize_axis", 1)
    )
    return graph.add("Gather", real, places, axis=options.get("gather_axis", 0))


def _lstm(graph: Graph, node: Node) -> Result:
    """Only the weights are quantised. ONNX Runtime rounds the inputs and the state to 8 bits as well."""
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = operands(node, 12)

    def real(numbers: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (
            reshape(graph, each, [dims(each)[0], 1, sizes.product(dims(each)[1:])]) for each in (scale, zero)
        )
        return move_axis(graph, (graph.cast(numbers, np.float32) - graph.cast(zero, np.float32)) * scale, 1, 2)

    return graph.add_many(
        len(node.outputs), "LSTM", x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *others, **attributes(node)
    )


_LINEAR = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax", "Where")
QUANTIZED: dict[str, Callable[[Graph, Node], Result]] = {
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _to_float,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulIntegerToFloat": _to_float,
    "MatMulNBits": _few_bits,
    "QGemm": _gemm,
    **{f"QLinear{name}": _between_floats for name in _LINEAR},
}
