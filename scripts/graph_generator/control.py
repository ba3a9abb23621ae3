"""Steps of If, Loop and Scan, whose bodies are made of the other steps."""

import dataclasses
from collections.abc import Callable, Sequence

from onnx import GraphProto, ValueInfoProto, helper

from graph_generator import elementwise, layers, patterns, shapes
from graph_generator.builder import Builder, Step, reads
from graph_generator.values import BOOL, F32, I64, TOLERANCE, Value, element_type, require

_INNER = elementwise.STEPS | shapes.STEPS | layers.STEPS | patterns.STEPS
del _INNER[patterns.attention]  # it starts from new inputs, and a body must start from its own


def _declared(x: Value) -> ValueInfoProto:
    dims = [dim if isinstance(dim, int) else None for dim in x.dims]
    return helper.make_tensor_value_info(x.name, element_type(x.dtype), dims)


def _parameter(b: Builder, like: Value) -> Value:
    """An input of a body. Later iterations have other values than its examples, so it never counts as exact."""
    tolerance = max(like.tolerance, TOLERANCE.get(like.dtype, 0))
    return dataclasses.replace(like, name=b.name("carried"), tolerance=tolerance, constant=False)


def _changed(b: Builder, x: Value) -> Value:
    """One random step from `x`, brought back to its type and shape."""
    b.focus = x
    require(any(b.attempt(step) for step in b.random.choices(list(_INNER), list(_INNER.values()), k=6)))
    y = b.computed[-1]
    if y.dtype != F32:
        y = b.op("Cast", y, to=element_type(F32))
    if y.dims == x.dims:
        return y
    if all(new.size == old.size for new, old in zip(y.examples, x.examples, strict=True)):
        return b.op("Reshape", y, b.op("Shape", x))
    return b.op("Add", x, b.op("ReduceMean", y, keepdims=0))


def _body(b: Builder, parameters: Sequence[Value], build: Callable[[], Sequence[Value]]) -> GraphProto:
    """Move the nodes that `build` adds into a graph of their own."""
    outer, start = b.computed, len(b.nodes)
    b.computed = []
    try:
        results = build()
        require(all(x.tolerance <= TOLERANCE[F32] for x in b.computed))  # the node's tolerance is that of float32
        b.hidden += b.computed
    finally:
        b.computed, b.focus = outer, None
    nodes = b.nodes[start:]
    del b.nodes[start:]
    return helper.make_graph(nodes, b.name("body"), list(map(_declared, parameters)), list(map(_declared, results)))


def _captured(b: Builder, *bodies: GraphProto) -> list[Value]:
    names = {name for body in bodies for node in body.node for name in reads(node)}
    return [x for x in (*b.inputs, *b.constants, *b.computed) if x.name in names]


def branch(b: Builder) -> None:
    x, way = b.pick(), b.one_of("input", "input", "size", "size", "constant")
    if way == "size":
        size = b.op("Gather", b.op("Shape", x), b.axis(x))
        condition = b.op("Greater", size, int(size.examples[0]) - b.between(0, 1))
    else:
        condition = b.input([], BOOL) if way == "input" else b.constant(b.chance(0.5), BOOL)
    then, otherwise = (_body(b, [], lambda: [_changed(b, x)]) for _ in range(2))
    b.ops("If", [condition], 1, _captured(b, then, otherwise), then_branch=then, else_branch=otherwise)


def loop(b: Builder) -> None:
    x, stacks = b.pick(ranks=range(1, 4)), b.chance(0.3)
    trips = b.input([], I64, lambda drawn: drawn % 3 + 1) if b.chance(0.4) else b.constant(b.between(1, 3), I64)
    going = b.constant(True, BOOL)
    index, still_going, carried = (_parameter(b, like) for like in (trips, going, x))

    def build() -> list[Value]:
        y = _changed(b, carried)
        if b.chance(0.3):
            y = b.op("Add", y, b.op("Cast", index, to=element_type(F32)))
        return [b.op("Identity", still_going), y, *([b.op("Neg", y)] if stacks else [])]

    body = _body(b, [index, still_going, carried], build)
    b.ops("Loop", [trips, going, x], 1 + stacks, _captured(b, body), body=body)


def scan(b: Builder) -> None:
    x = b.pick(ranks=range(2, 5))
    start = b.input(x.dims[1:])
    state, row = _parameter(b, start), _parameter(b, start)

    def build() -> list[Value]:
        y = b.op("Add", _changed(b, state), row)
        return [y, b.op("Tanh", y)]

    body, backwards = _body(b, [state, row], build), b.mostly(None, [1])
    b.ops("Scan", [start, x], 2, _captured(b, body), body=body, num_scan_inputs=1, scan_input_directions=backwards)


STEPS: dict[Step, float] = {branch: 2, loop: 1.5, scan: 0.8}
