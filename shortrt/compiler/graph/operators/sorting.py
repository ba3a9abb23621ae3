"""The sort, as kernels for each kind of device, and the scatter that a GPU does by sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Choice, Graph, Result, constant, dims, dtype, label, operands, rank
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.primitives import looked_up, scattered
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.operators.tensors import empty, move_axis
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import BITS
from shortrt.kernels.cpu.sorts import insertion, listing, sort
from shortrt.kernels.gpu.sorts import MERGED_BITS, STRETCH, accumulate, last_of_equals, merge
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.primitives.keys import Order
from shortrt.kernels.primitives.operands import stored_type

_LONGEST = 2**31 - 1  # row, since a place has 32 bits
_MOST_INSERTED = 8  # elements, which stay in registers
_SHORT_INSERTION = 2048  # comparisons for a row, up to which it pays to transpose
_SHORT_SCATTER = 256  # updates, which one thread may as well apply in turn
_MOST_UNROLLED = 12  # rounds


def sort_places(graph: Graph, x: Value, count: Size, descending: bool, axis: int = -1) -> Value:
    """The places of the first `count` elements in order along an axis. Equal ones keep theirs."""
    axis %= rank(x)
    x = graph.cast(x, np.int8) if BITS[dtype(x)] == 4 else x
    before, length, after = dims(x)[:axis], dims(x)[axis], dims(x)[axis + 1 :]
    outer, inner, order = sizes.product(before), sizes.product(after), Order(dtype(x), bool(descending))
    graph.require(sizes.less(length, _LONGEST), "an axis is too long")
    if 0 in (outer, count, inner):
        return expand(graph, graph.constant(0), [*before, count, *after])

    x = reshape(graph, x, [outer, length, inner])
    is_few = graph.machine is not None and isinstance(count, int) and count <= _MOST_INSERTED
    if is_few and sizes.likely(inner) >= graph.device.lanes // 2:
        places = _write(graph, insertion, empty(graph, [outer, count, inner]), x, order)
    else:
        rows = reshape(graph, move_axis(graph, x, 1, 2), [outer * inner, length])
        is_short = is_few and isinstance(length, int) and length * count <= _SHORT_INSERTION
        if is_short and sizes.likely(outer * inner) >= graph.device.lanes:
            places = graph.add("Transpose", sort_places(graph, graph.add("Transpose", rows), count, descending, 0))
        elif graph.machine:
            places = _write(graph, sort, empty(graph, [outer * inner, count]), rows, order)
        else:
            places = graph.cast(_merged(graph, rows, count, order), np.int64)
        places = move_axis(graph, reshape(graph, places, [outer, inner, count]), 2, 1)
    return reshape(graph, places, [*before, count, *after])


def listed_places(graph: Graph, mask: Value) -> Value:
    """On a CPU, the places at which a flat mask holds. One more element than the mask has is their number."""
    return _write(graph, listing, empty(graph, [dims(mask)[0] + 1]), mask)


def _merged(graph: Graph, x: Value, count: Size, order: Order) -> Value:
    """Runs of one element are in order, and each round makes longer ones. The places are int32."""
    rows, length = dims(x)

    def one_round(number: Value, places: Value) -> Value:
        step = graph.integers([*graph.elements(number), count], np.int32)
        return _write(graph, merge, empty(graph, dims(x), np.int32), x, places, step, order)

    rounds = sum(sizes.less(1 << bits, length) for bits in range(0, _LONGEST.bit_length(), MERGED_BITS))
    unsorted = expand(graph, graph.cast(_numbered(graph, [length]), np.int32), [rows, length])
    return take_runs(graph, _repeated(graph, rounds, unsorted, one_round), {1: (0, count, 1)})


def parallel_scatter(graph: Graph, node: Node) -> Result:
    """On a GPU, a thread for each update, however many there are for one element.

    Sorting brings those together and keeps their order. All of them then write the value that the last would leave.
    """
    (x, updates, *indices), details = operands(node), node.meta["details"]
    axes, operator, is_checked = details["axes"], details["operator"], details["is_checked"]
    free = [axis for axis in range(rank(updates)) if axis not in axes]
    length = sizes.product(dims(updates)[axis] for axis in free)
    if not graph.is_gpu or details["is_unique"] or (isinstance(length, int) and length <= _SHORT_SCATTER):
        return None
    indices = [reshape(graph, each, [*[1] * (rank(updates) - rank(each)), *dims(each)]) for each in indices]
    given = iter(indices)
    places: list[int | Value] = [next(given) if axis is None else axis for axis in axes]
    if not is_checked and _are_distinct(indices, dims(updates), free):
        return scattered(graph, x, updates, places, operator, is_unique=True)

    # As [row, update, column]. The indices are the same in all columns, and no two rows share a target.
    mapped = [axis for axis in range(rank(updates)) if axis not in free]
    columns = [axis for axis in mapped if all(dims(each)[axis] == 1 for each in indices)]
    groups = [axis for axis in mapped if axis not in columns], free, columns
    layout = [axis for group in groups for axis in group]

    def arranged(y: Value) -> Value:
        shape = [sizes.product(dims(y)[axis] for axis in group) for group in groups]
        return reshape(graph, graph.add("Transpose", y, perm=layout), shape)

    numbers = _numbered(graph, [size for size, axis in zip(dims(x), axes, strict=True) if axis is None])
    spread = [1 if axis in columns else size for axis, size in enumerate(dims(updates))]
    targets = arranged(looked_up(graph, numbers, spread, indices, is_checked))
    targets = reshape(graph, targets, dims(targets)[:2])
    graph.require(sizes.less(length, _LONGEST), "there are too many updates")
    order, finals = _merged(graph, targets, length, Order(dtype(targets))), arranged(updates)
    if operator:
        terms, held = finals, arranged(looked_up(graph, x, dims(updates), places, is_checked))

        def one_round(number: Value, totals: Value) -> Value:
            step = graph.integers(graph.elements(number), np.int32)
            return _write(graph, accumulate, totals, terms, targets, order, step, operator, dtype(x))

        finals = _repeated(graph, sizes.steps(length, STRETCH), held, one_round)
    lasts = _write(graph, last_of_equals, empty(graph, dims(targets), np.int32), targets, order)
    finals = looked_up(graph, finals, dims(finals), [0, reshape(graph, lasts, [*dims(lasts), 1]), 2])
    finals = reshape(graph, finals, [dims(updates)[axis] for axis in layout])
    finals = graph.add("Transpose", finals, perm=np.argsort(layout).tolist())
    return scattered(graph, x, finals, places, "", is_checked, is_unique=True)


def _are_distinct(indices: Sequence[Value], shape: Sequence[Size], free: Sequence[int]) -> bool:
    """Whether they are constants, and no two updates have the same."""
    arrays = [array for each in indices if (array := constant(each)) is not None]
    if not indices or len(arrays) < len(indices):
        return False
    arrays = list(np.broadcast_arrays(*arrays))
    if any(arrays[0].shape[axis] != shape[axis] for axis in free):
        return False
    others = [at for axis, at in enumerate(np.indices(arrays[0].shape)) if axis not in free]
    tuples = np.stack([*arrays, *others]).reshape(-1, math.prod(arrays[0].shape))
    return bool(np.diff(tuples[:, np.lexsort(tuples)]).any(axis=0).all())


def _repeated(graph: Graph, rounds: Size, start: Value, step: Callable[[Value, Value], Value]) -> Value:
    if not isinstance(rounds := sizes.normal(rounds), int) or rounds > _MOST_UNROLLED:
        return loop(graph, rounds, [start], lambda number, x: [step(number, x)])[0]
    for number in range(rounds):
        start = step(graph.constant(number), start)
    return start


def _numbered(graph: Graph, shape: Sequence[Size]) -> Value:
    """Each element's place in row-major order, which takes no memory."""
    count = sizes.product(shape)
    return reshape(graph, graph.own("Iota", [], [count], np.dtype(np.int64), [count]), shape)


def _write(graph: Graph, kernel: Callable[..., Kernel], target: Value, *given: Any) -> Value:
    """What `kernel(machine, target, *given)` leaves in the target. It gets each value as a tensor of its bits."""
    values = [x for x in (target, *given) if isinstance(x, Value)]
    arguments = [
        Tensor("", sizes.where_fixed(dims(x)), stored_type(dtype(x))) if isinstance(x, Value) else x
        for x in (target, *given)
    ]
    written = kernel(graph.device, *arguments)
    graph.choices[label(graph.cursor)] = Choice([written.name], "it puts elements in order")
    return graph.own("Kernel", values, (), dtype(target), dims(target), kernel=written)
