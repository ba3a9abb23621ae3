"""What a profile and a trace are told about a dispatch, in the terms of the source."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from onnx_ir import Node, Value

from shortrt.compiler.backend import nodes, positions
from shortrt.compiler.backend.memory import byte_count
from shortrt.compiler.backend.nests import Traced
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, dims, dtype, kind, label
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.kernels.primitives.expressions import Expr, parts

_MULTIPLYING = (
    "attention",
    "conv",
    "dense",
    "depthwise",
    "matrices",
    "projection",
    "winograd",
)  # how such kernels' names begin


class Account(NamedTuple):
    nodes: Sequence[str] = ()  # of the source, which it computes in whole or in part
    products: Sequence[str] = ()  # those whose multiplications it does
    nbytes: Size = 0  # that it reads and writes


def of_nest(graph: Graph, traced: Traced, result: Value) -> Account:
    """A slice or a lookup reads only as many elements as it has rounds."""

    def touched(value: Value, runs: Iterable[Iterable[Expr]]) -> Size:
        rounds = _total(sizes.product(map(positions.extent, loops)) for loops in runs)
        return min(byte_count(value), sizes.times(rounds, dtype(value).itemsize), key=sizes.likely)

    loads = [expr for expr in parts(traced.nest.value, traced.nest.address) if expr.op == "load"]
    reads = [touched(x, (load.loops for load in loads if load.detail == name)) for name, x in traced.buffers.items()]
    multiplying = {label(node) for node in traced.nodes if kind(node) in ("Mul", nodes.ATTEND)}
    summing = {label(node) for node in traced.nodes if kind(node) in nodes.REDUCTIONS}
    nbytes = _total([*reads, touched(result, [traced.nest.loops])])
    computed = dict.fromkeys(label(node) for node in traced.nodes if kind(node) not in nodes.ALIASES)
    products = [name for name in computed if name in multiplying & summing]
    fused = [other for name in products if name in graph.choices for other in graph.choices[name].fused]
    return Account([*(computed | dict.fromkeys(fused))], products + fused, nbytes)


def of_layer(graph: Graph, node: Node, kernel_name: str) -> Account:
    choice = graph.choices.get(label(node))
    names = [label(node), *(choice.fused if choice else ())]
    products = names if kernel_name.startswith(_MULTIPLYING) else []
    return Account(names, products, _total(map(byte_count, [*nodes.data(node), *node.outputs])))


def _total(terms: Iterable[Size]) -> Size:
    return reduce(sizes.plus, terms, 0)


def is_scratch(node: Node) -> bool:
    """Whether its result is only a step within a node of the source, so that a NaN in it may mean nothing."""
    return all(label(reader) == label(node) and kind(reader) != nodes.END for reader in _readers(node.outputs[0]))


def _readers(value: Value) -> Iterator[Node]:
    for node in value.consumers():
        if value in nodes.data(node):
            yield from _readers(node.outputs[0]) if kind(node) in nodes.ALIASES else [node]


def shape_to_show(node: Node) -> Dims:
    """A product, say, is a reduction with axes of its own, whose result only then gets the source's shape."""
    shape = dims(node.outputs[0])
    for reader in node.outputs[0].consumers():
        if kind(reader) == f"{OWN}.Reshape" and label(reader) == label(node) and node.outputs[0] in nodes.data(reader):
            is_known_by_then = {*sizes.symbols_in(dims(reader.outputs[0]))} <= {*sizes.symbols_in(shape)}
            return shape_to_show(reader) if is_known_by_then else shape
    return shape
