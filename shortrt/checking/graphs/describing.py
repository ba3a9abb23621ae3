"""What a graph shows of its inputs and outputs."""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from shortrt.checking.description import NARROW_TOLERANCE, TOLERANCE, Description, NoReference, Output, Role
from shortrt.checking.graphs.flow import HALVES, Types, downstream, upstream
from shortrt.compiler.frontends.onnx.reading import all_nodes, subgraphs
from shortrt.compiler.frontends.sources import Port
from shortrt.compiler.graph.kinds import RANDOM
from shortrt.dtypes import TO_HAL, DType

_LOOKUPS = ("Gather", "GatherBlockQuantized")
_INDEXED = (*_LOOKUPS, "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND", "MaxUnpool")
_KEEP_ELEMENTS = (
    "Cast", "Expand", "Flatten", "FromStart", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
_KEEP_SHAPE = ("Cast", "DequantizeLinear", "Identity")
# By operator, the first operand from which on all are sizes, counts or places.
_SIZED = {
    **dict.fromkeys(("ConstantOfShape", "Range", "HannWindow", "HammingWindow", "BlackmanWindow"), 0),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Upsample", "Slice", "Split", "Tile", "TopK", "OneHot"), 1),
    **dict.fromkeys(("Pad", "Squeeze", "Unsqueeze", "AffineGrid", "CenterCropPad", "Col2Im", "DFT"), 1),
}


def describe(model: ModelProto, types: Types) -> Description:
    graph, nodes = model.graph, list(all_nodes(model))
    if foreign := [dtype for dtype in map(dtype_of, (*graph.input, *graph.output)) if dtype not in TO_HAL]:
        raise NoReference(f"no array holds {foreign[0]}")
    indices = upstream(graph, (node.input[1] for node in nodes if node.op_type in _INDEXED))
    sizes = upstream(graph, (name for node in nodes for name in _sizes_read(node, types)))
    tables = _table_lengths(model)
    roles = [Role(tables.get(value.name, 0), value.name in indices, value.name in sizes) for value in graph.input]

    narrow = {name for name, element in types.items() if element in HALVES}
    narrow = downstream(graph, narrow, through_shapes=False)
    random = downstream(graph, (name for node in graph.node if _is_random(node, model) for name in node.output))
    outputs = [
        Output(value.name, NARROW_TOLERANCE if value.name in narrow else TOLERANCE, value.name in random)
        for value in graph.output
    ]
    return Description(list(map(_port, graph.input)), roles, outputs, any(node.op_type == "Loop" for node in nodes))


def dtype_of(value: ValueInfoProto) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def _port(value: ValueInfoProto) -> Port:
    axes = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or f"axis {at} of {value.name}"
        for at, dim in enumerate(value.type.tensor_type.shape.dim)
    ]
    return Port(value.name, dtype_of(value), axes)


def _sizes_read(node: NodeProto, types: Types) -> Iterator[str]:
    if node.op_type in _SIZED:
        yield from node.input[_SIZED[node.op_type] :]
    elif node.op_type == "Loop":
        yield node.input[0]
    elif "Attention" in node.op_type or node.op_type in ("GRU", "LSTM", "RNN", "RotaryEmbedding", "ReverseSequence"):
        integers = (helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in ("int32", "int64"))
        wanted = set(integers)
        yield from (name for name in node.input if types.get(name) in wanted)


def _is_random(node: NodeProto, model: ModelProto) -> bool:
    if node.op_type == "Dropout" and any(node.input[2:]):
        flags = [tensor for tensor in model.graph.initializer if tensor.name == node.input[2]]
        flags += [each.attribute[0].t for each in model.graph.node if _is_constant(each, node.input[2])]
        return not flags or bool(numpy_helper.to_array(flags[0]))
    return node.op_type in RANDOM or any(_is_random(each, model) for body in subgraphs(node) for each in body.node)


def _is_constant(node: NodeProto, name: str) -> bool:
    return node.op_type == "Constant" and node.output[0] == name and node.attribute[0].HasField("t")


def _table_lengths(model: ModelProto) -> dict[str, int]:
    """For the inputs that are looked up in a table of known length, as token ids are, the length of the shortest."""
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}
    shapes |= {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    sources, lengths = {value.name: value.name for value in model.graph.input}, dict[str, int]()
    for node in model.graph.node:
        if node.output and _is_constant(node, node.output[0]):
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        if node.op_type in _KEEP_SHAPE and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        if node.op_type in _KEEP_ELEMENTS and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        if node.op_type in _LOOKUPS and node.input[0] in shapes and (name := sources.get(node.input[1])):
            axis = next((each.i for each in node.attribute if each.name in ("axis", "gather_axis")), 0)
            if length := shapes[node.input[0]][axis]:
                lengths[name] = min(length, lengths.get(name, length))
    return lengths
