"""If, Loop and Scan: the sizes inside their bodies, and the forms of them that IREE gets right."""

from collections.abc import Callable, Sequence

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
from shortrt.compiler.graph.shaping import reshape, take_runs
from shortrt.compiler.graph.sizes import Dims
from shortrt.errors import CompileError

END = f"{OWN}.Results"


def settle(graph: Graph, body: ir.Graph) -> Node:
    """Visit the nodes of a graph whose inputs have their types. Gives the node that it ends with.

    That node takes the graph's results as its inputs, so that a pass can replace those like any other value.
    """
    end = Node(OWN, "Results", list(body.outputs), num_outputs=len(body.outputs))
    end.meta["source"] = "the results"
    body.outputs.clear()
    nodes = list(body)
    body.append(end)
    body.outputs.extend(end.outputs)
    lift_initializers(graph, body)
    for node in nodes:
        with graph.at(node):
            graph.visit(graph, node)
    return end


def results(body: ir.Graph) -> list[Value]:
    end = body.outputs[0].producer()
    assert end is not None
    return operands(end)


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


def _carry(graph: Graph, node: Node, first: int, others: Callable[[Sequence[Value]], None]) -> list[Value]:
    """Settle the body of a loop whose inputs from `first` on start with those that it carries. Gives its results.

    A carried tensor has the sizes that it starts with, until a trial shows that a round changes one of them.
    """
    (source,), skipped = bodies(node), first // 2  # a Loop has two leading inputs, and one leading result
    count = len(node.inputs) - first - attributes(node).get("num_scan_inputs", 0)
    initial, changing = operands(node)[first : first + count], set[tuple[int, int]]()
    while True:
        body, outer = source.clone(allow_outer_scope_values=True), set(graph.origins)
        others(body.inputs)
        carried = body.inputs[first : first + count]
        for at, (value, start) in enumerate(zip(carried, initial, strict=True)):
            value.type, value.shape = start.type, start.shape
            if is_tensor(start):
                shape = [graph.unknown(value, i) if (at, i) in changing else n for i, n in enumerate(dims(start))]
                declare(value, dtype(start), shape)
        ends = operands(settle(graph, body))
        pairs = [(at, a, b) for at, (a, b) in enumerate(zip(carried, ends[skipped:], strict=False)) if is_tensor(a)]
        found = set()
        for at, before, after in pairs:
            agreed = _outside(graph, node.outputs[at], [dims(before), dims(after)], outer)
            declare(node.outputs[at], dtype(before), agreed)
            found |= {(at, axis) for axis, size in enumerate(agreed) if size != dims(before)[axis]}
        if found <= changing:
            break
        changing |= found
        graph.discard(body)
    graph.discard(source)
    node.attributes["body"] = ir.AttrGraph("body", body)
    for value, start in zip(node.outputs, initial, strict=False):
        if not is_tensor(start):
            value.type, value.shape = start.type, start.shape
    return ends


def _loop(graph: Graph, node: Node) -> Result:
    limit, condition, *initial = operands(node, 2)
    if len(node.outputs) > len(initial):
        raise CompileError(f"IREE has no Loop with scan outputs, as the node {label(node)!r} has.\nUse a Scan.")

    def declare_counters(inputs: Sequence[Value]) -> None:
        declare(inputs[0], np.dtype(np.int64), ())
        # A body runs only while the condition holds.
        flag = graph.constant(np.ones(dims(condition) if condition else (), bool))
        declare(inputs[1], np.dtype(bool), ()).replace_all_uses_with(flag)

    goes_on = _carry(graph, node, 2, declare_counters)[0]
    (body,) = bodies(node)
    limit = graph.constant(np.iinfo(np.int64).max) if limit is None else reshape(graph, limit, ())
    if condition is not None:
        limit = graph.add("Where", reshape(graph, condition, ()), limit, 0)
    end = body.outputs[0].producer()
    assert end is not None
    # IREE makes a plain counted loop only of a body that hands its own condition straight on.
    with graph.at(end):
        end.replace_input_with(0, body.inputs[1] if scalar(goes_on) == 1 else reshape(graph, goes_on, ()))
    node.resize_inputs(2 + len(initial))
    node.replace_input_with(0, limit)
    node.replace_input_with(1, graph.constant(True))
    return None


def _reversed(graph: Graph, x: Value) -> Value:
    return take_runs(graph, x, {0: (dims(x)[0] - 1, dims(x)[0], -1)})


def _scan(graph: Graph, node: Node) -> Result:
    """IREE scans forwards along the first axis, whatever the attributes say."""
    options = {name: node.attributes.pop(name).value for name in list(node.attributes) if name.startswith("scan_")}
    count = attributes(node)["num_scan_inputs"]
    states = len(node.inputs) - count
    for at, x in enumerate(operands(node)[states:]):
        axis = options.get("scan_input_axes", [0] * count)[at] % rank(x)
        x = graph.add("Transpose", x, perm=[axis, *(i for i in range(rank(x)) if i != axis)])
        backwards = options.get("scan_input_directions", [0] * count)[at]
        node.replace_input_with(states + at, _reversed(graph, x) if backwards else x)
    scanned = operands(node)[states:]
    graph.require_equal(*(dims(x)[:1] for x in scanned))

    def declare_rows(inputs: Sequence[Value]) -> None:
        for value, whole in zip(inputs[states:], scanned, strict=True):
            declare(value, dtype(whole), dims(whole)[1:])

    rows = _carry(graph, node, 0, declare_rows)[states:]
    assert node.graph is not None
    node.graph.insert_after(node, after := Node(OWN, "Results", []))
    after.meta["source"] = label(node)
    for at, (value, row) in enumerate(zip(node.outputs[states:], rows, strict=True)):
        declare(value, dtype(row), shape := (dims(scanned[0])[0], *dims(row)))
        if not sizes.is_fixed(shape):
            raise refusal(node, "with dynamic sizes", "Fix the shapes of the model's inputs, with shapes=.")
        uses, order = list(value.uses()), list(range(1, len(shape)))
        order.insert(options.get("scan_output_axes", [0] * len(rows))[at] % len(shape), 0)
        with graph.at(after):
            backwards = options.get("scan_output_directions", [0] * len(rows))[at]
            placed = graph.add("Transpose", _reversed(graph, value) if backwards else value, perm=order)
        for user, position in uses:
            user.replace_input_with(position, placed)
    return None


BODIES: dict[str, Callable[[Graph, Node], Result]] = {"If": _if, "Loop": _loop, "Scan": _scan}
