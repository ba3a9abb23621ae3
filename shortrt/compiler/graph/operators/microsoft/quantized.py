"""The quantised operators, in terms of ONNX's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, refusal
from shortrt.compiler.graph.operators.blocks import as_affine, as_factor, gathered
from shortrt.compiler.graph.operators.quantization import scaled_sums
from shortrt.compiler.graph.operators.reductions import narrow
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import move_axis
from shortrt.dtypes import Array
from shortrt.kernels.weights.affine import Affine, in_bytes, unpacked

_ALLOWS_BYTES = 4  # the accuracy_level with which a product may round its rows to 8 bits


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


def _constants(node: Node, *given: Value | None) -> list[Any]:
    arrays = list(map(constant, given))
    if any(array is None and value is not None for array, value in zip(arrays, given, strict=True)):
        raise refusal(node, "whose weights, scales or zero points are not constants")
    return arrays


def _zeros(given: Array | None, shape: tuple[int, ...], bits: int) -> Array:
    """One for each scale. As bytes, they are packed like the levels, and each row begins with a new byte."""
    if given is None:
        return np.full(shape, 2 ** (bits - 1), np.uint8)
    if given.dtype != np.uint8:
        return given.astype(np.float32).reshape(shape)
    return unpacked(given.reshape(*shape[:-1], -1), bits)[..., : shape[-1]]


def _few_bits(graph: Graph, node: Node) -> Result:
    (x, *given, _, bias), options = operands(node, 6), attributes(node)
    (data, scales, zeros), bits, columns = _constants(node, *given), options.get("bits", 4), options["N"]
    if bits not in (2, 4, 8):
        raise refusal(node, f"with bits={bits}", "Quantise the model to 2, 4 or 8 bits.")
    data, scales = data.reshape(columns, -1), scales.astype(np.float32).reshape(columns, -1)
    weights = Affine(data, scales, _zeros(zeros, scales.shape, bits), bits, options["block_size"], options["K"])
    factor = as_factor(graph, weights, may_round=options.get("accuracy_level") == _ALLOWS_BYTES)
    y = graph.add("MatMul", x, narrow(graph, factor, dtype(x)))
    return y + bias if bias else y


def _gather_blocks(graph: Graph, node: Node) -> Result:
    (table, places, *given), options = operands(node, 4), attributes(node)
    numbers, scales, zeros = _constants(node, table, *given)
    bits, block = options.get("bits", 4), options.get("block_size", 128)
    along, axis = options.get("quantize_axis", 1) % numbers.ndim, options.get("gather_axis", 0) % numbers.ndim
    if "float" in numbers.dtype.name:  # A block of 0 is the whole axis, and the scales broadcast along the others.
        count = numbers.shape[along]
        factors = scales.astype(np.float32).take(np.arange(count) // (block or count), along)
        return narrow(graph, graph.add("Gather", numbers.astype(np.float32) * factors, places, axis=axis), scales.dtype)
    if numbers.dtype == np.uint8:
        levels, factors = (np.moveaxis(x, along, -1) for x in (unpacked(numbers, bits), scales.astype(np.float32)))
        offsets = _zeros(None if zeros is None else np.moveaxis(zeros, along, -1), factors.shape, bits)
        rows = Affine(in_bytes(levels, bits), factors, offsets, bits, block, levels.shape[-1])
    else:
        rows = as_affine(numbers, scales, zeros, block, along)
    if axis < along == numbers.ndim - 1:
        real = gathered(graph, rows, places, axis)
    else:
        real = graph.add("Gather", np.moveaxis(rows.floats(), -1, along), places, axis=axis)
    return narrow(graph, real, scales.dtype)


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
