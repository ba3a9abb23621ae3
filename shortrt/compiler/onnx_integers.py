"""Integer operators that IREE would compute as another type: unsigned ones as signed, a negation as a float."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shortrt.compiler.onnx_graph import Graph, attributes, kind

_SIGNED = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
_WIDE_UNSIGNED = (TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64)
_TAKEN_AS_SIGNED = {"Div": 2, "Mod": 2, "MaxPool": 1, "TopK": 1}  # with how many of their operands are data


def repair_integers(graph: Graph) -> None:
    for node in graph.nodes:
        element = graph.element_type(node.input[0]) if node.input else None
        if element in (TensorProto.UINT8, *_WIDE_UNSIGNED):
            _unsigned(graph, node, element)
        elif element in _SIGNED and kind(node) == "Neg":
            zero = graph.add_constant(np.zeros((), helper.tensor_dtype_to_np_dtype(element)))
            graph.define(node.output[0], "Sub", zero, node.input[0])


def is_beyond_repair(graph: Graph, node: NodeProto) -> bool:
    """A detour through a signed type needs a cast back, and uint8 is the only unsigned type that IREE casts to."""
    return kind(node) in _TAKEN_AS_SIGNED and graph.element_type(node.input[0]) in _WIDE_UNSIGNED


def _unsigned(graph: Graph, node: NodeProto, element: int) -> None:
    name, (x, *others), result = kind(node), node.input, node.output[0]
    if name in ("Abs", "PRelu"):
        graph.define(result, "Identity", x)
    elif name == "ReduceL1":
        graph.define(result, "ReduceSum", x, *others, **attributes(node))
    elif name == "Clip" and (dims := graph.dims(x)) is not None:
        for operator, bound in zip(("Max", "Min"), others, strict=False):
            x = graph.add(operator, [x, bound], element, dims) if bound else x
        graph.define(result, "Identity", x)
    elif name in _TAKEN_AS_SIGNED:
        wide = TensorProto.INT32
        for at, operand in enumerate(node.input[: _TAKEN_AS_SIGNED[name]]):
            node.input[at] = graph.add("Cast", [operand], wide, graph.dims(operand) or (), to=wide)
        node.output[0] = graph.declare(name, wide, graph.dims(result) or ())
        graph.adopt(node)
        graph.define(result, "Cast", node.output[0], to=element)
