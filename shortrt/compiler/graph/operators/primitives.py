"""Making the primitives that read many elements for one, or that read and write where a tensor says.

docs/architecture.md lists all the primitives.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_ir import Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, dims, dtype, rank
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.primitives.reductions import neutral
from shortrt.kernels.targets.machine import Workgroups

_WORTH_SHARING = 1 << 18  # elements of a reduction on a CPU
_ENOUGH_ITEMS = 16  # for a CPU's threads
_COLUMNS = 128  # of one such item
_GPU_RUN, _MOST_GPU_RUNS = 256, 4096  # of the terms that one thread combines
_ENOUGH_THREADS = 4096
_ENOUGH_TEAMS, _LONGEST_ROW = 64, 1 << 18  # that each have a workgroup, and the most terms of one of those
_ENOUGH_SUMS, _SHORT_DEPTH = 1 << 15, 512  # for a product's tiles, and else the terms that each takes
_LONGEST_GPU_WINDOW = 1 << 14  # lavapipe ends a thread's loops after 65,535 steps


class Taps(NamedTuple):
    """For the result at some index: the elements at `place(index, tap)`, for each tap from `start` to below `stop`."""

    count: Size  # of results
    most: Size  # taps
    start: Callable[[Size], Size]
    stop: Callable[[Size], Size]
    place: Callable[[Size, Size], Size]
    overlaps: bool = False  # two results share elements


def window(graph: Graph, operator: str, x: Value, axes: dict[int, Taps]) -> Value:
    """Add, Mul, Max or Min over a run of elements for each result."""
    for axis, taps in axes.items():
        if graph.is_gpu and isinstance(taps.most, int) and taps.most > _LONGEST_GPU_WINDOW:
            x = _window_in_pieces(graph, operator, x, axis, taps)
            others = {each: axes[each] for each in axes if each != axis}
            return window(graph, operator, x, others) if others else x
    return _window(graph, operator, x, axes)


def _window_in_pieces(graph: Graph, operator: str, x: Value, axis: int, taps: Taps) -> Value:
    count = sizes.steps(taps.most, _MOST_GPU_RUNS)

    def first_tap(index: Size) -> Size:
        return sizes.remainder(index, count) * _MOST_GPU_RUNS

    pieces = taps._replace(
        count=taps.count * count,
        start=lambda index: sizes.greatest(taps.start(sizes.quotient(index, count)), first_tap(index)),
        stop=lambda index: sizes.least(taps.stop(sizes.quotient(index, count)), first_tap(index) + _MOST_GPU_RUNS),
        place=lambda index, tap: taps.place(sizes.quotient(index, count), tap),
    )
    before, after = dims(x)[:axis], dims(x)[axis + 1 :]
    parts = reshape(graph, _window(graph, operator, x, {axis: pieces}), [*before, taps.count, count, *after])
    return reshape(graph, combined(graph, operator, parts, [axis + 1]), [*before, taps.count, *after])


def _window(graph: Graph, operator: str, x: Value, axes: dict[int, Taps], is_tiled: bool = False) -> Value:
    indices = [sizes.symbol() for _ in dims(x)]
    shape, places, loops = list(dims(x)), list(indices), []
    for axis, taps in axes.items():
        tap, index = sizes.symbol(), indices[axis]
        shape[axis], places[axis] = taps.count, sizes.normal(taps.place(index, tap))
        loops.append((tap, *map(sizes.normal, (taps.most, taps.start(index), taps.stop(index)))))
    formulas = [*shape, *places, *(each for loop in loops for each in loop[1:])]
    details = {"indices": indices, "places": places, "taps": loops, "overlaps": any(t.overlaps for t in axes.values())}
    return graph.own("Window", [x], formulas, dtype(x), shape, operator=operator, is_tiled=is_tiled, **details)


def combined(graph: Graph, operator: str, x: Value, axes: Sequence[int], is_tiled: bool = False) -> Value:
    """Add, Mul, Max or Min over whole axes, which stay with the size 1.

    A long reduction with few results is done in two steps, so that many threads have a part in the first.
    The sum of a product `is_tiled` if a GPU's workgroups take its results in tiles.
    """
    axes = sorted(axis % rank(x) for axis in axes if dims(x)[axis] != 1)
    if not axes:
        return x
    shape = [1 if axis in axes else size for axis, size in enumerate(dims(x))]
    first = max(axis for axis in axes if axis - 1 not in axes)
    outer, length, inner = map(sizes.product, (dims(x)[:first], dims(x)[first : axes[-1] + 1], dims(x)[axes[-1] + 1 :]))
    results, terms = sizes.product(shape), sizes.product(dims(x)[axis] for axis in axes)
    if graph.workgroups:
        run = (_depth_of_tile if is_tiled else _run_of_team)(graph.workgroups, results, terms)
    else:
        run = _run_length(graph, results, terms, inner)
    if run is None:
        return graph.own("Reduce", [x], (), dtype(x), shape, operator=operator, axes=tuple(axes), is_tiled=is_tiled)
    flat = reshape(graph, x, [outer, length, inner])
    if not isinstance(length, int) or length > run:
        run = sizes.greatest(sizes.steps(length, _MOST_GPU_RUNS), run)
        runs = Taps(
            count=sizes.quotient(length + run - 1, run),
            most=run,
            start=lambda _: 0,
            stop=lambda index: run if sizes.exactly(length, run) else sizes.least(run, length - index * run),
            place=lambda index, tap: index * run + tap,
        )
        flat = _window(graph, operator, flat, {1: runs}, True) if is_tiled else window(graph, operator, flat, {1: runs})
    if dims(flat)[1] != 1:
        flat = graph.own("Reduce", [flat], (), dtype(x), [outer, 1, inner], operator=operator, axes=(1,))
    rest = reshape(graph, flat, [*dims(x)[:first], *shape[first:]])
    return combined(graph, operator, rest, [axis for axis in axes if axis < first])


def _depth_of_tile(groups: Workgroups, results: Size, terms: Size) -> int | None:
    """How many terms a workgroup should take, if not all."""
    if not isinstance(terms, int):
        return _LONGEST_GPU_WINDOW if groups.limits_steps else None
    if isinstance(results, int) and results < _ENOUGH_SUMS and terms >= 4 * _SHORT_DEPTH:
        return _SHORT_DEPTH
    return _LONGEST_GPU_WINDOW if terms > _LONGEST_GPU_WINDOW else None


def _run_of_team(groups: Workgroups, results: Size, terms: Size) -> int | None:
    """The same for a team of threads."""
    are_many = sizes.likely(results) >= _ENOUGH_TEAMS
    if isinstance(terms, int):
        return None if terms <= (_LONGEST_ROW if are_many else _MOST_GPU_RUNS) else _MOST_GPU_RUNS
    return None if are_many and not groups.limits_steps else _MOST_GPU_RUNS


def _run_length(graph: Graph, results: Size, terms: Size, inner: Size) -> int | None:
    """How many steps along the reduced axes one thread should take, if not all."""
    few, many, columns = map(sizes.likely, (results, terms, inner))
    if graph.is_gpu:
        run = _GPU_RUN if few < _ENOUGH_THREADS and isinstance(results, int) else _MOST_GPU_RUNS
        return None if isinstance(terms, int) and terms <= run else run
    items = few // max(columns, 1) * -(-columns // _COLUMNS)
    if items >= _ENOUGH_ITEMS or few * many < _WORTH_SHARING or many < 4 * _ENOUGH_ITEMS:
        return None
    return max(_WORTH_SHARING // 16 // columns, 32)


def scanned(graph: Graph, operator: str, x: Value, axis: int, levels: int = 3) -> Value:
    """Each element combined with all before it along an axis. A GPU takes a long one in runs, and then their totals."""
    axis %= rank(x)
    length, before, after = dims(x)[axis], dims(x)[:axis], dims(x)[axis + 1 :]
    if length == 1:
        return x
    if not graph.is_gpu or levels == 1 or (isinstance(length, int) and length <= 2 * _GPU_RUN):
        return graph.own("Scan", [x], (), dtype(x), dims(x), operator=operator, axis=axis)

    def padded(y: Value, front: Size, back: Size) -> Value:
        widths = ([width if each == axis else 0 for each in range(rank(y))] for width in (front, back))
        return pad(graph, y, *widths, graph.constant(neutral(operator, dtype(x)), dtype(x)))  # type: ignore[call-arg, arg-type]

    run = sizes.clamp(length, 1, _GPU_RUN)  # or many short rows would take the memory of long ones
    count = sizes.steps(length, run)
    whole = padded(x, 0, sizes.greatest(count * run - length, 0))
    runs = scanned(graph, operator, reshape(graph, whole, [*before, count, run, *after]), axis + 1, levels=1)
    totals = scanned(graph, operator, take_runs(graph, runs, {axis + 1: (run - 1, 1, 1)}), axis, levels - 1)
    earlier = take_runs(graph, padded(totals, 1, 0), {axis: (0, count, 1)})
    whole = reshape(graph, graph.add(operator, earlier, runs), [*before, count * run, *after])
    return take_runs(graph, whole, {axis: (0, length, 1)})


def looked_up(
    graph: Graph, x: Value, shape: Sequence[Size], places: Sequence[int | Value], is_checked: bool = False
) -> Value:
    """For each axis of `x`: the axis of the result that runs along it, or indices that broadcast to the result.

    Indices that are checked may count from the end, and one out of range is a fault. The others must be in range.
    """
    axes, indices = _apart(places)
    return graph.own("Take", [x, *indices], shape, dtype(x), shape, axes=axes, is_checked=is_checked)


def scattered(
    graph: Graph,
    x: Value,
    updates: Value,
    places: Sequence[int | Value],
    operator: str = "",
    is_checked: bool = False,
    is_unique: bool = False,
) -> Value:
    """The other way round. Updates of one element take effect in their order, unless it `is_unique` to each."""
    axes, indices = _apart(places)
    details = {"axes": axes, "operator": operator, "is_checked": is_checked, "is_unique": is_unique}
    return graph.own("Scatter", [x, updates, *indices], (), dtype(x), dims(x), **details)


def _apart(places: Sequence[int | Value]) -> tuple[tuple[int | None, ...], list[Value]]:
    indices = [each for each in places if isinstance(each, Value)]
    return tuple(None if isinstance(each, Value) else each for each in places), indices
