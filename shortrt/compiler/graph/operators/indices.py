"""IREE reads and writes wherever an index points. Keep indices in range, and give NaN for those that were not.

A bad token id therefore poisons its sequence. An error would have every call wait for the device.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, kind, operands, rank
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.operators.tensors import arange

INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def guard_indices(graph: Graph, node: Node) -> Result:
    name, options, (data, indices, *updates) = kind(node), attributes(node), operands(node)
    changes = {}
    if name.endswith("ND"):
        graph.require(isinstance(depth := dims(indices)[-1], int), "the length of an index is not fixed")
        first = options.get("batch_dims", 0)
        graph.require_equal(dims(data)[:first], dims(indices)[:first])
        lengths, rest = np.array(dims(data)[first : first + depth], object), dims(data)[first + depth :]
        placed = dims(indices)[:-1] + rest
    else:
        axis = changes["axis"] = options.get("axis", 0) % rank(data)
        lengths, rest = np.array(dims(data)[axis], object), dims(data)[axis + 1 :] if name == "Gather" else ()
        placed = dims(indices)
        for other, (size, whole) in enumerate(zip(placed, dims(data), strict=False) if name != "Gather" else ()):
            graph.require(other == axis or sizes.less(size, whole + 1))
    for update in updates:
        graph.require_equal(dims(update), placed)

    if (known := constant(indices)) is not None:
        for at, length in enumerate(lengths.flat if known.size else ()):
            column = known[..., at] if lengths.ndim else known
            graph.require(sizes.less(max(int(column.max()), ~int(column.min())), length), "an index is out of range")
        if name == "Gather" and known.size == 1:
            start = known.item() + (lengths.item() if known.item() < 0 else 0)
            return reshape(graph, take_runs(graph, data, {axis: (start, 1, 1)}), dims(node.outputs[0]))
    else:
        some = sizes.either([sizes.less(0, sizes.product(lengths.flat)), sizes.equal(sizes.product(dims(indices)), 0)])
        graph.require(some, "an index is out of range")

    indices, counts = graph.cast(indices, np.int64), graph.integers(lengths)
    safe = indices
    if known is None:
        safe = graph.add("Min", graph.add("Max", indices, graph.integers(-lengths)), graph.integers(lengths - 1))
    positive = safe
    if known is None or (known < 0).any():
        positive = graph.add("Where", graph.add("Less", safe, 0), graph.add("Add", safe, counts), safe)

    def apply(*updates: Value) -> Sequence[Value]:
        if name == "ScatterND" and not sizes.is_fixed(rest):
            return [_scatter_elements(graph, data, positive, updates[0], options)]
        if name == "ScatterElements" and options.get("reduction") in ("max", "min"):
            return [_scatter_extremes(graph, data, positive, updates[0], axis, options["reduction"])]
        return graph.again(node, data, positive, *updates, **changes)

    if known is not None or "float" not in dtype(data).name or dtype(data).itemsize == 1:
        return apply(*updates)
    valid = graph.add("Equal", safe, indices)
    if lengths.ndim:
        count = graph.add("ReduceSum", graph.cast(valid, np.int64), [rank(valid) - 1], keepdims=0)
        valid = graph.add("Equal", count, depth)
    valid = reshape(graph, valid, dims(valid) + (1,) * len(rest))
    if updates:
        return apply(graph.add("Where", valid, updates[0], np.nan))
    return graph.add("Where", valid, *apply(), np.nan)


def _scatter_extremes(graph: Graph, data: Value, indices: Value, update: Value, axis: int, reduction: str) -> Value:
    """IREE has these two reductions only for ScatterND."""
    places = graph.constant(0, np.int64)
    for at, (size, whole) in enumerate(zip(dims(indices), dims(data), strict=True)):
        own = indices if at == axis else arange(graph, size, ones=rank(data) - 1 - at)
        places = places * graph.integers(whole) + own
    count, flat = sizes.product(dims(indices)), reshape(graph, data, [sizes.product(dims(data))])
    places, update = reshape(graph, places, [count, 1]), reshape(graph, update, [count])
    return reshape(graph, graph.add("ScatterND", flat, places, update, reduction=reduction), dims(data))


def _scatter_elements(graph: Graph, data: Value, indices: Value, update: Value, options: dict[str, Any]) -> Value:
    """A ScatterND of slices with dynamic sizes, which IREE would put on the stack."""
    *outer, depth = dims(indices)
    steps = [sizes.product(dims(data)[axis + 1 : depth]) for axis in range(depth)]
    shape = [count := sizes.product(outer), width := sizes.product(dims(data)[depth:])]
    rows = graph.add("ReduceSum", reshape(graph, indices, [count, depth]) * graph.integers(steps), [1])
    flat = reshape(graph, data, [sizes.product(dims(data)[:depth]), width])
    flat = graph.add("ScatterElements", flat, expand(graph, rows, shape), reshape(graph, update, shape), **options)
    return reshape(graph, flat, dims(data))
