"""Operators that sort, count or pick by value."""

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType, Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, declare, dims, dtype, kind, operands, rank
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.primitives import combined, scanned
from shortrt.compiler.graph.operators.reductions import is_narrow, reduce
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.operators.sorting import listed_places, sort_places
from shortrt.compiler.graph.operators.tensors import (
    arange,
    bitcast,
    flip,
    full,
    move_axis,
    new_axis,
    pick,
    put_along,
    take,
    take_along,
)
from shortrt.compiler.graph.sizes import Size


def cumulate(graph: Graph, x: Value, axis: int, combine: str = "add") -> Value:
    if (array := constant(x)) is not None:
        return graph.constant((np.add if combine == "add" else np.multiply).accumulate(array, axis), dtype(x))
    return scanned(graph, combine.title(), x, axis)


def _cumulative(graph: Graph, node: Node) -> Result:
    (given, chosen), options, adds = operands(node), attributes(node), kind(node) == "CumSum"
    x, (chosen,) = graph.cast(given, np.float32) if is_narrow(given) else given, graph.elements(chosen)
    graph.require(sizes.less(-rank(x) - 1, chosen) * sizes.less(chosen, rank(x)), "an axis is out of range")
    result = None
    for axis in [chosen % rank(x)] if isinstance(chosen, int) else range(rank(x)):
        y = flip(graph, x, axis) if options.get("reverse") else x
        if options.get("exclusive"):
            shift = [int(each == axis) for each in range(rank(x))]
            y = pad(graph, y, shift, [-each for each in shift], graph.constant(int(not adds), dtype(x)))
        y = cumulate(graph, y, axis, "add" if adds else "mul")
        y = flip(graph, y, axis) if options.get("reverse") else y
        here = graph.integers(sizes.equal(sizes.modulo(chosen, rank(x)), axis), bool)
        result = y if result is None else graph.add("Where", here, y, result)
    return result and graph.cast(result, dtype(given))


def running(graph: Graph, node: Node) -> Result:
    (given,), options = operands(node), attributes(node)
    x = graph.cast(given, np.float32) if is_narrow(given) else given
    return graph.cast(scanned(graph, options["operator"], x, options["axis"]), dtype(given))


def places_of(graph: Graph, mask: Value) -> Value:
    """The row-major places at which a mask holds. Their number is read back from the device."""
    if (array := constant(mask)) is not None:
        return graph.constant(np.flatnonzero(array))
    mask = reshape(graph, mask, [count := sizes.product(dims(mask))])
    if graph.machine:
        places = listed_places(graph, mask)
        (total,) = graph.elements(pick(graph, places, 0, count))
    else:
        counts = cumulate(graph, pad(graph, graph.cast(mask, np.int32), [1], [0], graph.constant(0, np.int32)), 0)
        earlier = graph.cast(take_runs(graph, counts, {0: (0, count, 1)}), np.int64)
        targets = graph.add("Where", mask, earlier, graph.integers(count))
        places = put_along(graph, full(graph, [count + 1], 0, np.int64), targets, arange(graph, count))
        (total,) = graph.elements(pick(graph, counts, 0, count))
    found = take_runs(graph, places, {0: (0, total, 1)})
    # A symbol of its own, since what an exporter states for it is only the count that its example happened to give.
    return declare(found, dtype(found), [graph.unknown(found, 0)]) if dims(found) == (total,) else found


def unravel(graph: Graph, places: Value, shape: tuple[Size, ...]) -> Value:
    """[axis, place] for row-major places."""
    rows = []
    for size in reversed(shape[1:]):
        divisor = graph.integers(sizes.greatest(size, 1))
        whole = graph.add("Div", places, divisor)
        rows.append(places - whole * divisor)
        places = whole
    return graph.add("Concat", *(new_axis(graph, row, 0) for row in (places, *reversed(rows))), axis=0)


def _nonzero(graph: Graph, node: Node) -> Result:
    (x,) = operands(node)
    mask = x if dtype(x) == np.bool_ else graph.add("Not", graph.add("Equal", x, 0))
    return unravel(graph, places_of(graph, mask), dims(x) or (1,))


def _compress(graph: Graph, node: Node) -> Result:
    (x, mask), axis = operands(node), attributes(node).get("axis")
    x, axis = (reshape(graph, x, [sizes.product(dims(x))]), 0) if axis is None else (x, axis)
    mask = take_runs(graph, mask, {0: (0, sizes.least(dims(mask)[0], dims(x)[axis]), 1)})
    return take(graph, x, places_of(graph, mask), axis)


def place_of_extreme(graph: Graph, node: Node) -> Result:
    """A NaN is both the largest and the smallest, as in NumPy, PyTorch and JAX."""
    add, (x,), options = graph.add, operands(node), attributes(node)
    axis, is_last = options.get("axis", 0) % rank(x), options.get("select_last_index")
    x, length = graph.cast(x, np.float32) if is_narrow(x) else x, dims(x)[axis]
    graph.require(sizes.less(0, length), "an extreme is taken of no elements")
    wins = add("Equal", x, combined(graph, kind(node).removeprefix("Arg"), x, [axis]))
    wins = add("Or", wins, add("IsNaN", x)) if dtype(x).kind == "f" else wins
    graph.require(sizes.less(length, 2**31), "an axis is too long")
    places = add("Where", wins, arange(graph, length, np.int32, ones=rank(x) - 1 - axis), 0 if is_last else 2**31 - 1)
    found = graph.cast(combined(graph, "Max" if is_last else "Min", places, [axis]), np.int64)
    return reshape(graph, found, dims(node.outputs[0]))


def _top_k(graph: Graph, node: Node) -> Result:
    (x, _), options = operands(node), attributes(node)
    axis, (count,) = options.get("axis", -1), graph.elements(operands(node)[1])
    graph.require(sizes.less(-1, count) * sizes.less(count, dims(x)[axis] + 1), "k is out of range")
    places = sort_places(graph, x, sizes.greatest(count, 0), options.get("largest", 1), axis)
    return [take_along(graph, x, places, axis), places][: len(node.outputs)]


def _unique(graph: Graph, node: Node) -> Result:
    add, (x,), options = graph.add, operands(node), attributes(node)
    axis = options.get("axis", 0)
    x = x if "axis" in options else reshape(graph, x, [sizes.product(dims(x))])
    length, *rest = dims(rows := move_axis(graph, x, axis, 0))
    rows = reshape(graph, rows, [length, width := sizes.product(rest)])

    def by_column(step: Value, order: Value) -> list[Value]:
        """A stable sort by each column, from the last, leaves the rows in order."""
        column = take(graph, take(graph, rows, graph.integers(width - 1) - step, 1), order)
        return [take(graph, order, sort_places(graph, column, length, descending=False))]

    order = arange(graph, length)
    (order,) = by_column(graph.constant(0), order) if width == 1 else loop(graph, width, [order], by_column)
    ordered = take(graph, rows, order)
    earlier = take(graph, ordered, add("Max", arange(graph, length) - 1, 0))
    changes = reduce(graph, "ReduceMax", graph.cast(add("Not", add("Equal", ordered, earlier)), np.int32), (1,), 0)
    is_first = add("Or", add("Greater", changes, 0), add("Equal", arange(graph, length), 0))
    starts = places_of(graph, is_first)
    (count,), firsts = dims(starts), take(graph, order, starts)
    counts = take_runs(graph, add("Concat", starts, [length], axis=0), {0: (1, count, 1)}) - starts
    inverse = put_along(graph, order, order, cumulate(graph, graph.cast(is_first, np.int64), 0) - 1)
    if not options.get("sorted", 1):
        seen = sort_places(graph, firsts, count, descending=False)
        inverse = take(graph, put_along(graph, seen, seen, arange(graph, count)), inverse)
        firsts, counts = take(graph, firsts, seen), take(graph, counts, seen)
    return [take(graph, x, firsts, axis), firsts, inverse, counts][: len(node.outputs)]


def _reverse_sequence(graph: Graph, node: Node) -> Result:
    (x, lengths), time = operands(node), attributes(node).get("time_axis", 0)
    steps = arange(graph, dims(x)[time], ones=rank(x) - 1 - time)
    lengths = reshape(graph, lengths, [dims(x)[1 - time]] + [1] * (rank(x) - 2 + time))
    places = graph.add("Where", graph.add("Less", steps, lengths), lengths - 1 - steps, steps)
    return graph.add("GatherElements", x, expand(graph, places, dims(x)), axis=time)


def _tensor_scatter(graph: Graph, node: Node) -> Result:
    (cache, update, starts), options = operands(node, 3), attributes(node)
    axis = options.get("axis", -2) % rank(cache)
    places = arange(graph, dims(update)[axis], ones=rank(cache) - 1 - axis)
    if starts is not None:
        places = places + reshape(graph, starts, dims(starts) + (1,) * (rank(cache) - 1))
    if options.get("mode") == "circular":
        places = graph.add("Mod", places, graph.integers(dims(cache)[axis]))
    return graph.add("ScatterElements", cache, expand(graph, places, dims(update)), update, axis=axis)


ORDERING: dict[str, Callable[[Graph, Node], Result]] = {
    "BitCast": lambda graph, node: bitcast(graph, operands(node)[0], DataType(attributes(node)["to"]).numpy()),
    "Compress": _compress,
    "CumProd": _cumulative,
    "CumSum": _cumulative,
    "NonZero": _nonzero,
    "ReverseSequence": _reverse_sequence,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
    "Unique": _unique,
}
