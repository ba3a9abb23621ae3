"""Bringing a model to the form that the passes expect: no functions, and a recent opset."""

import math
from collections.abc import Callable

import onnx
import onnx.inliner
from onnx import ModelProto, helper

from shortrt.compiler.frontends.onnx.reading import all_nodes
from shortrt.errors import CompileError

OPSET = 17  # the rewrites know operators only in their forms from here on
_RUNTIME = "com.microsoft"
_WEIGHT = 1024  # elements. Smaller constants may be shapes or axes, which the converter reads.


def name_standard_domain(model: ModelProto) -> None:
    """Give it its one name, and a version even if the model uses nothing of it."""
    for opset in model.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    if all(opset.domain for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", OPSET))


def name_domains(model: ModelProto) -> None:
    """Name the standard domain, and take out of it what only ONNX Runtime has there."""
    name_standard_domain(model)
    version = next(opset.version for opset in model.opset_import if not opset.domain)
    for node in all_nodes(model):
        if not node.domain and node.op_type.endswith("LayerNormalization") and not onnx.defs.has(node.op_type, version):
            node.domain = _RUNTIME
            if all(opset.domain != _RUNTIME for opset in model.opset_import):
                model.opset_import.append(helper.make_opsetid(_RUNTIME, 1))


def upgrade(model: ModelProto) -> None:
    """Inline the model's own functions and raise its opset to at least `OPSET`."""
    version = next(opset.version for opset in model.opset_import if not opset.domain)
    if version < 9 and any(node.op_type == "Scan" for node in all_nodes(model)):  # the converter drops its batch axis
        raise CompileError(f"A Scan of opset {version} cannot be converted.\nExport the model with opset {OPSET}.")
    try:
        inline_functions(model)
        if version < OPSET:
            _without_weights(model, lambda light: onnx.version_converter.convert_version(light, OPSET))
    except Exception as error:  # native code raises several kinds
        raise CompileError(
            f"The model cannot be brought from opset {version} to {OPSET}: {error}\nExport it with opset {OPSET}."
        ) from None


def inline_functions(model: ModelProto) -> None:
    if model.functions:
        _without_weights(model, onnx.inliner.inline_local_functions)


def _without_weights(model: ModelProto, change: Callable[[ModelProto], ModelProto]) -> None:
    """Change a model's nodes in place, by way of a light copy."""
    graph, changed = model.graph, change(light_copy(model))
    graph.ClearField("node")
    graph.node.extend(changed.graph.node)
    known = {each.name for each in (*graph.initializer, *graph.value_info, *graph.output)}
    graph.initializer.extend(tensor for tensor in changed.graph.initializer if tensor.name not in known)
    graph.value_info.extend(value for value in changed.graph.value_info if value.name not in known)
    del model.opset_import[:], model.functions[:]
    model.opset_import.extend(changed.opset_import)
    model.ir_version = changed.ir_version


def light_copy(model: ModelProto) -> ModelProto:
    """The model with inputs for its weights, which onnx's native code would copy twice and refuse above 2 GiB."""
    graph = model.graph
    weights = {t.name: t for t in graph.initializer if math.prod(t.dims) > _WEIGHT}
    inputs = [
        *graph.input,
        *(helper.make_tensor_value_info(t.name, t.data_type, list(t.dims)) for t in weights.values()),
    ]
    small = [tensor for tensor in graph.initializer if tensor.name not in weights]
    light = helper.make_graph(graph.node, "main", inputs, graph.output, small, value_info=graph.value_info)
    # The converter needs only ranks, and stumbles over the sizes that exporters leave of their example inputs.
    for value in (*light.value_info, *light.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return helper.make_model(
        light, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
