"""What ONNX Runtime tells of a model, and the changes to it that a session can ask for."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from shortrt.compiler.frontends.onnx.reading import parse_model
from shortrt.dtypes import Array

_INTEGER_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_MOVING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Gather", "ArrayFeatureExtractor")
_METADATA = ("producer_name", "domain", "doc_string", "model_version")


class Argument(NamedTuple):
    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None] | None  # None if even the rank is unknown


class Description(NamedTuple):
    inputs: list[Argument]
    overridable: list[Argument]  # the inputs that have an initializer
    outputs: list[Argument]
    labels: dict[str, Array]  # for each output of text, what the program's integers stand for
    columns: dict[str, list[Any]]  # for each output of a ZipMap, its keys
    metadata: dict[str, Any]


def describe(source: Path | bytes) -> Description:
    graph = (model := parse_model(source)).graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs, outputs = list(map(_argument, graph.input)), list(map(_argument, graph.output))
    metadata = {key: getattr(model, key) for key in _METADATA}
    metadata |= {"graph_name": graph.name, "graph_description": graph.doc_string}
    metadata["custom_metadata_map"] = {each.key: each.value for each in model.metadata_props}
    return Description(
        [each for each in inputs if each.name not in weights],
        [each for each in inputs if each.name in weights and model.ir_version >= 4],
        outputs,
        _number_labels(graph),
        {node.output[0]: _class_labels(node) for node in graph.node if node.op_type == "ZipMap"},
        metadata,
    )


def changed(
    source: Path | bytes, overridden: Collection[str], ranks: Mapping[str, int], sizes: Mapping[str, int]
) -> ModelProto:
    """With integers for its labels, without some initializers, and with ranks for inputs and sizes for named axes."""
    graph = (model := ModelProto.FromString(source) if isinstance(source, bytes) else onnx.load(source)).graph
    _number_labels(graph)
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in overridden:
            del graph.initializer[at]
    for value in graph.input:
        tensor = value.type.tensor_type
        if value.name in ranks:
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, [None] * ranks[value.name]))
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return model


def _argument(value: ValueInfoProto) -> Argument:
    tensor = value.type.tensor_type
    shape = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in tensor.shape.dim
    ]
    return Argument(value.name, _spelled(value.type), shape if tensor.HasField("shape") else None)


def _spelled(kind: TypeProto) -> str:
    def element(number: int) -> str:
        return str(TensorProto.DataType.Name(number)).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def _class_labels(node: NodeProto) -> list[Any]:
    (attribute,) = (
        each for each in node.attribute if each.name.startswith("classlabels") and (each.strings or each.ints)
    )
    return [each.decode() for each in attribute.strings] or list(attribute.ints)


def _number_labels(graph: GraphProto) -> dict[str, Array]:
    """Replace text that is only picked and passed on by its place in its list. Gives the list for each such output.

    If the model does anything else with text it stays as it is, and is refused for that.
    """
    constants = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.STRING]
    lists = {tensor.name: numpy_helper.to_array(tensor).astype(object).ravel() for tensor in constants}
    changing = []
    for node in graph.node:
        is_cast = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == TensorProto.STRING
        if node.op_type in _INTEGER_LABELS and isinstance((labels := _class_labels(node))[0], str):
            lists[node.output[0]] = np.array(labels, object)
            changing.append(node)
        elif (node.op_type in _MOVING or is_cast) and node.input[0] in lists:
            lists[node.output[0]] = lists[node.input[0]]
            changing += [node] * is_cast
        elif lists.keys() & set(node.input):
            return {}
    for tensor in constants:
        tensor.CopyFrom(numpy_helper.from_array(np.arange(len(lists[tensor.name])).reshape(tensor.dims), tensor.name))
    for node in changing:
        kept = [each for each in node.attribute if not each.name.startswith("classlabels")]
        if node.op_type == "Cast":
            kept = [helper.make_attribute("to", TensorProto.INT64)]
        else:
            kept.append(helper.make_attribute(_INTEGER_LABELS[node.op_type], range(len(lists[node.output[0]]))))
        node.CopyFrom(
            NodeProto(
                input=node.input,
                output=node.output,
                name=node.name,
                op_type=node.op_type,
                domain=node.domain,
                attribute=kept,
            )
        )
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.name in lists:
            value.type.tensor_type.elem_type = TensorProto.INT64
    return {value.name: lists[value.name] for value in graph.output if value.name in lists}


def dtype_of(number: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(number)
