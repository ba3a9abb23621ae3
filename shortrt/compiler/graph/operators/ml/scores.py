"""What classifiers and regressors have in common."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph.core import Graph, dims, rank
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import take
from shortrt.dtypes import Array, DType


def table(options: dict[str, Any], name: str, default: Sequence[float] = ()) -> Array:
    """A list of numbers, which may be given as a tensor."""
    given = options.get(f"{name}_as_tensor", options.get(name, default))
    return np.asarray(given.numpy() if hasattr(given, "numpy") else given)


def features(graph: Graph, x: Value, element: DType | type = np.float32) -> Value:
    """As [sample, feature]."""
    return graph.cast(reshape(graph, x, (1,) * (2 - rank(x)) + dims(x)), element)


def transformed(graph: Graph, scores: Value, name: str) -> Value:
    add = graph.add
    if name == "PROBIT":  # Winitzki's approximation of the inverse error function
        x = scores * 2 - 1
        log = add("Log", (1 - x) * (1 + x))
        middle = log * 0.5 + 2 / (3.14159 * 0.147)
        return add(
            "Mul", add("Sign", x) * math.sqrt(2), add("Sqrt", add("Sqrt", middle * middle - log / 0.147) - middle)
        )
    if name == "SOFTMAX_ZERO":
        powers = add("Exp", scores - reduce(graph, "ReduceMax", scores, (1,)))
        powers = add("Where", add("Greater", add("Abs", scores), 1e-7), powers, 0)
        return add("Div", powers, reduce(graph, "ReduceSum", powers, (1,)))
    return scores if name == "NONE" else add("Sigmoid" if name == "LOGISTIC" else "Softmax", scores)


def one_or_many(graph: Graph, scores: Value, name: str) -> Value:
    """A single score is left as it is by all but PROBIT."""
    return transformed(graph, scores, name if dims(scores)[1] != 1 or name == "PROBIT" else "NONE")


def both_classes(graph: Graph, score: Value, name: str, is_probability: bool) -> Value:
    """The scores of two classes, from that of the second."""
    both = graph.add("Concat", 1 - score if is_probability else -score, score, axis=1)
    return transformed(graph, both, name if name == "PROBIT" or (name == "LOGISTIC" and not is_probability) else "NONE")


def best(graph: Graph, labels: Sequence[int], scores: Value) -> Value:
    return take(graph, graph.constant(labels, np.int64), graph.add("ArgMax", scores, axis=1, keepdims=0))


def either(graph: Graph, labels: Sequence[int], score: Value, threshold: float) -> Value:
    first, second = (graph.constant(label, np.int64) for label in (labels if len(labels) == 2 else (0, 1)))
    return graph.add("Where", graph.add("Greater", reshape(graph, score, dims(score)[:1]), threshold), second, first)
