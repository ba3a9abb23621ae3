"""Which values of a graph depend on which, and what their types are."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from shortrt.compiler import contracts
from shortrt.compiler.frontends.onnx.reading import all_graphs, subgraphs
from shortrt.compiler.frontends.onnx.upgrading import light_copy

Types = dict[str, int]

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NEAREST = {"FromStart": "Identity", "Rewidth": "Cast", "SafeSoftmax": "Softmax"}
_ONLY_SHAPES = ("Shape", "Size")
_GIVE_INTEGERS = ("QLinear", "QGemm", "QuantizeLinear")  # the beginnings of the names of ONNX Runtime's own operators


def reads(node: NodeProto) -> Iterator[str]:
    """Every name that a node uses, also from inside its bodies."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        yield from (name for inner in graph.node for name in reads(inner))


def downstream(graph: GraphProto, names: Iterable[str], through_shapes: bool = True) -> set[str]:
    found = set(names)
    for node in graph.node:
        if (through_shapes or node.op_type not in _ONLY_SHAPES) and not found.isdisjoint(reads(node)):
            found.update(node.output)
    return found


def upstream(graph: GraphProto, names: Iterable[str]) -> set[str]:
    """The values whose elements go into these."""
    found = set(names)
    for node in reversed(graph.node):
        inner = [name for body in subgraphs(node) for each in body.node for name in (*each.input, *each.output)]
        if node.op_type not in _ONLY_SHAPES and not found.isdisjoint([*node.output, *inner]):
            found.update(reads(node))
    return found


def make_standard(node: NodeProto) -> None:
    """Turn one of shortrt's own operators, which frameworks are translated to, into ONNX's nearest."""
    if node.domain == contracts.DOMAIN and node.op_type in _NEAREST:
        node.domain, node.op_type = "", _NEAREST[node.op_type]


def element_types(model: ModelProto) -> Types:
    """Those that can be inferred. ONNX does not know ONNX Runtime's own operators, which nearly all give floats."""
    light = light_copy(model)
    declared = _declared(light)
    widest = TensorProto.FLOAT if not set(HALVES) & set(declared.values()) else _usual_float(light)
    for graph in all_graphs(light):
        for node in graph.node:
            make_standard(node)
            if node.domain == "com.microsoft" and not node.op_type.startswith(_GIVE_INTEGERS):
                names = node.output[: 1 if node.op_type.endswith("EmbedLayerNormalization") else None]
                unknown = [name for name in names if name and name not in declared]
                graph.value_info.extend(helper.make_tensor_value_info(name, widest, None) for name in unknown)
    with suppress(Exception):  # native code raises several kinds
        light = onnx.shape_inference.infer_shapes(light)
    return _declared(light)


def _declared(model: ModelProto) -> Types:
    types: Types = {}
    for graph in all_graphs(model):
        types |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: element for name, element in types.items() if element}


def _usual_float(model: ModelProto) -> int:
    found = list(_declared(model).values())
    return max((TensorProto.FLOAT, *HALVES), key=found.count)
