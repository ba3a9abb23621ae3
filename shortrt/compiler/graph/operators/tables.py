"""Operators that make features for a model: counts of n-grams, and the weights of mel bands."""

import math
from collections.abc import Callable

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands
from shortrt.compiler.graph.operators.primitives import combined, scattered
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.tensors import arange, full, indexed, number


def _count_grams(graph: Graph, node: Node) -> Result:
    (x,), options, shape = operands(node), attributes(node), dims(node.outputs[0])
    rows, length = sizes.product(dims(x)[:-1]), dims(x)[-1]
    x, pool = reshape(graph, graph.cast(x, np.int64), [rows, length]), np.array(options["pool_int64s"], np.int64)
    counts, first = full(graph, [rows, shape[-1]], 0, np.float32), 0

    def occurrences(grams: np.ndarray, step: int) -> Value:
        starts = sizes.greatest(length - (grams.shape[1] - 1) * step, 0)
        seen = indexed(graph, x, [rows, 1, starts, grams.shape[1]], lambda row, _, at, word: [row, at + word * step])
        matches = combined(graph, "Min", graph.add("Equal", seen, grams[:, None]), [3])
        return reshape(graph, combined(graph, "Add", graph.cast(matches, np.float32), [2]), [rows, len(grams)])

    for words, part in enumerate(np.split(pool, options["ngram_counts"][1:]), 1):
        grams = part.reshape(-1, words)
        columns = graph.constant(options["ngram_indexes"][first : first + len(grams)], np.int64)
        first += len(grams)
        if len(grams) and options["min_gram_length"] <= words <= options["max_gram_length"]:
            for skip in range(1 if words == 1 else options["max_skip_count"] + 1):
                counts = scattered(graph, counts, occurrences(grams, skip + 1), [0, columns], "Add")
    counts = graph.add("Min", counts, 1) if options["mode"] == "IDF" else counts
    if options["mode"] != "TF" and options.get("weights"):
        counts *= np.array(options["weights"])
    return reshape(graph, counts, shape)


def _mel_weights(graph: Graph, node: Node) -> Result:
    """Each band is a triangle between the bins of its two neighbours."""
    add, (bins, bands) = graph.add, dims(node.outputs[0])
    working = np.float32 if graph.is_gpu else np.float64
    _, length, rate, low, high = (graph.cast(reshape(graph, x, ()), working) for x in operands(node))
    low, high = (add("Log1p", edge / 700) for edge in (low, high))

    def corner(ahead: int) -> Value:
        mel = low + (arange(graph, bands, working) + ahead) * (high - low) / number(graph, bands + 2, working)
        return add("Floor", (length + 1) * add("Expm1", mel) * 700 / rate)

    left, peak, right, at = corner(0), corner(1), corner(2), arange(graph, bins, working, ones=1)
    slopes = add("Where", add("Less", at, peak), (at - left) / (peak - left), (right - at) / (right - peak))
    weights = add("Where", add("Equal", at, peak), 1, add("Clip", slopes, 0, math.inf))
    return graph.cast(add("Where", add("IsNaN", weights), 0, weights), dtype(node.outputs[0]))


TABLES: dict[str, Callable[[Graph, Node], Result]] = {"MelWeightMatrix": _mel_weights, "TfIdfVectorizer": _count_grams}
