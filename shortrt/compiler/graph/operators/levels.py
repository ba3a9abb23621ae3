"""The whole numbers behind a quantised model's activations."""

from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt.compiler.graph.core import OWN, Graph, dims, kind, operands
from shortrt.compiler.graph.operators.shaping import reshape, take_runs

_MOVES = (f"{OWN}.Reshape", f"{OWN}.Slice", "Transpose")


class Levels(NamedTuple):
    """(stored - offset) * scale, where the last two are scalars."""

    stored: Value
    scale: Value
    offset: Value


def behind_moves(value: Value) -> Value:
    while (node := value.producer()) is not None and kind(node) in _MOVES:
        value = operands(node)[0]
    return value


def activation_levels(graph: Graph, value: Value) -> Levels | None:
    if (node := value.producer()) is None or kind(node) not in (f"{OWN}.Widen", *_MOVES):
        return None
    if kind(node) == f"{OWN}.Widen":
        return Levels(*operands(node))
    if (inner := activation_levels(graph, operands(node)[0])) is None:
        return None
    return inner._replace(stored=_moved(graph, node, inner.stored))


def _moved(graph: Graph, node: Node, x: Value) -> Value:
    shape = dims(node.outputs[0])
    if kind(node) == f"{OWN}.Slice":
        runs = zip(node.meta["formulas"][len(shape) :], shape, strict=True)
        return take_runs(graph, x, {axis: (*run, 1) for axis, run in enumerate(runs)})
    return graph.again(node, x)[0] if kind(node) == "Transpose" else reshape(graph, x, shape)
