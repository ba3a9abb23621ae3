"""Scalers and encoders."""

from collections.abc import Callable

import numpy as np
from onnx_ir import Node

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank
from shortrt.compiler.graph.operators.ml.scores import features, table
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import new_axis, take


def _scaler(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    x = x if dtype(x) == np.float64 else graph.cast(x, np.float32)
    return graph.cast((x - table(options, "offset", [0])) * table(options, "scale", [1]), np.float32)


def _normalizer(graph: Graph, node: Node) -> Result:
    x, name = graph.cast(operands(node)[0], np.float32), attributes(node).get("norm", "MAX")
    norm = reduce(graph, "ReduceMax" if name == "MAX" else f"Reduce{name}", x, (-1,))
    return graph.add("Where", graph.add("Equal", norm, 0), x, x / norm)


def _binarizer(graph: Graph, node: Node) -> Result:
    (x,) = operands(node)
    return graph.cast(graph.add("Greater", x, attributes(node).get("threshold", 0.0)), dtype(x))


def _imputer(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    name = "float" if "imputed_value_floats" in options else "int64"
    old = options.get(f"replaced_value_{name}", 0)
    missing = graph.add("IsNaN", x) if old != old else graph.add("Equal", x, old)
    return graph.add("Where", missing, table(options, f"imputed_value_{name}s").astype(dtype(x)), x)


def _one_hot(graph: Graph, node: Node) -> Result:
    """Without `zeros`, a sample of no category gives NaN, as an index out of range does."""
    add, (x,), options = graph.add, operands(node), attributes(node)
    hot = graph.cast(
        add("Equal", new_axis(graph, graph.cast(x, np.int64), -1), table(options, "cats_int64s")), np.float32
    )
    return hot if options.get("zeros", 1) else hot / reduce(graph, "ReduceMax", hot, (-1,))


def _label_encoder(graph: Graph, node: Node) -> Result:
    add, (x,), options = graph.add, operands(node), attributes(node)
    keys, values = (
        next(table(options, name) for name in options if name.startswith(side)) for side in ("keys", "values")
    )
    values = values.astype(np.float32) if "values_floats" in options else values
    usual = options.get("default_float", -0.0) if values.dtype.kind == "f" else options.get("default_int64", -1)
    values = np.append(values, table(options, "default_tensor", [usual]).astype(values.dtype))
    x, keys = new_axis(graph, x, -1), keys.astype(dtype(x))
    found = add("Equal", x, keys)
    found = add("Or", found, add("And", add("IsNaN", x), np.isnan(keys))) if np.isnan(keys).any() else found
    places = add("Where", found, np.arange(len(keys), dtype=np.int32), np.int32(len(keys)))
    return take(graph, graph.constant(values), reduce(graph, "ReduceMin", places, (-1,), 0))


def _extractor(graph: Graph, node: Node) -> Result:
    x, places = operands(node)
    x = new_axis(graph, x, 0) if rank(x) == 1 else x
    return graph.add("Gather", x, reshape(graph, places, [sizes.product(dims(places))]), axis=-1)


def _vectorizer(graph: Graph, node: Node) -> Result:
    parts = []
    for given, width in zip(operands(node), attributes(node)["inputdimensions"], strict=True):
        rows, *rest = dims(x := features(graph, given))
        x = reshape(graph, x, [rows, own := sizes.product(rest)])
        parts.append(pad(graph, x, [0, 0], [0, width - own], graph.constant(0, np.float32)))
    return graph.add("Concat", *parts, axis=1)


FEATURES: dict[str, Callable[[Graph, Node], Result]] = {
    "ArrayFeatureExtractor": _extractor,
    "Binarizer": _binarizer,
    "FeatureVectorizer": _vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot,
    "Scaler": _scaler,
}
