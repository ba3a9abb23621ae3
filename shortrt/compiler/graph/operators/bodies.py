"""If, Loop and Scan: the sizes inside their bodies, and the plain forms of them that the back end takes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    OWN,
    Graph,
    Result,
    attributes,
    bodies,
    declare,
    dims,
    dtype,
    is_tensor,
    label,
    operands,
    rank,
    refusal,
    scalar,
)
from shortrt.compiler.graph.folding import lift_initializers
from shortrt.compiler.graph.operators.packed import Item, appended, as_sequence, common_item, nothing, stacked
from shortrt.compiler.graph.operators.sequences import items_of, packed
from shortrt.compiler.graph.operators.shaping import expand, reshape
from shortrt.compiler.graph.operators.tensors import flip
from shortrt.compiler.graph.sizes import Dims, Size

END = f"{OWN}.Results"


def settle(graph: Graph, body: ir.Graph, known: Mapping[Value, Value] = {}, first: Sequence[Node] = ()) -> Node:
    """Visit the nodes of a graph whose inputs have their types. Gives the node that it ends with.

    That node takes the graph's results as its inputs, so that a pass can replace those like any other value. `known`
    has values that stand in for some inputs, and `first` the nodes that make them.
    """
    end = Node(OWN, "Results", list(body.outputs), num_outputs=len(body.outputs))
    end.meta["source"] = "the results"
    body.outputs.clear()
    nodes = list(body)
    body.append(end)
    body.insert_before(body[0], first)
    body.outputs.extend(end.outputs)
    lift_initializers(graph, body)
    for value, other in known.items():
        value.replace_all_uses_with(other)
    for node in nodes:
        with graph.at(node):
            graph.visit(graph, node)
    return end


def ending(body: ir.Graph) -> Node:
    """The node that `settle` ends a graph with."""
    end = body.outputs[0].producer()
    assert end is not None
    return end


def _outside(graph: Graph, owner: Value, shapes: Sequence[Dims], outer: set[sizes.Size]) -> list[sizes.Size]:
    """The sizes on which some shapes agree, where those can be computed outside the body."""
    if len({len(shape) for shape in shapes}) > 1:
        raise refusal(
            graph.cursor, "that changes the number of a tensor's axes", "Keep that number the same in each round."
        )
    return [
        options[0] if len(set(options)) == 1 and outer >= set(sizes.symbols_in(options)) else graph.unknown(owner, axis)
        for axis, options in enumerate(zip(*shapes, strict=True))
    ]


def inline(graph: Graph, body: ir.Graph, arguments: Sequence[Value | None] = (), adopt: bool = False) -> list[Value]:
    """Move the nodes of a graph that has not been settled to the cursor. Gives its results."""
    end = Node(OWN, "Results", list(body.outputs))
    body.outputs.clear()
    for value, given in zip(body.inputs, arguments, strict=True):
        for user, at in list(value.uses()):
            user.replace_input_with(at, given)
    for node in body.all_nodes() if adopt else ():
        graph.adopt(node)
    lift_initializers(graph, body)
    body.remove(moved := list(body))
    assert graph.cursor.graph is not None
    graph.cursor.graph.insert_before(graph.cursor, [*moved, end])
    for node in moved:
        with graph.at(node):
            graph.visit(graph, node)
    results = operands(end)
    graph.remove(end)
    return results


def loop(
    graph: Graph, rounds: Size, initial: Sequence[Value], step: Callable[..., Sequence[Value]], stops: bool = False
) -> list[Value]:
    """A new Loop. `step(round, *carried)` gives tensors of the same shapes, after whether to go on if it `stops`."""
    counter, holds = graph.variable(np.int64, ()), graph.variable(bool, ())
    carried = [graph.variable(dtype(x), dims(x)) for x in initial]
    end = Node(OWN, "Results", [holds, *carried], num_outputs=1 + len(initial))
    graph.adopt(end)
    body = ir.Graph([counter, holds, *carried], end.outputs, nodes=[end])
    node = ir.node(
        "Loop", [graph.integers(rounds), graph.constant(True), *initial], {"body": body}, num_outputs=len(initial)
    )
    graph.place(node)
    with graph.at(end):
        for at, value in enumerate(step(counter, *carried), not stops):
            end.replace_input_with(at, value)
    return [declare(result, dtype(x), dims(x)) for result, x in zip(node.outputs, initial, strict=True)]


def _only_branch(graph: Graph, node: Node, ranks: list[list[int]]) -> str:
    """A result's number of axes has to be fixed, so a call that would take the other branch raises."""
    stated = [graph.stated.get(value.name, (None, None))[1] for value in node.outputs]
    fits = [all(s is None or len(s) == count for s, count in zip(stated, each, strict=True)) for each in ranks]
    then = fits[0] or not fits[1]
    (holds,) = graph.elements(operands(node)[0])
    graph.require(sizes.equal(holds, int(then)), "the result would have another number of axes")
    return "then_branch" if then else "else_branch"


def _if(graph: Graph, node: Node) -> Result:
    (condition,), branches = operands(node), attributes(node)
    if (fixed := scalar(condition)) is not None:
        return inline(graph, branches["then_branch" if fixed else "else_branch"])
    node.replace_input_with(0, reshape(graph, condition, ()))
    outer = set(graph.origins)
    trials = {name: branches[name].clone(allow_outer_scope_values=True) for name in ("then_branch", "else_branch")}
    ends = [settle(graph, body) for body in trials.values()]
    ranks = [[rank(value) if is_tensor(value) else -1 for value in operands(end)] for end in ends]
    if ranks[0] != ranks[1]:
        for body in trials.values():
            graph.discard(body)
        return inline(graph, branches[_only_branch(graph, node, ranks)])
    for name, body in trials.items():
        graph.discard(branches[name])
        node.attributes[name] = ir.AttrGraph(name, body)
    count, sequences = len(node.outputs), [at for at, axes in enumerate(ranks[0]) if axes < 0]
    items = [[_pass_packed(graph, end, at) for at in sequences] for end in ends]
    node.resize_outputs(count + len(sequences))
    for value, *options in zip(node.outputs, *map(operands, ends), strict=True):
        declare(value, dtype(options[0]), _outside(graph, value, [dims(option) for option in options], outer))
    _unpack_results(graph, node, {at: (count + i, items[0][i] or items[1][i]) for i, at in enumerate(sequences)})
    return None


def _pass_packed(graph: Graph, end: Node, at: int) -> Item:
    """Have a body give a sequence's elements in its place, and the table of their shapes as one more result."""
    with graph.at(end):
        elements, table, item = packed(graph, operands(end)[at])
    end.replace_input_with(at, elements)
    end.resize_inputs(len(end.inputs) + 1)
    end.replace_input_with(len(end.inputs) - 1, table)
    return item


def _unpack_results(graph: Graph, node: Node, tables: Mapping[int, tuple[int, Item]]) -> None:
    """Give the users of some results the sequences that those hold together with a table."""
    for at, (table, item) in tables.items():
        elements, users = node.outputs[at], list(node.outputs[at].uses())
        sequence = as_sequence(elements, node.outputs[table], item)
        node.append(sequence)
        for user, position in users:
            user.replace_input_with(position, sequence.outputs[0])


def _carry(graph: Graph, node: Node) -> tuple[ir.Graph, set[sizes.Size], list[Value], dict[int, Item]]:
    """Settle the body of a Loop. Gives it, the symbols known outside it, and the tensors that it starts with.

    A carried tensor has the sizes that it starts with, until a trial shows that a round changes one of them. A sequence
    is carried packed, with its table after the tensors, and the last result says what each holds.
    """
    (source,), (_, condition, *initial), changing = bodies(node), operands(node, 2), set[tuple[int, int]]()
    count, items = len(initial), dict[int, Item]()
    for at in [at for at, value in enumerate(initial) if not is_tensor(value)]:
        initial[at], table, items[at] = packed(graph, initial[at])
        initial.append(table)
        changing |= {(at, 0), (len(initial) - 1, 0)}
    while True:
        body, outer = source.clone(allow_outer_scope_values=True), set(graph.origins)
        counter, holds, *given = body.inputs
        declare(counter, np.dtype(np.int64), ())
        always = graph.constant(np.ones(dims(condition) if condition else (), bool))  # or the body would not run
        declare(holds, np.dtype(bool), ())
        carried = [graph.variable(dtype(start), ()) for start in initial]
        for at, (value, start) in enumerate(zip(carried, initial, strict=True)):
            shape = [graph.unknown(value, i) if (at, i) in changing else n for i, n in enumerate(dims(start))]
            declare(value, dtype(start), shape)
        body.inputs[2:] = carried
        lists = {at: as_sequence(carried[at], carried[count + i], item) for i, (at, item) in enumerate(items.items())}
        known = {old: lists[at].outputs[0] if at in lists else carried[at] for at, old in enumerate(given)}
        end = settle(graph, body, {holds: always, **known}, list(lists.values()))
        after, scanned = {at: _pass_packed(graph, end, 1 + at) for at in items}, len(source.outputs) - 1 - count
        results = operands(end)
        results[1 + count :] = results[1 + count + scanned :] + results[1 + count : 1 + count + scanned]
        for at, value in enumerate(results):
            end.replace_input_with(at, value)
        found = set()
        for at, (before, result) in enumerate(zip(carried, results[1:], strict=False)):
            agreed = _outside(graph, before, [dims(before), dims(result)], outer)
            found |= {(at, axis) for axis, size in enumerate(agreed) if size != dims(before)[axis]}
        merged = {at: common_item(item, after[at], outer) for at, item in items.items()}
        if found <= changing and merged == items:
            graph.discard(source)
            node.attributes["body"] = ir.AttrGraph("body", body)
            return body, outer, initial, items
        changing, items = changing | found, merged
        graph.discard(body)


def _loop(graph: Graph, node: Node) -> Result:
    """Makes a Loop that only carries tensors.

    A scan output is carried whole, and every round writes its row. If its size is not known at the start, it is a
    sequence instead, to which every round adds.
    """
    (limit, condition, *given), (body, outer, initial, items) = operands(node, 2), _carry(graph, node)
    end, (goes_on, *results) = ending(body), operands(ending(body))
    counted, rows, results = scalar(goes_on) == 1, results[len(initial) :], results[: len(initial)]
    limit = graph.constant(np.iinfo(np.int64).max) if limit is None else reshape(graph, limit, ())
    if condition is not None and scalar(condition) != 1:
        limit = graph.add("Where", reshape(graph, condition, ()), limit, 0)
    places = list[tuple[int, Item]]()  # of the scan outputs among the results
    for row in rows:
        if counted and outer >= set(sizes.symbols_in(dims(row))):
            places.append((len(initial), None))
            shape = (sizes.greatest(*graph.elements(limit), 0), *dims(row))
            initial.append(expand(graph, graph.constant(0, dtype(row)), shape))
            body.inputs.append(whole := graph.variable(dtype(row), shape))
            with graph.at(end):
                position = graph.elements(body.inputs[0]) + [0] * rank(row)
                results.append(graph.own("Insert", [whole, row], position, dtype(row), shape))
            continue
        places.append((len(initial), common_item(None, [dims(row)], outer)))
        for start in nothing(graph, dtype(row)):
            initial.append(start)
            body.inputs.append(grown := graph.variable(dtype(start), ()))
            declare(grown, dtype(start), [graph.unknown(grown, 0), *dims(start)[1:]])
        with graph.at(end):
            results += appended(graph, body.inputs[-2], body.inputs[-1], row)
    with graph.at(end):  # Handed straight on, the condition is never read back from the device.
        results.insert(0, body.inputs[1] if counted else reshape(graph, goes_on, ()))
    end.resize_inputs(len(results))
    for at, value in enumerate(results):
        end.replace_input_with(at, value)
    del node.attributes["body"]
    new = ir.node("Loop", [limit, graph.constant(True), *initial], {"body": body}, num_outputs=len(initial))
    graph.place(new)
    for value, inside in zip(new.outputs, body.inputs[2:], strict=True):
        declare(value, dtype(inside), _outside(graph, value, [dims(inside)], outer))
    found = list(new.outputs[: len(given)])
    for table, (at, item) in enumerate(items.items(), len(given)):
        graph.place(sequence := as_sequence(found[at], new.outputs[table], item))
        found[at] = sequence.outputs[0]
    for at, item in places:
        found.append(new.outputs[at] if item is None else stacked(graph, new.outputs[at], new.outputs[at + 1], item))
    return found[: len(node.outputs)]


def _sequence_map(graph: Graph, node: Node) -> Result:
    (body,), given = bodies(node), operands(node)
    lists = [[x] if is_tensor(x) else items_of(graph, x) for x in given]
    if not all(lists):
        raise refusal(node, "over a sequence whose length is not fixed", "Export it as a Loop.")
    rows = [[each[at % len(each)] for each in filter(None, lists)] for at in range(len(lists[0] or ()))]
    results = [inline(graph, body.clone(allow_outer_scope_values=True), row, adopt=True) for row in rows]
    return [graph.add("SequenceConstruct", *column) for column in zip(*results, strict=True)]


def _scan(graph: Graph, node: Node) -> Result:
    """As a Loop, which picks each step's part of the inputs along the axis and in the direction that is given."""
    options, (body,) = attributes(node), bodies(node)
    count = len(node.inputs) - options["num_scan_inputs"]

    def option(name: str, at: int) -> int:
        return int(options[name][at]) if name in options else 0

    counter, holds, lengths = Value(name="\0round"), Value(name="\0holds"), []
    for at, (x, row) in enumerate(zip(operands(node)[count:], body.inputs[count:], strict=True)):
        axis = option("scan_input_axes", at) % rank(x)
        x = graph.add("Transpose", x, perm=[axis, *(other for other in range(rank(x)) if other != axis)])
        x = flip(graph, x, 0) if option("scan_input_directions", at) else x
        lengths.append(dims(x)[:1])
        body.append(gather := ir.node("Gather", [x, counter]))
        gather.meta["source"] = label(node)
        row.replace_all_uses_with(gather.outputs[0], replace_graph_outputs=True)
    graph.require_equal(*lengths)
    body.inputs[:] = [counter, holds, *body.inputs[:count]]
    body.outputs.insert(0, holds)
    body.sort()
    del node.attributes["body"]
    limit = graph.integers(lengths[0][0])
    results = graph.add_many(len(node.outputs), "Loop", limit, None, *node.inputs[:count], body=body)
    for at, rows in enumerate(results[count:]):
        order = list(range(1, rank(rows)))
        order.insert(option("scan_output_axes", at) % rank(rows), 0)
        rows = flip(graph, rows, 0) if option("scan_output_directions", at) else rows
        results[count + at] = graph.add("Transpose", rows, perm=order)
    return results


BODIES: dict[str, Callable[[Graph, Node], Result]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
