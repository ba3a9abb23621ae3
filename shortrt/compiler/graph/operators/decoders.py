"""The layers in which language models are written. Only a recorded graph has them, since their kernels trust it.

A layer with a state begins with the three operands of a `State`, and ends its results with the new pool if it writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node

from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, rank
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.operators.tensors import take
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.layers.experts import ROUTE
from shortrt.kernels.layers.paged.pages import PAGE

RECORDED = "shortrt.recorded"  # the domain
Rewrite = Callable[[Graph, Node], Result]


def details(node: Node) -> dict[str, Any]:
    return dict(node.meta["details"])


def _layer(shape: Callable[[Node], Sequence[Size]]) -> Rewrite:
    """One that waits for its kernel."""

    def rewrite(graph: Graph, node: Node) -> Result:
        pool = operands(node)[0]
        results = [(np.dtype(np.float32), shape(node)), (dtype(pool), dims(pool))][: len(node.outputs)]
        return graph.own_many(node.op_type, operands(node), (), results, **attributes(node))

    return rewrite


def _like(operand: int) -> Rewrite:
    return _layer(lambda node: dims(operands(node)[operand]))


def _route(graph: Graph, node: Node) -> Result:
    chosen, whole = graph.cast(operands(node)[0], np.int32), np.dtype(np.int32)
    tokens, choices = dims(chosen)
    return graph.own_many("Route", [chosen], (), [(whole, (tokens * choices, ROUTE)), (whole, dims(chosen))])


def assertion(graph: Graph, node: Node) -> Result:
    graph.require(*graph.elements(holds := operands(node)[0]), attributes(node)["message"])  # type: ignore[call-arg]
    return [holds]


def _insert(graph: Graph, node: Node) -> Result:
    whole, part, corner = operands(node)
    return graph.own("Insert", [whole, part], graph.elements(corner), dtype(whole), dims(whole))


LAYERS: dict[str, Rewrite] = {
    "Assert": assertion,
    "Attention": _like(3),
    "DeltaRule": _like(5),
    "Embed": _layer(lambda node: (dims(operands(node)[0])[0], attributes(node)["length"])),
    "Index": _layer(lambda node: (dims(operands(node)[1])[0], dims(operands(node)[2])[1] * PAGE)),
    "Insert": _insert,
    "Linear": _layer(lambda node: (*dims(operands(node)[0])[:-1], attributes(node)["columns"])),
    "Norm": _like(0),
    "Rotate": _like(0),
    "Route": _route,
    "ShortConv": _like(3),
    "Take": lambda graph, node: take(graph, *operands(node)),
}


def norm_as_primitives(graph: Graph, node: Node) -> Result:
    (x, gain, bias), last = operands(node, 3), (rank(node.outputs[0]) - 1,)
    if details(node)["centered"]:
        x = x - reduce(graph, "ReduceMean", x, last)
    x = x / graph.add("Sqrt", reduce(graph, "ReduceMean", x * x, last) + details(node)["epsilon"])
    x = x if gain is None else x * gain
    return [x if bias is None else x + bias]


def rotation_as_primitives(graph: Graph, node: Node) -> Result:
    x, *turns = operands(node)
    (tokens, _, depth), pairs = dims(x), dims(turns[0])[-1]
    cosines, sines = (reshape(graph, each, [tokens, 1, pairs]) for each in turns)
    low, high = (take_runs(graph, x, {2: (start, pairs, 1)}) for start in (0, pairs))
    rest = [take_runs(graph, x, {2: (2 * pairs, depth - 2 * pairs, 1)})] if depth > 2 * pairs else []
    return graph.add("Concat", low * cosines - high * sines, high * cosines + low * sines, *rest, axis=2)
