"""Element-wise operators with any number of operands, or with one left out, in the forms that kernels have."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np
from onnx_ir import DataType, Node, Value

from shortrt import dtypes
from shortrt.compiler.graph.core import Graph, Result, attributes, dtype, kind, operands, refusal


def _in_pairs(graph: Graph, node: Node) -> Result:
    if len(node.inputs) == 2 and kind(node) != "Sum":
        return None
    pair = functools.partial(graph.add, "Add" if kind(node) == "Sum" else kind(node))
    result: Value = functools.reduce(pair, operands(node))
    return result


def _clip(graph: Graph, node: Node) -> Result:
    x, low, high = operands(node, 3)
    if low is not None or high is None:
        return None
    lowest = -np.inf if dtypes.kind(dtype(x)) == "f" else ml_dtypes.iinfo(dtype(x)).min
    return graph.again(node, x, graph.constant(lowest, dtype(x)), high)


def _cast(graph: Graph, node: Node) -> Result:
    """A cast to an 8-bit float saturates, unless it is told not to."""
    (x,), options = operands(node), attributes(node)
    target = DataType(options["to"])
    if target.name == "FLOAT8E8M0":  # whose modes of rounding no kernel has
        raise refusal(node, f"to {target.name}")
    if not target.name.startswith(("FLOAT8E4", "FLOAT8E5")):
        return None
    if options.get("saturate", 1):
        most = float(ml_dtypes.finfo(target.numpy()).max)
        x = graph.add("Clip", x if dtype(x) == np.float64 else graph.cast(x, np.float32), -most, most)
    return graph.again(node, x, saturate=None)


ELEMENTARY: dict[str, Callable[[Graph, Node], Result]] = {
    "Cast": _cast,
    "Clip": _clip,
    "Mean": lambda graph, node: graph.add("Sum", *node.inputs) / len(node.inputs),
    **dict.fromkeys(("Max", "Min", "Sum"), _in_pairs),
}
