"""Memory that outlives a call: the arguments that a program declares to write, and its state."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.backend import elements, nodes, positions
from shortrt.compiler.backend.memory import byte_count
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import dtype, kind
from shortrt.kernels.primitives.expressions import TARGET, Nest, Span, make

SOURCE = "source"


def updates_in_place(olds: Sequence[Value], news: Sequence[Value]) -> dict[Node, Value]:
    """The nodes that lead from such memory to its own new value by writing parts of it, each with that memory."""
    found: dict[Node, Value] = {}
    for old, new in zip(olds, news, strict=True):
        chain, value = [], nodes.home(new)
        while (node := value.producer()) is not None and (earlier := _overwritten(node, value)) is not None:
            chain.append(node)
            value = nodes.home(earlier)
        if value is old:
            found |= dict.fromkeys(chain, old)
    return found


def _overwritten(node: Node, result: Value) -> Value | None:
    """The operand in whose memory a node writes one of its results."""
    if kind(node) != nodes.KERNEL:
        return nodes.data(node)[0] if kind(node) in nodes.IN_PLACE else None
    kernel = node.meta["details"]["kernel"]
    written = kernel.outputs[node.outputs.index(result)]
    return next((x for x, buffer in zip(nodes.data(node), kernel.arguments, strict=True) if buffer is written), None)


def guarded_copy(value: Value) -> Nest:
    """From the buffer `SOURCE`, unless the call has a fault. A framework would have raised before it wrote."""
    word = np.dtype(f"u{min(dtype(value).itemsize, 4)}")
    count = sizes.quotient(byte_count(value), word.itemsize)
    loop = make("loop", None, (), Span(0, positions.wrap(count), sizes.likely(count)))
    at = positions.alone(loop)
    new, old = (make("load", word, [at], name) for name in (SOURCE, TARGET))
    return Nest((loop,), at, make("select", word, [elements.is_sound(), new, old]))
