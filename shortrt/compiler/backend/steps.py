"""The steps of each body of a graph, and when each value is read for the last time."""

from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.backend import nodes
from shortrt.compiler.backend.fusion import Fused
from shortrt.compiler.backend.nests import Traced, trace
from shortrt.compiler.graph.core import bodies, kind


class Step(NamedTuple):
    node: Node
    traced: Traced | None  # if it is a nest
    inner: list["Body"]
    shares: set[Value]  # the homes of what it reads, except for the operands that it may take over
    takes: list[Value]  # those operands


class Body(NamedTuple):
    graph: ir.Graph
    steps: list[Step]  # the last of which gives the results
    last: dict[Value, int]  # by home


def plan_body(graph: ir.Graph, fused: Fused, lasting: set[Node]) -> Body:
    """`lasting` has the nodes that write memory which outlives the call."""
    steps = []
    for node in graph:
        name = kind(node)
        if name in nodes.ALIASES or (name in nodes.NESTS and node.outputs[0] not in fused.stored):
            continue
        inner = [plan_body(body, fused, lasting) for body in _in_order(node)]
        traced = trace(node, fused, node in lasting) if name in nodes.NESTS else None
        takes, shares = nodes.data(node), list(traced.buffers.values()) if traced else []
        if traced:
            takes = takes[: name in nodes.IN_PLACE]
        elif name == nodes.KERNEL:
            kernel = node.meta["details"]["kernel"]
            shares = [x for x, buffer in zip(takes, kernel.arguments, strict=True) if buffer not in kernel.outputs]
            takes = [x for x, buffer in zip(takes, kernel.arguments, strict=True) if buffer in kernel.outputs]
        shares += [value for body in inner for value in body.last]
        steps.append(Step(node, traced, inner, set(map(nodes.home, shares)), takes))
    last = {home: at for at, step in enumerate(steps) for home in (*step.shares, *map(nodes.home, step.takes))}
    return Body(graph, steps, last)


def _in_order(node: Node) -> list[ir.Graph]:
    if kind(node) == "If":
        return [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    return bodies(node)
