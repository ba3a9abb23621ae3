"""Reading an ONNX model, checking that it is one, and fixing the shapes of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, numpy_helper

from shortrt.compiler.frontends.onnx.weights import is_mapped, is_worth_mapping, locate, parse_lightly, read_in
from shortrt.errors import ArgumentError, CompileError

# Exporters give these names to sizes that have nothing to do with one another.
_PLACEHOLDERS = {"", "?", "*", "-1", "none", "dynamic", "unk", "unknown"}


def parse_model(source: Path | bytes) -> ModelProto:
    """As its file has it, but without reading large weights."""
    name = "The source" if isinstance(source, bytes) else str(source)
    try:
        model: ModelProto = ModelProto.FromString(source) if isinstance(source, bytes) else parse_lightly(source)
    except OSError as error:
        raise CompileError(f"Cannot read {name}: {error.strerror}.") from None
    except Exception:  # protobuf's DecodeError
        model = ModelProto()
    if not model.graph.output or not model.opset_import:
        raise CompileError(f"{name} is not an ONNX model, or not the whole of one.\nDownload or export it again.")
    return model


def read_model(source: Path | bytes) -> ModelProto:
    """The model with only those inputs that a caller has to give. Its large weights may be mapped: see `weights`."""
    model = parse_model(source)
    for at, tensor in enumerate(all_tensors(model)):  # The main graph's weights come first.
        if is_mapped(tensor):
            if isinstance(source, bytes):
                raise CompileError("The model keeps its weights in other files.\nGive its path instead of its bytes.")
            locate(tensor, source)
            if at >= len(model.graph.initializer) or not is_worth_mapping(tensor):
                read_in(tensor)

    _fill_in_sparse_tensors(model)
    for node in all_nodes(model):
        if node.domain == "ai.onnx":
            node.domain = ""

    # Old exporters list every weight among the inputs.
    weights = {tensor.name for tensor in model.graph.initializer}
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in weights:
            del model.graph.input[index]
    model.ir_version = max(model.ir_version, 4)
    _drop_zip_maps(model.graph)
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or (dim.HasField("dim_param") and dim.dim_param.lower() in _PLACEHOLDERS):
                dim.Clear()
    return model


def _drop_zip_maps(graph: GraphProto) -> None:
    """A final ZipMap only labels the columns of an array, which is given as it is."""
    results = {value.name: value for value in graph.output}
    for node in graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and node.output[0] in results:
            node.domain, node.op_type = "", "Identity"
            node.ClearField("attribute")
            results[node.output[0]].type.CopyFrom(onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The bodies of an If, a Loop or a Scan."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """A model's nodes, with those in bodies and in its functions."""

    def within(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            yield node
            for graph in subgraphs(node):
                yield from within(graph.node)

    for holder in (model.graph, *model.functions):
        yield from within(holder.node)


def all_graphs(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    sparse = []
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for node in all_nodes(model):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            sparse += [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _fill_in_sparse_tensors(model: ModelProto) -> None:
    def dense(sparse: SparseTensorProto) -> TensorProto:
        values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        array = np.zeros(sparse.dims, values.dtype)
        array.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), array.shape)] = values
        return numpy_helper.from_array(array, sparse.values.name)

    for graph in all_graphs(model):
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))


def has_fixed_inputs(model: ModelProto) -> bool:
    tensors = [value.type.tensor_type for value in model.graph.input]
    return all(t.HasField("shape") and all(dim.HasField("dim_value") for dim in t.shape.dim) for t in tensors)


def fix_shapes(model: ModelProto, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give inputs the sizes asked for. A size that the model names, such as `batch`, is fixed in every input."""
    inputs = {value.name: value for value in model.graph.input}
    named: dict[str, tuple[int, str]] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            listed = ", ".join(f"{value.name!r} {_spell(value)}" for value in inputs.values())
            raise ArgumentError(f"shapes: the model has no input {name!r}.\nIts inputs are {listed or 'none'}.")
        tensor = inputs[name].type.tensor_type
        if tensor.HasField("shape"):
            dims = tensor.shape.dim
            if len(dims) != len(shape) or any(
                dim.HasField("dim_value") and dim.dim_value != size for dim, size in zip(dims, shape, strict=True)
            ):
                raise ArgumentError(
                    f"shapes: input {name!r} must be {_spell(inputs[name])}, but got {list(shape)}.\n"
                    "Give one size for each axis, and keep those that the model fixes."
                )
            for dim, size in zip(dims, shape, strict=True):
                other_size, other = named.setdefault(dim.dim_param, (size, name))
                if dim.dim_param and other_size != size:
                    raise ArgumentError(
                        f"shapes: {dim.dim_param!r} is {other_size} in input {other!r}, but {size} in {name!r}.\n"
                        "The model gives these axes one name, so give them one size."
                    )
        inputs[name].type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, list(shape)))

    for value in inputs.values():
        if not value.type.tensor_type.HasField("shape"):
            raise CompileError(
                f"The model does not say how many axes its input {value.name!r} has.\n"
                f"Give its shape, as in: shapes={{{value.name!r}: (1, 128)}}"
            )
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param and dim.dim_param in named:
                dim.dim_value = named[dim.dim_param][0]


def _spell(value: ValueInfoProto) -> str:
    dims = value.type.tensor_type.shape.dim
    return f"[{', '.join(str(d.dim_value) if d.HasField('dim_value') else d.dim_param or '?' for d in dims)}]"
