"""Sequences and optionals whose contents can be followed, which become plain tensors."""

from collections.abc import Callable

from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, is_tensor, kind, operands, rank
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


def _items(graph: Graph, sequence: Value) -> list[Value] | None:
    """The tensors in a sequence, if their number is fixed."""
    source = sequence.producer()
    if source is None or kind(source) not in ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        return None
    if kind(source) != "SplitToSequence":
        return operands(source)
    count, part = _cuts(graph, source)
    return list(map(part, range(count))) if isinstance(count, int) else None


def _position(graph: Graph, position: Value, count: Size, room: int = 0) -> Size:
    (at,) = graph.elements(position)
    graph.require(sizes.less(-count - 1, at) * sizes.less(at, count + room), "a position is out of range")
    return sizes.select(sizes.less(at, 0), at + count, at)


def _at(graph: Graph, node: Node) -> Result:
    sequence, position = operands(node)
    if kind(source := sequence.producer()) == "SplitToSequence":
        count, part = _cuts(graph, source)
        return part(_position(graph, position, count))
    if not (items := _items(graph, sequence)):
        return None
    at, chosen = _position(graph, position, len(items)), items[0]
    if isinstance(at, int):
        return items[at]
    if len({dims(item) for item in items}) > 1:
        return None
    for index, item in enumerate(items[1:], 1):
        chosen = graph.add("Where", graph.integers(sizes.equal(at, index), bool), item, chosen)
    return chosen


def _length(graph: Graph, node: Node) -> Result:
    (sequence,) = operands(node)
    if kind(source := sequence.producer()) == "SplitToSequence":
        return graph.integers(_cuts(graph, source)[0])
    return None if (items := _items(graph, sequence)) is None else graph.integers(len(items))


def _edit(graph: Graph, node: Node) -> Result:
    inserts = kind(node) == "SequenceInsert"
    sequence, *added, position = operands(node, 2 + inserts)
    if (items := _items(graph, sequence)) is None or (position is not None and constant(position) is None):
        return None
    at = len(items) - (not inserts) if position is None else _position(graph, position, len(items), inserts)
    items[at : at + (not inserts)] = added
    return graph.add("SequenceConstruct", *items) if items else graph.add("SequenceEmpty", dtype=int(sequence.dtype))


def _concat(graph: Graph, node: Node) -> Result:
    options = attributes(node)
    if not (items := _items(graph, operands(node)[0])):
        return None
    if options.get("new_axis"):
        items = [graph.add("Unsqueeze", item, [options["axis"]]) for item in items]
    return graph.add("Concat", *items, axis=options["axis"])


def _optional(graph: Graph, node: Node) -> Result:
    (given,) = operands(node, 1)
    if given is not None and not is_tensor(given):
        if kind(source := given.producer()) != "Optional":
            return None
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
