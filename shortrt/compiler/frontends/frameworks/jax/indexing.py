"""StableHLO's reads and writes at computed places. A read is clamped, and a scatter outside is dropped."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from shortrt.compiler.frontends.frameworks.jax.formulas import Number
from shortrt.compiler.frontends.frameworks.jax.operations import numbers, only_step
from shortrt.compiler.frontends.frameworks.jax.writer import Function, Tensor, Term, Untranslatable, Writer

_ON_NUMBERS = {"second": "none", "add": "add", "subtract": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_ON_BOOLS = {"second": "none", "maximum": "max", "or": "max", "minimum": "min", "and": "min"}


def _index(w: Writer, x: Tensor) -> Term:
    """As int64, in which the upper half of uint64 would be negative."""
    return w.cast(w.add("Min", x, np.uint64(2**62)) if x.dtype == np.uint64 else x)


def _as_rows(w: Writer, x: Tensor, first: int) -> Term:
    """With its axes before `first` as one."""
    sizes = x.sizes()
    return w.add("Reshape", x, [math.prod(sizes[:first]), *sizes[first:]], allowzero=1)


def _flat(x: Tensor, coordinates: Sequence[Any]) -> Any:
    place: Any = 0
    for axis, coordinate in enumerate(coordinates):
        place = place * x.size(axis) + coordinate
    return place


class _Rows(NamedTuple):
    """Where windows lie in an operand. Along its last axes, from `first` on, each starts at 0 and is moved as a row."""

    first: int
    places: Term  # of each row, among all of `_as_rows`
    is_inside: Term  # whether its window lies inside


def _rows(
    w: Writer, x: Tensor, indices: Tensor, lengths: Sequence[Any], axes: Sequence[Sequence[int]], vector: int
) -> _Rows:
    windows, collapsed, own_batches, index_batches, mapped = map(list, axes)
    outer = [axis for axis in range(indices.rank) if axis != vector]
    first, rank = x.rank, len(windows) + len(outer)
    while windows[-1:] == [rank - 1] and first - 1 not in collapsed + own_batches + mapped:
        first, rank, windows = first - 1, rank - 1, windows[:-1]
    homes = dict(zip(outer, (axis for axis in range(rank) if axis not in windows), strict=True))
    coordinates: list[Any] = [0] * first
    inside, spread = w.lift(np.array(True)), [axis for axis in range(first) if axis not in collapsed + own_batches]
    for at, axis in enumerate(mapped):
        start = w.add("Gather", _index(w, indices), at, axis=vector) if vector < indices.rank else _index(w, indices)
        start = w.add("Unsqueeze", start, windows) if windows else start
        coordinates[axis] = w.clamp(start, 0, x.size(axis) - lengths[axis])
        inside = w.add("And", inside, w.add("Equal", start, coordinates[axis]))
    for axis, home in zip(spread, windows, strict=True):
        coordinates[axis] += w.iota(lengths[axis], rank - 1 - home)
    for axis, source in zip(own_batches, index_batches, strict=True):
        coordinates[axis] += w.iota(x.size(axis), rank - 1 - homes[source])
    sizes = {home: indices.size(axis) for axis, home in homes.items()}
    sizes |= {home: lengths[axis] for axis, home in zip(spread, windows, strict=True)}
    return _Rows(first, w.add("Expand", _flat(x, coordinates), [sizes[axis] for axis in range(rank)]), inside)


def _cut(w: Writer, x: Term, lengths: dict[int, Any]) -> Term:
    """The first elements along some axes. Mostly those are all, which symbolic shapes do not show."""
    return w.add("Slice", x, [0] * len(lengths), list(lengths.values()), list(lengths)) if lengths else x


def _put_rows(w: Writer, rows: Term, places: Term, updates: Term, rank: int, reduction: str = "none") -> Term:
    """`updates` has `rank` axes like `rows`, and its rows may be shorter."""
    places = w.add("Expand", w.add("Reshape", places, [-1] + [1] * (rank - 1)), w.add("Shape", updates))
    return w.add("ScatterElements", rows, places, updates, reduction=reduction)


def _gather(w: Writer, op: Any, x: Tensor, indices: Tensor, *sizes: Tensor) -> Term:
    n, lengths = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]), numbers(op, "slice_sizes")
    spans = [w.add("Gather", w.cast(sizes[0]), axis) for axis in range(x.rank)] if sizes else lengths
    mapped, vector = list(n.start_index_map), n.index_vector_dim
    if len(mapped) == 1 and mapped == list(n.collapsed_slice_dims) and not n.operand_batching_dims:
        axis, count = mapped[0], indices.rank - (vector < indices.rank)
        kept = [*range(axis), *range(axis + count, x.rank - 1 + count)]
        if list(n.offset_dims) == kept:  # along one axis, as of an embedding
            rows = w.add("Squeeze", _index(w, indices), [vector]) if vector < indices.rank else _index(w, indices)
            found = w.add("Gather", x, w.clamp(rows, 0, x.size(axis) - 1), axis=axis)
            return _cut(w, found, dict(zip(kept, spans[:axis] + spans[axis + 1 :], strict=True)))
    axes = n.offset_dims, n.collapsed_slice_dims, n.operand_batching_dims, n.start_indices_batching_dims, mapped
    first, places, _ = _rows(w, x, indices, spans, axes, vector)
    found = w.add("Gather", _as_rows(w, x, first), places)
    return _cut(w, found, {axis - x.rank: spans[axis] for axis in range(first, x.rank)})


def _scatter(w: Writer, op: Any, *given: Tensor) -> Term:
    if len(given) != 3:
        raise Untranslatable("a scatter into several tensors, or of complex numbers by a function")
    (x, indices, updates), n = given, stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    spans, single = map(updates.size, n.update_window_dims), [*n.inserted_window_dims, *n.input_batching_dims]
    lengths = [1 if axis in single else next(spans) for axis in range(x.rank)]
    axes = n.update_window_dims, n.inserted_window_dims, n.input_batching_dims, n.scatter_indices_batching_dims
    first, places, inside = _rows(w, x, indices, lengths, [*axes, n.scattered_dims_to_operand_dims], n.index_vector_dim)

    # One more row takes what is dropped.
    rank, count = 1 + x.rank - first, math.prod(x.sizes()[:first])
    spare = Tensor(w.add("Pad", _as_rows(w, x, first), [0, 1], None, [0]), (None,) * rank, x.dtype)
    places = w.add("Reshape", w.add("Where", inside, places, count), [-1])
    values = Number(_as_rows(w, updates, updates.rank + 1 - rank), x.dtype)
    if how := (_ON_BOOLS if x.dtype == np.bool_ else _ON_NUMBERS).get(only_step(op)):
        values = -values if only_step(op) == "subtract" else values
        written = _put_rows(w, spare.term, places, values.term, rank, how)
    else:
        written = _scatter_in_rounds(w, w.function(op), spare, places, values.term)
    return w.add("Reshape", _cut(w, written, {0: count}), x.sizes(), allowzero=1)


def _scatter_in_rounds(w: Writer, combine: Function, rows: Tensor, places: Term, values: Term) -> Term:
    """The first update of each place is applied in one round, the second in the next, and so on."""
    count, size = w.add("Gather", w.add("Shape", places), 0), rows.size(0)
    ordered, order = w.add_many(2, "TopK", places, [count], largest=0)
    firsts = w.add("Expand", count, [size])
    firsts = w.add("ScatterND", firsts, w.add("Unsqueeze", ordered, [1]), w.iota(count), reduction="min")
    turns = w.iota(count) - w.add("Gather", firsts, ordered)
    turns = w.add("Where", w.add("Equal", ordered, size - 1), -1, turns)  # those that are dropped need none
    updates = w.add("Gather", values, order)
    lengths = {axis: w.add("Gather", w.add("Shape", updates), axis) for axis in range(1, rows.rank)}

    def step(turn: Term, state: Term) -> Term:
        (new,) = combine(_cut(w, w.add("Gather", state, ordered), lengths), updates)
        return _put_rows(w, state, w.add("Where", w.add("Equal", turns, turn), ordered, size - 1), new, rows.rank)

    rounds = w.add("ReduceMax", w.add("Pad", turns + 1, [1, 0]), keepdims=0)
    return w.repeat(rounds, rows, step)


def _dynamic_slice(w: Writer, op: Any, x: Tensor, *starts: Tensor) -> Term:
    term = x.whole
    for axis, (start, length) in enumerate(zip(starts, numbers(op, "slice_sizes"), strict=True)):
        if length != x.shape[axis]:
            first = w.clamp(_index(w, start), 0, x.size(axis) - length)
            term = w.add("Gather", term, first + w.iota(length), axis=axis)
    return term


def _dynamic_update(w: Writer, op: Any, x: Tensor, part: Tensor, *starts: Tensor) -> Term:
    def is_at_zero(axis: int) -> bool:
        return starts[axis].number == 0 or (x.shape[axis] is not None and x.shape[axis] == part.shape[axis])

    first = max((axis + 1 for axis in range(x.rank) if not is_at_zero(axis)), default=0)
    coordinates = [
        w.clamp(_index(w, start), 0, x.size(axis) - part.size(axis)) + w.iota(part.size(axis), first - 1 - axis)
        for axis, start in enumerate(starts[:first])
    ]
    written = _put_rows(w, _as_rows(w, x, first), _flat(x, coordinates), _as_rows(w, part, first), 1 + x.rank - first)
    return w.add("Reshape", written, x.sizes(), allowzero=1)


INDEXING: dict[str, Callable[..., Any]] = {
    "dynamic_gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter,
}
