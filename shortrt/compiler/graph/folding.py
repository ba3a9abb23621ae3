"""Computing at compile time what follows from constants, and as formulas what follows from sizes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    MOST_ELEMENTS,
    Graph,
    Result,
    attributes,
    constant,
    dims,
    dtype,
    is_tensor,
    kind,
    known_elements,
    operands,
)
from shortrt.compiler.graph.inference import alone
from shortrt.dtypes import Array
from shortrt.errors import require

_ALWAYS = 1 << 22  # bytes of a result that is folded however small its operands are
_GROWTH = 4  # times its operands, for a larger one: 8-bit weights may become float32
_FORMULA_TYPES = (np.int64, np.int32, np.bool_)


def _each(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda *arrays: np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _reduced(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda *arrays: functools.reduce(_each(function), arrays)


def _reduction(function: Callable[..., Any]) -> Callable[..., Array]:
    def reduce(x: Array, given: Any = (), axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        over = (*axes, *given) or (() if noop_with_empty_axes else None)
        return np.array(function(x, over, keepdims=bool(keepdims)), object)

    return reduce


# Operators that only move elements, whatever those are. Each takes the operator's inputs, then its attributes.
_MOVING: dict[str, Callable[..., Array]] = {
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(np.int64), axis),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
}
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Abs": _each(lambda a: sizes.greatest(a, -a)),
    "Add": _each(operator.add),
    "And": _each(operator.mul),
    "Div": _each(sizes.quotient),
    "Equal": _each(sizes.equal),
    "Greater": _each(lambda a, b: sizes.less(b, a)),
    "GreaterOrEqual": _each(lambda a, b: sizes.less(b, a + 1)),
    "Less": _each(sizes.less),
    "LessOrEqual": _each(lambda a, b: sizes.less(a, b + 1)),
    "Max": _reduced(sizes.greatest),
    "Min": _reduced(sizes.least),
    "Mod": lambda a, b, fmod=0: _each(sizes.remainder if fmod else sizes.modulo)(a, b),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "Not": _each(lambda a: sizes.equal(a, 0)),
    "Or": _each(lambda a, b: sizes.either([a, b])),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Sub": _each(operator.sub),
    "Where": _each(sizes.select),
}


# On floats, NumPy gives the same as ONNX Runtime for these, in a small part of the time that a session takes to start.
_EXACT: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Ceil": np.ceil, "Div": np.divide, "Equal": np.equal, "Floor": np.floor,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "IsNaN": np.isnan, "Less": np.less,
    "LessOrEqual": np.less_equal, "Mul": np.multiply, "Neg": np.negative, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Where": np.where,
}  # fmt: skip


def is_worth_folding(nbytes: int, *given: Array) -> bool:
    return nbytes <= max(_ALWAYS, _GROWTH * sum(array.nbytes for array in given))


def folded(graph: Graph, array: Any, like: Value) -> Value:
    """An array of numbers or of formulas, as a value of another's element type."""
    if np.asarray(array).dtype == object:
        return graph.integers(array, dtype(like))
    return graph.constant(array, dtype(like))


def fold_constant_node(graph: Graph, node: Node) -> Result:
    ((name, value),) = attributes(node).items()
    if name == "value":
        return graph.constant(value.numpy())
    return graph.constant(value, {"float": np.float32, "int": np.int64}.get(name.removeprefix("value_").rstrip("s")))


def fold(graph: Graph, node: Node) -> Result:
    """The results of a node whose types are known, if they do not depend on the values of the model's inputs."""
    results, inputs = node.outputs, [value for value in node.inputs if value is not None]
    if not all(map(is_tensor, (*results, *inputs))) or not all(sizes.is_fixed(dims(value)) for value in results):
        return None
    if all(0 in dims(value) for value in results):
        return [graph.constant(np.empty(dims(value), dtype(value))) for value in results]
    known = [array for array in map(known_elements, inputs) if array is not None]
    nbytes = sum(math.prod(dims(value)) * dtype(value).itemsize for value in results)
    if len(known) < len(inputs) or not is_worth_folding(nbytes, *known):
        return None
    name, result = kind(node), results[0]
    small = math.prod(dims(result)) <= MOST_ELEMENTS
    fixed = all(constant(value) is not None for value in inputs)
    if name in _MOVING and (fixed or small) and (name != "Gather" or constant(inputs[1]) is not None):
        return folded(graph, _MOVING[name](*known, **attributes(node)), result)
    if small and all(dtype(value) in _FORMULA_TYPES for value in (*inputs, result)):
        formulas = [_each(sizes.normal)(array) for array in known]
        if name == "Cast":
            negation = _ARITHMETIC["Not"]
            return folded(graph, negation(negation(*formulas)) if dtype(result) == np.bool_ else formulas[0], result)
        if name in _ARITHMETIC:
            return folded(graph, np.array(_ARITHMETIC[name](*formulas, **attributes(node)), object), result)
    if fixed and name in _EXACT and (name != "Div" or known[-1].dtype.kind == "f") and known[-1].dtype.kind != "V":
        return folded(graph, _EXACT[name](*known), result)
    if fixed and name == "Pow" and all(array.dtype.kind in "iu" for array in known) and (known[1] >= 0).all():
        return folded(graph, known[0] ** known[1].astype(known[0].dtype), result)  # ONNX Runtime's goes through floats
    if fixed and name == "Cast" and "int" in known[0].dtype.name and dtype(result).kind in "if":
        return folded(graph, known[0].astype(dtype(result)), result)
    return _evaluate(graph, node) if fixed else None


def _evaluate(graph: Graph, node: Node) -> Result:
    """Have ONNX Runtime compute a node of constants. What it cannot compute is left to the device."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    feed = {str(at): constant(value) for at, value in enumerate(operands(node)) if value is not None}
    try:
        model = alone(graph, node, most=-1).SerializeToString()
        arrays = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feed)
    except Exception:  # its errors have no common base
        return None
    if [(array.dtype, array.shape) for array in arrays] != [(dtype(value), dims(value)) for value in node.outputs]:
        return None
    return [graph.constant(array) for array in arrays]


def lift_initializers(graph: Graph, body: ir.Graph) -> None:
    """Make a graph's weights constants, which belong to no graph."""
    for name in list(body.initializers):
        value = body.initializers.pop(name)
        assert value.const_value is not None
        value.replace_all_uses_with(graph.constant(value.const_value.numpy()))
