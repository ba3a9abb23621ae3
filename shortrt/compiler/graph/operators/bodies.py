"""If, Loop and Scan: the sizes inside their bodies, and the forms of them that IREE gets right."""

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
    scalar,
)
from shortrt.compiler.graph.folding import lift_initializers
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.sizes import Dims
from shortrt.errors import CompileError

END = f"{OWN}.Results"


def settle(graph: Graph, body: ir.Graph, known: Mapping[Value, Value] = {}) -> Node:
    """Visit the nodes of a graph whose inputs have their types. Gives the node that it ends with.

    That node takes the graph's results as its inputs, so that a pass can replace those like any other value. `known`
    has values that stand in for some inputs.
    """
    end = Node(OWN, "Results", list(body.outputs), num_outputs=len(body.outputs))
    end.meta["source"] = "the results"
    body.outputs.clear()
    nodes = list(body)
    body.append(end)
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
        raise CompileError(
            f"A result of the node {label(graph.cursor)!r} has a number of axes that is known only at run time.\n"
            "Fix the shapes of the model's inputs, with shapes=."
        )
    return [
        options[0] if len(set(options)) == 1 and outer >= set(sizes.symbols_in(options)) else graph.unknown(owner, axis)
        for axis, options in enumerate(zip(*shapes, strict=True))
    ]


def _if(graph: Graph, node: Node) -> Result:
    (condition,), branches = operands(node), attributes(node)
    if (fixed := scalar(condition)) is not None:
        body = branches["then_branch" if fixed else "else_branch"]
        end = Node(OWN, "Results", list(body.outputs))
        body.outputs.clear()
        lift_initializers(graph, body)
        moved = list(body)
        body.remove(moved)
        assert node.graph is not None
        node.graph.insert_before(node, [*moved, end])
        for each in moved:
            with graph.at(each):
                graph.visit(graph, each)
        return operands(end)
    node.replace_input_with(0, reshape(graph, condition, ()))
    outer = set(graph.origins)
    ends = [operands(settle(graph, body)) for body in bodies(node)]
    for value, *options in zip(node.outputs, *ends, strict=True):
        value.type, value.shape = options[0].type, options[0].shape
        if is_tensor(value):
            declare(value, dtype(value), _outside(graph, value, [dims(option) for option in options], outer))
    return None


def _carry(graph: Graph, node: Node) -> tuple[ir.Graph, set[sizes.Size]]:
    """Settle the body of a Loop. Gives the body, and the symbols that are known outside it.

    A carried tensor has the sizes that it starts with, until a trial shows that a round changes one of them.
    """
    (source,), (_, condition, *initial), changing = bodies(node), operands(node, 2), set[tuple[int, int]]()
    while True:
        body, outer = source.clone(allow_outer_scope_values=True), set(graph.origins)
        counter, holds, *carried = body.inputs
        declare(counter, np.dtype(np.int64), ())
        always = graph.constant(np.ones(dims(condition) if condition else (), bool))  # or the body would not run
        declare(holds, np.dtype(bool), ())
        for at, (value, start) in enumerate(zip(carried, initial, strict=True)):
            value.type, value.shape = node.outputs[at].type, node.outputs[at].shape = start.type, start.shape
            if is_tensor(start):
                shape = [graph.unknown(value, i) if (at, i) in changing else n for i, n in enumerate(dims(start))]
                declare(value, dtype(start), shape)
        found = set()
        for at, (before, after) in enumerate(
            zip(carried, operands(settle(graph, body, {holds: always}))[1:], strict=False)
        ):
            if is_tensor(before):
                agreed = _outside(graph, node.outputs[at], [dims(before), dims(after)], outer)
                declare(node.outputs[at], dtype(before), agreed)
                found |= {(at, axis) for axis, size in enumerate(agreed) if size != dims(before)[axis]}
        if found <= changing:
            graph.discard(source)
            node.attributes["body"] = ir.AttrGraph("body", body)
            return body, outer
        changing |= found
        graph.discard(body)


def _loop(graph: Graph, node: Node) -> Result:
    """Leaves a Loop that only carries values. A scan output is carried whole, and every round writes its row."""
    limit, condition, *initial = operands(node, 2)
    body, outer = _carry(graph, node)
    end, (goes_on, *others) = ending(body), operands(ending(body))
    counted = scalar(goes_on) == 1
    limit = graph.constant(np.iinfo(np.int64).max) if limit is None else reshape(graph, limit, ())
    if condition is not None and scalar(condition) != 1:
        limit = graph.add("Where", reshape(graph, condition, ()), limit, 0)
    with graph.at(end):  # Handed straight on, the condition is never read back from the device.
        end.replace_input_with(0, body.inputs[1] if counted else reshape(graph, goes_on, ()))
    for at, row in list(enumerate(others))[len(initial) :]:
        if not counted or not outer >= set(sizes.symbols_in(dims(row))):
            raise CompileError(
                f"The node {label(node)!r} has a scan output whose size is not known when it starts.\n"
                "Export the loop with a fixed number of rounds and no condition."
            )
        shape = (sizes.greatest(*graph.elements(limit), 0), *dims(row))
        initial.append(expand(graph, graph.constant(0, dtype(row)), shape))
        declare(node.outputs[at], dtype(row), shape)
        body.inputs.append(whole := declare(Value(), dtype(row), shape))
        with graph.at(end):
            position = graph.elements(body.inputs[0]) + [0] * rank(row)
            end.replace_input_with(1 + at, graph.own("Insert", [whole, row], position, dtype(row), shape))
    node.resize_inputs(2 + len(initial))
    for at, value in enumerate([limit, graph.constant(True), *initial]):
        node.replace_input_with(at, value)
    return None


def _reversed(graph: Graph, x: Value) -> Value:
    return take_runs(graph, x, {0: (dims(x)[0] - 1, dims(x)[0], -1)})


def _scan(graph: Graph, node: Node) -> Result:
    """As a Loop. IREE's Scan goes forwards along the first axis whatever the attributes say, and needs fixed sizes."""
    options, (body,) = attributes(node), bodies(node)
    count = len(node.inputs) - options["num_scan_inputs"]

    def option(name: str, at: int) -> int:
        return int(options[name][at]) if name in options else 0

    counter, holds, lengths = Value(name="\0round"), Value(name="\0holds"), []
    for at, (x, row) in enumerate(zip(operands(node)[count:], body.inputs[count:], strict=True)):
        axis = option("scan_input_axes", at) % rank(x)
        x = graph.add("Transpose", x, perm=[axis, *(other for other in range(rank(x)) if other != axis)])
        x = _reversed(graph, x) if option("scan_input_directions", at) else x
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
        rows = _reversed(graph, rows) if option("scan_output_directions", at) else rows
        results[count + at] = graph.add("Transpose", rows, perm=order)
    return results


BODIES: dict[str, Callable[[Graph, Node], Result]] = {"If": _if, "Loop": _loop, "Scan": _scan}
