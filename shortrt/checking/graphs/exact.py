"""Making a graph as exact as ONNX Runtime can compute it, so that a build is measured by its distance from that."""

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from shortrt.checking.graphs.describing import dtype_of
from shortrt.checking.graphs.flow import HALVES, Types, make_standard
from shortrt.compiler.frontends.onnx.reading import all_graphs, all_nodes, all_tensors

_NAME_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
_ZERO, _ONE = "\1zero", "\1one"


def make_exact(model: ModelProto, types: Types) -> None:
    """`types` are those from before. Afterwards, inputs and outputs of a type that NumPy lacks are float32."""
    _widen(model)
    _cast_at_the_edges(model.graph)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":  # which lets MatMulNBits round its activations to 8 bits
                attribute.i = 0
    for graph in reversed(all_graphs(model)):
        replace_nodes(graph, [each for node in graph.node for each in _spelled_out(node, types)])
    for value, name in enumerate((_ZERO, _ONE)):
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))


def _widen(model: ModelProto) -> None:
    """Floats of 16 bits become float32. ONNX Runtime has few operators for them."""
    for tensor in all_tensors(model):
        if tensor.data_type in HALVES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for value in (v for graph in all_graphs(model) for v in (*graph.input, *graph.output, *graph.value_info)):
        if value.type.tensor_type.elem_type in HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (attribute for node in all_nodes(model) for attribute in node.attribute):
        if attribute.name in _NAME_A_TYPE and attribute.type == AttributeProto.INT and attribute.i in HALVES:
            attribute.i = TensorProto.FLOAT


def _cast_at_the_edges(graph: GraphProto) -> None:
    def is_foreign(value: ValueInfoProto) -> bool:
        return dtype_of(value).type.__module__ != "numpy"

    for value in filter(is_foreign, graph.input):
        own = value.type.tensor_type.elem_type
        graph.node.insert(0, helper.make_node("Cast", [f"\1{value.name}"], [value.name], to=own))
        value.name, value.type.tensor_type.elem_type = f"\1{value.name}", TensorProto.FLOAT
    for value in filter(is_foreign, graph.output):
        graph.node.append(helper.make_node("Cast", [value.name], [f"\2{value.name}"], to=TensorProto.FLOAT))
        value.name, value.type.tensor_type.elem_type = f"\2{value.name}", TensorProto.FLOAT


def _spelled_out(node: NodeProto, types: Types) -> list[NodeProto]:
    first, second, third = (f"{''.join(node.output)}\1{step}" for step in range(3))
    if node.op_type == "Sigmoid" and types.get(node.output[0]) in (TensorProto.FLOAT, *HALVES):
        # ONNX Runtime's is off by 1e-7, which is all of a detector's probabilities where there is nothing to detect.
        return [
            helper.make_node("Neg", node.input, [first]),
            helper.make_node("Exp", [first], [second]),
            helper.make_node("Add", [second, _ONE], [third]),
            helper.make_node("Reciprocal", [third], node.output),
        ]
    if node.op_type == "SafeSoftmax":
        return [
            helper.make_node("Softmax", node.input, [first]),
            helper.make_node("IsNaN", [first], [second]),
            helper.make_node("CastLike", [_ZERO, first], [third]),
            helper.make_node("Where", [second, third, first], node.output),
        ]
    make_standard(node)
    return [node]


def replace_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """`nodes` may include the graph's own."""
    holder = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(holder.node)
