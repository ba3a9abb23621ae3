"""Recognising floats that are whole numbers times a scale, as a quantised model's activations and weights are."""

from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph.core import OWN, Graph, dims, kind, operands
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.dtypes import Array


class Levels(NamedTuple):
    """(stored - offset) * scale, where the last two are scalars."""

    stored: Value
    scale: Value
    offset: Value


def activation_levels(graph: Graph, value: Value) -> Levels | None:
    if (node := value.producer()) is None or kind(node) not in (f"{OWN}.Widen", f"{OWN}.Reshape", "Transpose"):
        return None
    if kind(node) == f"{OWN}.Widen":
        return Levels(*operands(node))
    if (inner := activation_levels(graph, operands(node)[0])) is None:
        return None
    moved = (
        graph.again(node, inner.stored)[0] if kind(node) == "Transpose" else reshape(graph, inner.stored, dims(value))
    )
    return inner._replace(stored=moved)


def weight_levels(weights: Array) -> tuple[Array, Array] | None:
    """Whole numbers of at most 255, and a scale for each place of the last axis.

    They are found from the floats, since those may have been transposed or cut up since they were dequantised.
    """
    flat = weights.reshape(-1, weights.shape[-1]).T
    ordered = np.sort(np.abs(flat), axis=1)
    gaps, largest = np.diff(ordered, axis=1, prepend=np.float32(0)), ordered[:, -1:]
    top = np.rint(largest / gaps.min(1, keepdims=True, where=gaps > 0, initial=np.inf))
    scales = np.where(top > 0, largest / np.maximum(top, 1), 1)
    levels = np.rint(flat / scales)
    if not (top <= 255).all() or not (np.abs(levels * scales - flat) <= 2.0**-21 * largest).all():
        return None
    kind = np.int8 if levels.min() >= -128 and levels.max() <= 127 else np.int16
    return levels.astype(kind).T.reshape(weights.shape), scales[:, 0]
