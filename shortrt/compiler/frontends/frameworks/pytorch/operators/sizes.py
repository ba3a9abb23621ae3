"""Arithmetic on dynamic sizes that rounds as Python's does."""

import math
import operator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18 as op

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table

_IN_ONNX = {
    operator.add: "Add",
    operator.mul: "Mul",
    operator.neg: "Neg",
    operator.sub: "Sub",
    operator.truediv: "Div",
    torch.sym_float: "Identity",
}
_IN_PYTHON = {name: function for function, name in _IN_ONNX.items()}


def keep_sizes_exact(graph: Any) -> None:
    _floor_sizes(graph)
    for node in list(graph.nodes):
        if node.target in (math.ceil, math.floor, math.trunc) and _needs_float64(node.args[0]):
            with graph.inserting_before(node):
                node.args = (_widened(graph, node.args[0]),)


def _floor_sizes(graph: Any) -> None:
    """The exporter's `//` of sizes rounds towards zero, which spoils -(-n // 4). It gets a dividend that is exact."""
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        dividend, divisor = node.args
        a, b = (each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in node.args)
        if all(each.node.expr.is_nonnegative if hasattr(each, "node") else each >= 0 for each in (a, b)):
            continue
        with graph.inserting_before(node):
            rest = graph.call_function(operator.mod, (dividend, divisor))
            exact = graph.call_function(operator.sub, (dividend, rest))
        rest.meta["val"], exact.meta["val"] = a % b, a - a % b
        node.args = exact, divisor


def _is_real_step(x: Any) -> bool:
    return isinstance(x, torch.fx.Node) and x.target in _IN_ONNX and isinstance(x.meta["val"], torch.SymFloat)


def _needs_float64(x: Any) -> bool:
    """The exporter computes in float32, where 100 * 0.29 is 29 and not just below. Some GPUs have nothing wider."""
    if _is_real_step(x):
        return any(map(_needs_float64, x.args))
    return isinstance(x, float) and float(np.float32(x)) != x


def _widened(graph: Any, x: Any) -> Any:
    if not _is_real_step(x):
        return x
    operands = [_widened(graph, each) for each in x.args]
    step = graph.call_function(_step_in_float64, (_IN_ONNX[x.target], operands))
    step.meta["val"] = x.meta["val"]
    return step


def _step_in_float64(name: str, operands: list[Any]) -> Any:
    return _IN_PYTHON[name](*operands)


def _translate_step(name: str, operands: Any) -> Any:
    values = [x if isinstance(x, ir.Value) else op.Constant(value=ir.tensor(np.float64(x))) for x in operands]
    return getattr(op, name)(*(op.Cast(x, to=ir.DataType.DOUBLE) for x in values))


SIZES: Table = {_step_in_float64: _translate_step}
