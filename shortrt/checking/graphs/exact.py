"""Making a graph as exact as ONNX Runtime can compute it, so that a build is measured by its distance from that."""

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from shortrt.checking.graphs.describing import dtype_of
from shortrt.checking.graphs.flow import HALVES, Types
from shortrt.compiler.frontends.onnx.reading import all_graphs, all_nodes, all_tensors

_NAME_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
_ONE = "\1one"


def make_exact(model: ModelProto, types: Types) -> None:
    """`types` are those from before. Afterwards, inputs and outputs of a type that NumPy lacks are float32."""
    _widen(model)
    _cast_at_the_edges(model.graph)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":  # which lets MatMulNBits round its activations to 8 bits
                attribute.i = 0
    for graph in reversed(all_graphs(model)):
        _spell_out_sigmoids(graph, types)
    model.graph.initializer.append(numpy_helper.from_array(np.array(1, np.float32), _ONE))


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


def _spell_out_sigmoids(graph: GraphProto, types: Types) -> None:
    """ONNX Runtime's is off by 1e-7, which is all of a detector's probabilities where there is nothing to detect."""

    def spelled(node: NodeProto) -> list[NodeProto]:
        if node.op_type != "Sigmoid" or types.get(node.output[0]) not in (TensorProto.FLOAT, *HALVES):
            return [node]
        negated, power, total = (f"{node.output[0]}\1{step}" for step in range(3))
        return [
            helper.make_node("Neg", node.input, [negated]),
            helper.make_node("Exp", [negated], [power]),
            helper.make_node("Add", [power, _ONE], [total]),
            helper.make_node("Reciprocal", [total], node.output),
        ]

    replace_nodes(graph, [each for node in graph.node for each in spelled(node)])


def replace_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """`nodes` may include the graph's own."""
    holder = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(holder.node)
