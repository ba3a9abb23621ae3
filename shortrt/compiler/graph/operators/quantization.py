"""Quantised numbers, and the operators on them, as the arithmetic that they stand for."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import DataType, Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, kind, operands, rank, scalar
from shortrt.compiler.graph.operators.blocks import dequantized_factor
from shortrt.compiler.graph.operators.levels import activation_levels, behind_moves
from shortrt.compiler.graph.operators.reductions import narrow, reduce
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.operators.tensors import pick, run_kernel
from shortrt.dtypes import DType
from shortrt.kernels.layers.dots import level_type
from shortrt.kernels.layers.elements import quantization_range
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.product import dense

_BYTES = (np.int8, np.uint8)
_STORED = {"u8": np.uint8, "i8": np.int8, "i16": np.int16}


def _shift(source: DType, target: type) -> int:
    """What takes bytes into the range of another type."""
    return 0 if target == np.int16 else int(np.iinfo(target).min - np.iinfo(source).min)


def narrowed(graph: Graph, levels: Value, element: DType | type) -> Value:
    """Whole float32 numbers as a short integer type that holds them, in a form that a layer's kernel can store."""
    if not graph.machine or constant(levels) is not None:
        return graph.cast(levels, element)
    result = graph.own("Narrow", [levels], (), np.dtype(element), dims(levels))
    result.meta["levels"] = levels
    return result


def as_levels(graph: Graph, x: Value) -> Value:
    """Short integers as float32, which they may have been just before."""
    levels: Value | None = x.meta.get("levels")
    return levels or graph.cast(x, np.float32)


def pool_levels(graph: Graph, node: Node) -> Result:
    """A maximum pool of bytes as one of floats, which has a kernel."""
    (x,) = operands(node)
    if dtype(x) not in _BYTES:
        return None
    values, *places = graph.again(node, as_levels(graph, x))
    return narrowed(graph, values, dtype(x)), *places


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
    wanted = DataType(options["output_dtype"]).numpy() if options.get("output_dtype") else dtype(scale)
    if (graph.machine or graph.workgroups) and (factor := dequantized_factor(graph, node)) is not None:
        return narrow(graph, factor, wanted)
    y = graph.cast(x, np.float32)
    y = y if zero is None else y - _spread(graph, graph.cast(zero, np.float32), x, options)
    return graph.cast(y * _spread(graph, graph.cast(scale, np.float32), x, options), wanted)


def _span(element: DType, zero: Value | None) -> tuple[float, float] | None:
    """The least and the greatest level, less the zero point."""
    limits, offset = np.iinfo(element), 0 if zero is None else scalar(zero)
    return None if offset is None else (limits.min - offset, limits.max - offset)


def _unchanged(graph: Graph, x: Value, scale: Value, zero: Value | None, element: DType) -> Value | None:
    """The levels behind `x`, if it is to be quantised just as they were. QDQ does that around every Reshape."""
    source, step, span = behind_moves(x), scalar(scale), _span(element, zero)
    if span is None or step is None or not 1e-30 < step < 1e30 or source.meta.get("quantization") != (step, span):
        return None
    levels = activation_levels(graph, x)
    assert levels is not None
    shift = (scalar(levels.offset) or 0) - (scalar(zero) or 0)
    if shift == 0 and dtype(levels.stored) == element:
        return levels.stored
    result = narrowed(graph, as_levels(graph, levels.stored) - shift, element)
    result.meta["stored"] = levels.stored, shift
    return result


def _is_joined_from_levels(x: Value) -> bool:
    node = x.producer()
    parts = operands(node) if node is not None and kind(node) == "Concat" else []
    return bool(parts) and all("quantization" in behind_moves(part).meta for part in parts)


def quantize(graph: Graph, node: Node) -> Result:
    (x, scale, zero), options = operands(node, 3), attributes(node)
    wanted = dtype(zero) if zero else DataType(options.get("output_dtype") or DataType.UINT8).numpy()
    is_final = graph.machine and wanted == _STORED[level_type(graph.machine)]
    if is_final and scalar(scale) is not None and _is_joined_from_levels(x):
        # The kernel that computes a part can then quantise it too, and only bytes are copied.
        parts = [_quantized(graph, part, scale, zero, wanted, options) for part in operands(x.producer())]
        return graph.again(x.producer(), *parts)
    return _quantized(graph, x, scale, zero, wanted, options)


def _quantized(
    graph: Graph, x: Value, scale: Value, zero: Value | None, wanted: DType, options: dict[str, Any]
) -> Value:
    if wanted in _BYTES and not options.get("precision") and (same := _unchanged(graph, x, scale, zero, wanted)):
        return same
    working = DataType(options.get("precision") or DataType.FLOAT).numpy()
    y = graph.cast(graph.cast(x, working) / _spread(graph, graph.cast(scale, working), x, options), np.float32)
    y = graph.add("Round", y) if "int" in wanted.name else y
    y = y if zero is None else y + _spread(graph, graph.cast(zero, np.float32), x, options)
    if "int" not in wanted.name:
        return graph.add("Cast", y, to=int(DataType.from_numpy(wanted)), saturate=options.get("saturate", 1))
    limits = ml_dtypes.iinfo(wanted)
    y = graph.add("Clip", y, int(limits.min), int(limits.max))
    return narrowed(graph, y, wanted) if wanted in _BYTES else graph.cast(y, wanted)


def _store_for_kernels(graph: Graph, node: Node) -> Result:
    """Weights become floats at once. Activations take the integer type that this machine's products read."""
    (x, scale, zero), options = operands(node, 3), attributes(node)
    plain = dtype(x) in _BYTES and dtype(scale) == np.float32 and options.get("output_dtype", 0) in (0, DataType.FLOAT)
    if not graph.machine or not plain or constant(x) is not None or sizes.product(dims(scale)) != 1:
        return dequantize(graph, node)
    offset = reshape(graph, as_levels(graph, zero), ()) if zero else graph.constant(0, np.float32)
    span, (earlier, shift) = _span(dtype(x), zero), x.meta.get("stored", (None, 0))
    if earlier is not None and (dtype(earlier) != np.int16 or scalar(offset) == -shift):
        x, offset = earlier, offset + shift
    elif (stored := _STORED[level_type(graph.machine)]) == np.int16:
        x, offset = narrowed(graph, as_levels(graph, x) - offset, np.int16), graph.constant(0, np.float32)
    elif dtype(x) != stored:
        shift = _shift(dtype(x), stored)
        x, offset = narrowed(graph, as_levels(graph, x) + shift, stored), offset + shift
    result = graph.own("Widen", [x, reshape(graph, scale, ()), offset], (), np.dtype(np.float32), dims(x))
    result.meta["quantization"] = scalar(scale), span
    return result


def widen_levels(graph: Graph, node: Node) -> Result:
    x, scale, offset = operands(node)
    return graph.add("Mul", graph.cast(x, np.float32) - offset, scale)


def dynamic_quantization(graph: Graph, node: Node) -> Result:
    add, (x,) = graph.add, operands(node)
    if graph.machine and 0 not in dims(x):
        both = run_kernel(graph, quantization_range, [2], x)
        scale, zero = (pick(graph, both, 0, at) for at in (0, 1))
    else:
        axes = tuple(range(rank(x)))
        low, high = (add(side, reduce(graph, f"Reduce{side}", x, axes, 0), 0) for side in ("Min", "Max"))
        scale = add("Where", add("Equal", low, high), 1.0, (high - low) / 255)
        zero = add("Round", add("Clip", -low / scale, 0, 255))
    levels = add("Clip", add("Round", x / scale) + zero, 0, 255)
    return narrowed(graph, levels, np.uint8), scale, narrowed(graph, zero, np.uint8)


def integer_product(graph: Graph, node: Node) -> Result:
    a, b, *given = operands(node, 4)
    a_zero, b_zero = (graph.cast(each or graph.constant(0), np.int32) for each in given)
    a_zero = reshape(graph, a_zero, [*dims(a_zero), 1]) if rank(a_zero) == 1 and rank(a) > 1 else a_zero
    weights = constant(b)
    if not graph.machine or weights is None or weights.ndim != 2 or not weights.size or rank(a) < 2:
        return graph.add("MatMul", graph.cast(a, np.int32) - a_zero, graph.cast(b, np.int32) - b_zero)

    # The kernel multiplies rows of the machine's type by signed weights, and the zero points move with the numbers.
    stored = _STORED[level_type(graph.machine)]
    a_shift, b_shift, depth = _shift(dtype(a), stored), 128 * int(dtype(b) == np.uint8), len(weights)
    rows, a_zero, b_zero = graph.cast(a, np.int32) + a_shift, a_zero + a_shift, b_zero - b_shift
    weights = np.pad(weights.astype(np.int16) - b_shift, [(0, -depth % 4), (0, 0)]).astype(np.int8)
    x = graph.add("Pad", graph.cast(rows if a_shift else a, stored), [0] * (2 * rank(a) - 1) + [-depth % 4])
    whole = Epilogue("", element="i32")
    sums: Value = run_kernel(graph, dense, dims(node.outputs[0]), x, weights.T, whole, why="both factors are integers")
    sums -= a_zero * weights.sum(0, np.int32)
    if (known := constant(b_zero)) is not None and not known.any():
        return sums
    return graph.add("Sub", sums, b_zero * (reduce(graph, "ReduceSum", rows, (-1,)) - a_zero * depth))


def scaled_sums(graph: Graph, sums: Value, first: Value, second: Value, ones: int = 0) -> Value:
    """Integer sums times two scales, the second of which may vary along the axis before the last `ones`."""
    first, second = (graph.cast(each, np.float32) for each in (first, second))
    second = reshape(graph, second, dims(second) + (1,) * ones) if rank(second) == 1 else second
    return graph.add("Mul", graph.cast(sums, np.float32), first * second)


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
    "DequantizeLinear": _store_for_kernels,
    "QLinearConv": _linear_product,
    "QLinearMatMul": _linear_product,
}
