"""The whole numbers behind a quantised model's activations."""

from typing import NamedTuple

from onnx_ir import Value

from shortrt.compiler.graph.core import OWN, Graph, dims, kind, operands
from shortrt.compiler.graph.operators.shaping import reshape

_MOVES = (f"{OWN}.Reshape", "Transpose")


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
    moved = (
        graph.again(node, inner.stored)[0] if kind(node) == "Transpose" else reshape(graph, inner.stored, dims(value))
    )
    return inner._replace(stored=moved)
