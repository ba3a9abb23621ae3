"""StableHLO's reads and writes at computed places. A read is clamped, and a scatter outside is dropped."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from shortrt.compiler.frontends.frameworks.jax.operations import numbers, only_step
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Untranslatable, Writer

_COMBINING = {"second": "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


def _flat(x: Tensor, coordinates: Sequence[Any]) -> Any:
    place: Any = 0
    for axis, coordinate in enumerate(coordinates):
        place = place * x.size(axis) + coordinate
    return place


def _places(
    w: Writer, x: Tensor, indices: Tensor, lengths: Sequence[Any], axes: Sequence[Sequence[int]], vector: int
) -> tuple[Term, Term]:
    """For each element of the windows: its row-major place in `x`, and whether its window lies inside."""
    windows, collapsed, own_batches, index_batches, mapped = map(list, axes)
    outer = [axis for axis in range(indices.rank) if axis != vector]
    rank = len(windows) + len(outer)
    homes = dict(zip(outer, (axis for axis in range(rank) if axis not in windows), strict=True))
    coordinates: list[Any] = [0] * x.rank
    inside, spread = w.lift(np.array(True)), [axis for axis in range(x.rank) if axis not in collapsed + own_batches]
    for at, axis in enumerate(mapped):
        start = w.add("Gather", w.cast(indices), at, axis=vector) if vector < indices.rank else w.cast(indices)
        start = w.add("Unsqueeze", start, windows) if windows else start
        coordinates[axis] = w.clamp(start, 0, x.size(axis) - lengths[axis])
        inside = w.add("And", inside, w.add("Equal", start, coordinates[axis]))
    for axis, home in zip(spread, windows, strict=True):
        coordinates[axis] += w.iota(lengths[axis], rank - 1 - home)
    for axis, source in zip(own_batches, index_batches, strict=True):
        coordinates[axis] += w.iota(x.size(axis), rank - 1 - homes[source])
    sizes = {home: indices.size(axis) for axis, home in homes.items()} | {
        h: lengths[a] for a, h in zip(spread, windows, strict=True)
    }
    return w.add("Expand", _flat(x, coordinates), [sizes[axis] for axis in range(rank)]), inside


def _gather(w: Writer, op: Any, x: Tensor, indices: Tensor, *sizes: Tensor) -> Term:
    n, lengths = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]), numbers(op, "slice_sizes")
    spans = [w.add("Gather", w.cast(sizes[0]), axis) for axis in range(x.rank)] if sizes else lengths
    mapped, vector = list(n.start_index_map), n.index_vector_dim
    if len(mapped) == 1 and mapped == list(n.collapsed_slice_dims) and not n.operand_batching_dims:
        axis, count = mapped[0], indices.rank - (vector < indices.rank)
        kept = [*range(axis), *range(axis + count, x.rank - 1 + count)]
        whole = list(map(op.results[0].type.shape.__getitem__, n.offset_dims)) == [
            *x.shape[:axis],
            *x.shape[axis + 1 :],
        ]
        if whole and list(n.offset_dims) == kept:  # whole rows, as of an embedding
            rows = w.add("Squeeze", w.cast(indices), [vector]) if vector < indices.rank else w.cast(indices)
            return w.add("Gather", x, w.clamp(rows, 0, x.size(axis) - 1), axis=axis)
    axes = n.offset_dims, n.collapsed_slice_dims, n.operand_batching_dims, n.start_indices_batching_dims, mapped
    return w.add("Gather", w.add("Reshape", x, [-1]), _places(w, x, indices, spans, axes, vector)[0])


def _write(w: Writer, x: Tensor, flat: Term, places: Term, updates: Tensor, how: str) -> Term:
    return w.add(
        "ScatterElements", flat, w.add("Reshape", places, [-1]), w.add("Reshape", updates, [-1]), reduction=how
    )


def _scatter(w: Writer, op: Any, x: Tensor, indices: Tensor, updates: Tensor, *others: Tensor) -> Term:
    n, block = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"]), op.regions[0].blocks[0]
    how = _COMBINING.get(only_step(op))
    if others or not how or (how == "none" and block.operations[0].operands[0] != block.arguments[1]):
        raise Untranslatable("a scatter by a function of its own")
    spans, single = map(updates.size, n.update_window_dims), [*n.inserted_window_dims, *n.input_batching_dims]
    lengths = [1 if axis in single else next(spans) for axis in range(x.rank)]
    axes = n.update_window_dims, n.inserted_window_dims, n.input_batching_dims, n.scatter_indices_batching_dims
    places, inside = _places(w, x, indices, lengths, [*axes, n.scattered_dims_to_operand_dims], n.index_vector_dim)
    spare = w.add("Pad", w.add("Reshape", x, [-1]), [0, 1])  # whose last element takes what is dropped
    written = _write(w, x, spare, w.add("Where", inside, places, math.prod(x.sizes())), updates, how)
    return w.add("Reshape", w.add("Slice", written, [0], [-1]), x.sizes(), allowzero=1)


def _dynamic_slice(w: Writer, op: Any, x: Tensor, *starts: Tensor) -> Term:
    term = x.whole
    for axis, (start, length) in enumerate(zip(starts, numbers(op, "slice_sizes"), strict=True)):
        if length != x.shape[axis]:
            term = w.add("Gather", term, w.clamp(w.cast(start), 0, x.size(axis) - length) + w.iota(length), axis=axis)
    return term


def _dynamic_update(w: Writer, op: Any, x: Tensor, part: Tensor, *starts: Tensor) -> Term:
    coordinates = [
        w.clamp(w.cast(start), 0, x.size(axis) - part.size(axis)) + w.iota(part.size(axis), x.rank - 1 - axis)
        for axis, start in enumerate(starts)
    ]
    written = _write(w, x, w.add("Reshape", x, [-1]), w.lift(_flat(x, coordinates)), part, "none")
    return w.add("Reshape", written, x.sizes(), allowzero=1)


INDEXING: dict[str, Callable[..., Any]] = {
    "dynamic_gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter,
}
