"""Bringing a model to the form that the rewrites and IREE's importer expect: a recent opset, every value typed."""

import logging
import math
from collections.abc import Callable

import onnx
import onnx.inliner
from onnx import ModelProto, ValueInfoProto, helper

from shortrt.errors import CompileError, require

OPSET = 17  # IREE's importer knows few operators in their older forms
_WEIGHT = 1024  # elements. Smaller constants may be shapes or axes, which shape inference reads.


def _light_copy(model: ModelProto) -> ModelProto:
    """The model with inputs for its weights, which onnx's native code would copy twice and refuse above 2 GiB."""
    graph = model.graph
    weights = {t.name: t for t in graph.initializer if math.prod(t.dims) > _WEIGHT}
    inputs = [
        *graph.input,
        *(helper.make_tensor_value_info(t.name, t.data_type, list(t.dims)) for t in weights.values()),
    ]
    small = [tensor for tensor in graph.initializer if tensor.name not in weights]
    light = helper.make_graph(graph.node, "main", inputs, graph.output, small, value_info=graph.value_info)
    return helper.make_model(
        light, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )


def _without_weights(model: ModelProto, change: Callable[[ModelProto], ModelProto]) -> None:
    """Change a model in place, by way of a light copy."""
    graph, changed = model.graph, change(_light_copy(model))
    for field in ("node", "output", "value_info"):
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(changed.graph, field))
    known = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in changed.graph.initializer if tensor.name not in known)
    del model.opset_import[:], model.functions[:]
    model.opset_import.extend(changed.opset_import)
    model.ir_version = changed.ir_version


def upgrade(model: ModelProto) -> None:
    """Inline the model's own functions and raise its opset to at least `OPSET`."""
    for opset in model.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    version = next((opset.version for opset in model.opset_import if not opset.domain), OPSET)
    try:
        if model.functions:
            _without_weights(model, onnx.inliner.inline_local_functions)
        if version < OPSET:
            _without_weights(model, lambda light: onnx.version_converter.convert_version(light, OPSET))
    except Exception as error:  # native code raises several kinds
        raise CompileError(
            f"The model cannot be brought from opset {version} to {OPSET}: {error}\nExport it with opset {OPSET}."
        ) from None


def infer_types(model: ModelProto) -> None:
    """Work out the type of every value, as far as ONNX can, keeping what is known already."""
    _without_weights(model, lambda light: onnx.shape_inference.infer_shapes(light, data_prop=True))


def find_conflict(model: ModelProto, with_stated_sizes: bool = False) -> str | None:
    """What ONNX finds wrong with the operands of the model's operators, by default going by its inputs alone."""
    light = _light_copy(model)
    if not with_stated_sizes:
        forget_sizes(light)
    try:
        onnx.shape_inference.infer_shapes(light, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return str(error).strip().splitlines()[0]
    return None


def forget_sizes(model: ModelProto) -> None:
    """Keep only the ranks of results: exporters leave the sizes of their example inputs there."""
    for value in (*model.graph.value_info, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def stated_shapes(model: ModelProto) -> dict[str, list[int]]:
    """The fixed shapes that a model gives its results. They count only if its inputs are fixed too."""

    def fixed(value: ValueInfoProto) -> bool:
        tensor = value.type.tensor_type
        return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)

    graph = model.graph
    results = filter(fixed, (*graph.value_info, *graph.output)) if all(map(fixed, graph.input)) else ()
    return {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in results}


def complete_shapes(model: ModelProto, stated: dict[str, list[int]]) -> None:
    """Take the model's word for sizes that depend on values, unless it is wrong about any that do not."""
    values = [value for value in (*model.graph.value_info, *model.graph.output) if value.name in stated]
    found = [(value.type.tensor_type.shape.dim, stated[value.name]) for value in values]
    pairs = [pair for dims, sizes in found if len(dims) == len(sizes) for pair in zip(dims, sizes, strict=True)]
    unknown = [(dim, size) for dim, size in pairs if not dim.HasField("dim_value")]
    if unknown and all(dim.dim_value == size for dim, size in pairs if dim.HasField("dim_value")):
        for dim, size in unknown:
            dim.dim_value = size
        infer_types(model)


def simplify(model: ModelProto) -> ModelProto:
    """Fold constants and shape arithmetic, and merge batch normalisations into convolutions."""
    onnxslim = require("onnxslim", "onnx")
    inputs = list(model.graph.input)
    try:
        # A Gemm would put reshapes between a product and the operators that could be fused with it.
        slim: ModelProto = onnxslim.slim(model, skip_fusion_patterns=["FusionGemm"])
    except Exception as error:  # it is an optimisation, and the model is sound without it
        logging.getLogger("shortrt").warning("The ONNX graph could not be simplified: %r", error)
        return model
    if "Inferred shape and existing shape differ" in (find_conflict(slim, with_stated_sizes=True) or ""):
        forget_sizes(model)  # onnxslim infers shapes its own way, and may have folded a wrong one into the graph
        return model
    # onnxslim drops the inputs that nothing reads, but callers still pass them.
    del slim.graph.input[:]
    slim.graph.input.extend(inputs)
    return slim
