"""Integer operators that IREE would compute as another type: unsigned ones as signed, a negation as a float."""

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, is_tensor, kind, operands
from shortrt.dtypes import DType


def repair_integers(graph: Graph, node: Node) -> Result:
    x = operands(node, 1)[0]
    if not is_tensor(x):
        return None
    if kind(node) == "Cast":
        return _cast(graph, x, dtype(node.outputs[0]))
    if kind(node) == "MaxPool" and dtype(x) in (np.int8, np.uint8):
        values, *places = graph.again(node, as_levels(graph, x))
        return narrowed(graph, values, dtype(x)), *places
    if dtype(x).kind == "u":
        return _unsigned(graph, node)
    return graph.add("Sub", 0, x) if dtype(x).kind == "i" and kind(node) == "Neg" else None


def narrowed(graph: Graph, levels: Value, element: DType | type) -> Value:
    """Whole float32 numbers as a short integer type that holds them, in a form that a kernel can store."""
    if not graph.machine or constant(levels) is not None:
        return graph.cast(levels, element)
    name = "fptoui" if np.dtype(element).kind == "u" else "fptosi"
    result = graph.own("Narrow", [levels], (), np.dtype(element), dims(levels), name=name)
    result.meta["levels"] = levels
    return result


def as_levels(graph: Graph, x: Value) -> Value:
    """Short integers as float32, which they may have been just before."""
    levels: Value | None = x.meta.get("levels")
    return levels or graph.cast(x, np.float32)


def _cast(graph: Graph, x: Value, target: DType) -> Result:
    """IREE lacks most unsigned casts and those to int16, and stops at 127 on the way from a float to uint8."""
    source = dtype(x)
    is_lacking = "u" in source.kind + target.kind or target == np.int16
    if not is_lacking or source.kind not in "biuf" or target.kind not in "iuf":
        return None
    if source.kind == "f" and target.itemsize < 4:  # by way of int32, as a CPU does it
        x, source = graph.cast(x, np.int32), np.dtype(np.int32)
    if "f" in source.kind + target.kind:
        name = "fptoui" if source.kind == "f" else "uitofp"
    elif source.kind == "b" or source.itemsize < target.itemsize:
        name = "extsi" if source.kind == "i" else "extui"
    else:
        name = "trunci" if source.itemsize > target.itemsize else "bitcast"
    return graph.own("Convert", [x], (), target, dims(x), name=name)


def _unsigned(graph: Graph, node: Node) -> Result:
    name, (x, *others) = kind(node), operands(node)
    if name in ("Abs", "PRelu"):
        return [x]
    if name == "ReduceL1":
        return graph.add("ReduceSum", x, *others, **attributes(node))
    if name == "Clip":
        for operator, bound in zip(("Max", "Min"), others, strict=False):
            x = x if bound is None else graph.add(operator, x, bound)
        return [x]
    if name == "Div":
        return _quotient(graph, node, x, others[0])
    if name == "Mod":
        return graph.add("Sub", x, graph.add("Mul", graph.add("Div", x, others[0]), others[0]))
    if name == "MaxPool":
        values, *places = graph.again(node, graph.cast(x, np.int32))
        return graph.cast(values, dtype(x)), *places
    return None


def _quotient(graph: Graph, node: Node, a: Value, b: Value) -> Value:
    """Half of `a` has no sign bit, and twice its quotient is at most one too small."""
    add = graph.add
    (halved,) = graph.again(node, add("BitShift", a, 1, direction="RIGHT"), b)
    guess = add("Where", add("GreaterOrEqual", b, _top_bit(a)), 0, add("Add", halved, halved))
    short = add("GreaterOrEqual", add("Sub", a, add("Mul", guess, b)), b)
    return add("Where", short, add("Add", guess, 1), guess)


def _top_bit(x: Value) -> int:
    return 1 << 8 * dtype(x).itemsize - 1
