"""Integer operators that IREE would compute as another type: unsigned ones as signed, a negation as a float."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shortrt.compiler.onnx_graph import Dims, Graph, attributes, kind

_SIGNED = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
_UNSIGNED = (TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64)


def repair_integers(graph: Graph) -> None:
    for node in graph.nodes:
        element = graph.element_type(node.input[0]) if node.input else None
        if element in _UNSIGNED and (dims := graph.dims(node.output[0])) is not None:
            _unsigned(graph, node, element, dims)
        elif element in _SIGNED and kind(node) == "Neg":
            graph.define(node.output[0], "Sub", _number(graph, 0, element), node.input[0])


def _unsigned(graph: Graph, node: NodeProto, element: int, dims: Dims) -> None:
    name, (x, *others), result = kind(node), node.input, node.output[0]
    if name in ("Abs", "PRelu"):
        graph.define(result, "Identity", x)
    elif name == "ReduceL1":
        graph.define(result, "ReduceSum", x, *others, **attributes(node))
    elif name == "Clip":
        for operator, bound in zip(("Max", "Min"), others, strict=False):
            x = graph.add(operator, [x, bound], element, dims) if bound else x
        graph.define(result, "Identity", x)
    elif name == "Div":
        graph.define(result, "Identity", _quotient(graph, x, others[0], element, dims))
    elif name == "Mod":
        whole = graph.add("Mul", [_quotient(graph, x, others[0], element, dims), others[0]], element, dims)
        graph.define(result, "Sub", x, whole)
    elif name == "TopK":  # With the top bit flipped, the signed order is the unsigned one.
        node.input[0] = graph.add("Add", [x, _top_bit(graph, element)], element, graph.dims(x) or ())
        graph.define(result, "Add", graph.rename(node, element), _top_bit(graph, element))
    elif name == "MaxPool":
        wide = TensorProto.INT32
        node.input[0] = graph.add("Cast", [x], wide, graph.dims(x) or (), to=wide)
        graph.define(result, "Cast", graph.rename(node, wide), to=element)


def _quotient(graph: Graph, a: str, b: str, element: int, dims: Dims) -> str:
    """Half of `a` has no sign bit, and twice its quotient is at most one too small. IREE has no cast to widen with."""

    def add(operator: str, *inputs: str) -> str:
        return graph.add(operator, inputs, element, dims)

    zero, one = _number(graph, 0, element), _number(graph, 1, element)
    halved = add("Div", graph.add("BitShift", [a, one], element, graph.dims(a) or (), direction="RIGHT"), b)
    huge = graph.add("GreaterOrEqual", [b, _top_bit(graph, element)], TensorProto.BOOL, graph.dims(b) or ())
    guess = add("Where", huge, zero, add("Add", halved, halved))
    short = graph.add("GreaterOrEqual", [add("Sub", a, add("Mul", guess, b)), b], TensorProto.BOOL, dims)
    return add("Where", short, add("Add", guess, one), guess)


def _top_bit(graph: Graph, element: int) -> str:
    return _number(graph, 1 << 8 * helper.tensor_dtype_to_np_dtype(element).itemsize - 1, element)


def _number(graph: Graph, value: int, element: int) -> str:
    return graph.add_constant(np.array(value, helper.tensor_dtype_to_np_dtype(element)))
