"""A sequence whose length is known only at run time: its elements in one row, and a table of their shapes."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, dims, dtype, rank, refusal
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.operators.tensors import arange, move_axis, pick
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import DType

PACKED = f"{OWN}.Sequence"
_MOST_AXES = 8
# What is known of the tensors' shapes, with None for a size that varies. The list is empty if there is no tensor yet.
Item: TypeAlias = list[tuple[Size | None, ...]] | None


def as_sequence(elements: Value, table: Value, item: Item) -> Node:
    node = Node(OWN, "Sequence", [elements, table])
    node.meta["item"] = item
    node.outputs[0].type = ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(dtype(elements))))
    return node


def common_item(first: Item, second: Item, known: Collection[Size]) -> Item:
    """What holds for both, in terms of the `known` symbols."""
    shapes = [*(first or ()), *(second or ())]
    axes = [set(axis) for axis in zip(*shapes, strict=True)]
    shared = [min(axis) if len(axis) == 1 and set(sizes.symbols_in(axis)) <= set(known) else None for axis in axes]
    return [tuple(shared)] if shapes else []


def nothing(graph: Graph, element: DType) -> tuple[Value, Value]:
    return graph.constant(np.empty(0, element)), graph.constant(np.empty((0, _MOST_AXES + 1), np.int64))


def appended(graph: Graph, elements: Value, table: Value, x: Value) -> tuple[Value, Value]:
    """A row of the table has the number of a tensor's elements, then its sizes."""
    graph.require(rank(x) <= _MOST_AXES, f"a tensor of a sequence has more than {_MOST_AXES} axes")
    row = graph.integers([[count := sizes.product(dims(x)), *dims(x), *[1] * (_MOST_AXES - rank(x))]])
    return graph.add("Concat", elements, reshape(graph, x, [count]), axis=0), graph.add("Concat", table, row, axis=0)


def _shape(graph: Graph, row: Value, item: Item) -> list[Size]:
    if not item:
        raise refusal(graph.cursor, "of a sequence that is always empty")
    read: Sequence[Size] = graph.elements(row) if None in item[0] else ()
    return [sizes.greatest(read[axis], 0) if size is None else size for axis, size in enumerate(item[0], 1)]


def element(graph: Graph, elements: Value, table: Value, item: Item, at: Size) -> Value:
    earlier = graph.add("Less", arange(graph, dims(table)[0]), graph.integers(at))
    (start,) = graph.elements(
        reduce(graph, "ReduceSum", graph.add("Where", earlier, pick(graph, table, 1, 0), 0), (0,))
    )
    shape = _shape(graph, pick(graph, table, 0, at), item)
    return reshape(graph, take_runs(graph, elements, {0: (start, sizes.product(shape), 1)}), shape)


def stacked(graph: Graph, elements: Value, table: Value, item: Item) -> Value:
    """The tensors along a new first axis. If their sizes differ, the count of elements shows it."""
    rows = graph.add("Concat", table, np.zeros((1, _MOST_AXES + 1), np.int64), axis=0)
    return reshape(graph, elements, [dims(table)[0], *_shape(graph, reduce(graph, "ReduceMax", rows, (0,)), item)])


def joined(graph: Graph, elements: Value, table: Value, item: Item, axis: int, new: bool) -> Value:
    if not new and item and axis % len(item[0]) == 0:
        rest = _shape(graph, pick(graph, table, 0, 0), item)[1:]
        return reshape(graph, elements, [sizes.quotient(dims(elements)[0], sizes.product(rest)), *rest])
    whole = stacked(graph, elements, table, item)
    whole = move_axis(graph, whole, 0, axis := axis % (rank(whole) - (not new)))
    shape = dims(whole)
    return whole if new else reshape(graph, whole, [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]])
