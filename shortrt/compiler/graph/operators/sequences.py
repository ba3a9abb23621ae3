"""Sequences and optionals whose contents can be followed, which become plain tensors."""

from collections.abc import Callable

from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    Graph,
    Result,
    attributes,
    constant,
    dims,
    is_tensor,
    kind,
    operands,
    rank,
    refusal,
)
from shortrt.compiler.graph.operators.packed import (
    PACKED,
    Item,
    appended,
    as_sequence,
    common_item,
    element,
    joined,
    nothing,
)
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.sizes import Size


def _cuts(graph: Graph, split: Node) -> tuple[Size, Callable[[Size], Value]]:
    """How many parts a SplitToSequence makes, and a function that gives one of them."""
    (x, lengths), options = operands(split, 2), attributes(split)
    axis = options.get("axis", 0) % rank(x)
    size, given = dims(x)[axis], [1] if lengths is None else graph.elements(lengths)
    listed = lengths is not None and rank(lengths) == 1
    for length in given:
        graph.require(sizes.less(-listed, length), "a size is too small")
    if listed:
        graph.require_equal([sum(given)], [size])

    def part(at: Size) -> Value:
        if listed:
            start = sum(length * sizes.less(i, at) for i, length in enumerate(given))
            length = sum(length * sizes.equal(i, at) for i, length in enumerate(given))
        else:
            start = at * given[0]
            length = 1 if given[0] == 1 else sizes.least(given[0], size - start)
        piece = take_runs(graph, x, {axis: (start, length, 1)})
        dropped = lengths is None and not options.get("keepdims", 1)
        return reshape(graph, piece, dims(x)[:axis] + dims(x)[axis + 1 :]) if dropped else piece

    return len(given) if listed else sizes.steps(size, given[0]), part


def items_of(graph: Graph, sequence: Value) -> list[Value] | None:
    """The tensors in a sequence, if their number is fixed."""
    source = sequence.producer()
    if source is None or kind(source) not in ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        return None
    if kind(source) != "SplitToSequence":
        return operands(source)
    count, part = _cuts(graph, source)
    return list(map(part, range(count))) if isinstance(count, int) else None


def packed(graph: Graph, sequence: Value) -> tuple[Value, Value, Item]:
    """Any sequence as its elements, its table and what is known of its tensors."""
    source = sequence.producer()
    if source is not None and kind(source) == PACKED:
        return *operands(source), source.meta["item"]
    if (items := items_of(graph, sequence)) is None:
        raise refusal(
            source or graph.cursor, "whose result is passed on as a whole", "Export the model with tensors there."
        )
    assert sequence.dtype is not None
    both, item = nothing(graph, sequence.dtype.numpy()), common_item(None, [dims(x) for x in items], graph.origins)
    for x in items:
        both = appended(graph, *both, x)
    return *both, item


def _position(graph: Graph, position: Value, count: Size, room: int = 0) -> Size:
    (at,) = graph.elements(position)
    graph.require(sizes.less(-count - 1, at) * sizes.less(at, count + room), "a position is out of range")
    return sizes.select(sizes.less(at, 0), at + count, at)


def _at(graph: Graph, node: Node) -> Result:
    sequence, position = operands(node)
    if kind(source := sequence.producer()) == "SplitToSequence":
        count, part = _cuts(graph, source)
        return part(_position(graph, position, count))
    items = items_of(graph, sequence)
    if not items or (constant(position) is None and len({dims(item) for item in items}) > 1):
        elements, table, item = packed(graph, sequence)
        return element(graph, elements, table, item, _position(graph, position, dims(table)[0]))
    at, chosen = _position(graph, position, len(items)), items[0]
    if isinstance(at, int):
        return items[at]
    for index, other in enumerate(items[1:], 1):
        chosen = graph.add("Where", graph.integers(sizes.equal(at, index), bool), other, chosen)
    return chosen


def _length(graph: Graph, node: Node) -> Result:
    (sequence,) = operands(node)
    if kind(source := sequence.producer()) == "SplitToSequence":
        return graph.integers(_cuts(graph, source)[0])
    items = items_of(graph, sequence)
    return graph.integers(dims(packed(graph, sequence)[1])[0] if items is None else len(items))


def _edit(graph: Graph, node: Node) -> Result:
    inserts = kind(node) == "SequenceInsert"
    sequence, *added, position = operands(node, 2 + inserts)
    if (items := items_of(graph, sequence)) is None and inserts and position is None:
        elements, table, item = packed(graph, sequence)
        item = common_item(item, [dims(added[0])], graph.origins)
        graph.place(longer := as_sequence(*appended(graph, elements, table, added[0]), item))
        return longer.outputs
    if items is None or (position is not None and constant(position) is None):
        raise refusal(node, "at a place that is known only at run time", "Only add to the end of such a sequence.")
    at = len(items) - (not inserts) if position is None else _position(graph, position, len(items), inserts)
    items[at : at + (not inserts)] = added
    return graph.add("SequenceConstruct", *items) if items else graph.add("SequenceEmpty", dtype=int(sequence.dtype))


def _concat(graph: Graph, node: Node) -> Result:
    options = attributes(node)
    (sequence,), axis, new = operands(node), options["axis"], bool(options.get("new_axis"))
    if not (items := items_of(graph, sequence)):
        return joined(graph, *packed(graph, sequence), axis, new)
    if new:
        items = [graph.add("Unsqueeze", item, [axis]) for item in items]
    return graph.add("Concat", *items, axis=axis)


def _optional(graph: Graph, node: Node) -> Result:
    (given,) = operands(node, 1)
    if given is not None and not is_tensor(given):
        if kind(source := given.producer()) != "Optional":
            return graph.constant(True) if kind(node) == "OptionalHasElement" else given
        (given,) = operands(source, 1)
    return graph.constant(given is not None) if kind(node) == "OptionalHasElement" else given


SEQUENCES: dict[str, Callable[[Graph, Node], Result]] = {
    "ConcatFromSequence": _concat,
    "Identity": lambda graph, node: operands(node),
    "OptionalGetElement": _optional,
    "OptionalHasElement": _optional,
    "SequenceAt": _at,
    "SequenceErase": _edit,
    "SequenceInsert": _edit,
    "SequenceLength": _length,
}
