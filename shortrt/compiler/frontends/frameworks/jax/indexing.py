"""StableHLO's reads and writes at computed places. A read is clamped, and a scatter outside is dropped."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from shortrt.compiler.frontends.frameworks.jax.formulas import Number, from_order_key, order_key, where
from shortrt.compiler.frontends.frameworks.jax.operations import numbers, only_step
from shortrt.compiler.frontends.frameworks.jax.writer import Function, Tensor, Term, Untranslatable, Writer
from shortrt.dtypes import kind

_ON_NUMBERS = {"second": "none", "add": "add", "subtract": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_ON_BOOLS = {"second": "none", "maximum": "max", "or": "max", "minimum": "min", "and": "min"}


def _index(w: Writer, x: Tensor) -> Term:
    """As int64, in which the upper half of uint64 would be negative."""
    return w.cast(w.add("Min", x, np.uint64(2**62)) if x.dtype == np.uint64 else x)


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
        start = w.add("Gather", _index(w, indices), at, axis=vector) if vector < indices.rank else _index(w, indices)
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
            rows = w.add("Squeeze", _index(w, indices), [vector]) if vector < indices.rank else _index(w, indices)
            return w.add("Gather", x, w.clamp(rows, 0, x.size(axis) - 1), axis=axis)
    axes = n.offset_dims, n.collapsed_slice_dims, n.operand_batching_dims, n.start_indices_batching_dims, mapped
    return w.add("Gather", w.add("Reshape", x, [-1]), _places(w, x, indices, spans, axes, vector)[0])


def _scatter(w: Writer, op: Any, *given: Tensor) -> Term:
    if len(given) != 3:
        raise Untranslatable("a scatter into several tensors, or of complex numbers by a function")
    (x, indices, updates), n = given, stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    spans, single = map(updates.size, n.update_window_dims), [*n.inserted_window_dims, *n.input_batching_dims]
    lengths = [1 if axis in single else next(spans) for axis in range(x.rank)]
    axes = n.update_window_dims, n.inserted_window_dims, n.input_batching_dims, n.scatter_indices_batching_dims
    places, inside = _places(w, x, indices, lengths, [*axes, n.scattered_dims_to_operand_dims], n.index_vector_dim)

    # One more element takes what is dropped.
    spare = Number(w.add("Pad", w.add("Reshape", x, [-1]), [0, 1]), x.dtype)
    places = w.add("Reshape", w.add("Where", inside, places, math.prod(x.sizes())), [-1])
    values = Number(w.add("Reshape", updates, [-1]), x.dtype)
    how = (_ON_BOOLS if x.dtype == np.bool_ else _ON_NUMBERS).get(only_step(op))
    if how is None:
        written = _scatter_in_rounds(w, w.function(op), spare, places, values)
    elif how in ("max", "min"):
        written = _scatter_extremes(w, how, spare, places, values)
    else:
        values = -values if only_step(op) == "subtract" else values
        written = w.add("ScatterElements", spare.term, places, values.term, reduction=how)
    return w.add("Reshape", w.add("Slice", written, [0], [-1]), x.sizes(), allowzero=1)


def _scatter_extremes(w: Writer, how: str, flat: Number, places: Term, values: Number) -> Term:
    """On signed integers in the same order, since IREE would drop a NaN, and take unsigned numbers as signed."""

    def key(x: Number) -> Number:
        plain = order_key(x)
        return where(x.is_nan(), getattr(np.iinfo(plain.dtype), how), plain) if kind(x.dtype) == "f" else plain

    keys = key(flat)
    written = w.add("ScatterND", keys.term, w.add("Unsqueeze", places, [1]), key(values).term, reduction=how)
    return from_order_key(Number(written, keys.dtype), flat.dtype).term


def _scatter_in_rounds(w: Writer, combine: Function, flat: Number, places: Term, values: Number) -> Term:
    """The first update of each place is applied in one round, the second in the next, and so on."""
    count, size = (w.add("Gather", w.add("Shape", each), 0) for each in (places, flat.term))
    ordered, order = w.add_many(2, "TopK", places, [count], largest=0)
    firsts = w.add("Expand", count, [size])
    firsts = w.add("ScatterND", firsts, w.add("Unsqueeze", ordered, [1]), w.iota(count), reduction="min")
    turns = w.iota(count) - w.add("Gather", firsts, ordered)
    turns = w.add("Where", w.add("Equal", ordered, size - 1), -1, turns)  # those that are dropped need none
    updates = w.add("Gather", values.term, order)

    def step(turn: Term, state: Term) -> Term:
        (new,) = combine(w.add("Gather", state, ordered), updates)
        return w.add("ScatterElements", state, w.add("Where", w.add("Equal", turns, turn), ordered, size - 1), new)

    rounds = w.add("ReduceMax", w.add("Pad", turns + 1, [1, 0]), keepdims=0)
    return w.repeat(rounds, Tensor(flat.term, (None,), flat.dtype), step)


def _dynamic_slice(w: Writer, op: Any, x: Tensor, *starts: Tensor) -> Term:
    term = x.whole
    for axis, (start, length) in enumerate(zip(starts, numbers(op, "slice_sizes"), strict=True)):
        if length != x.shape[axis]:
            first = w.clamp(_index(w, start), 0, x.size(axis) - length)
            term = w.add("Gather", term, first + w.iota(length), axis=axis)
    return term


def _dynamic_update(w: Writer, op: Any, x: Tensor, part: Tensor, *starts: Tensor) -> Term:
    coordinates = [
        w.clamp(_index(w, start), 0, x.size(axis) - part.size(axis)) + w.iota(part.size(axis), x.rank - 1 - axis)
        for axis, start in enumerate(starts)
    ]
    written = w.add("ScatterElements", *(w.add("Reshape", each, [-1]) for each in (x, _flat(x, coordinates), part)))
    return w.add("Reshape", written, x.sizes(), allowzero=1)


INDEXING: dict[str, Callable[..., Any]] = {
    "dynamic_gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter,
}
