"""What an ONNX file holds and what of it would be refused, found without IREE's compiler."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx import TensorProto, ValueInfoProto

from shortrt.compiler.frontends.onnx.importing import import_onnx
from shortrt.compiler.frontends.onnx.reading import all_nodes, read_model
from shortrt.compiler.graph.core import Options
from shortrt.errors import Error
from shortrt.kernels.targets.machine import Machine


def survey(path: Path) -> dict[str, Any]:
    model = read_model(path)
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in all_nodes(model))
    constants = [each.t for node in all_nodes(model) for each in node.attribute if each.HasField("t")]
    weights: dict[str, dict[str, int]] = {}
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type != TensorProto.STRING:
            own = weights.setdefault(_type(tensor.data_type), dict.fromkeys(("tensors", "elements", "nbytes"), 0))
            own["tensors"] += 1
            own["elements"] += (count := math.prod(tensor.dims))
            own["nbytes"] += math.ceil(count * ir.DataType(tensor.data_type).itemsize)
    report = {
        "file": str(path),
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {each.domain or "ai.onnx": each.version for each in model.opset_import},
        "inputs": list(map(_value, model.graph.input)),
        "outputs": list(map(_value, model.graph.output)),
        "operators": dict(operators.most_common()),
        "weights": weights,
        "refused": None,
    }
    del model, constants
    try:
        import_onnx(path, None, Options(machine=Machine(8, 16)))
    except Error as error:
        report["refused"] = str(error)
    return report


def _type(code: int) -> str:
    return "text" if code == TensorProto.STRING else ir.DataType(code).numpy().name


def _value(value: ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim]
    element = (
        _type(tensor.elem_type) if tensor.elem_type else (value.type.WhichOneof("value") or "any").removesuffix("_type")
    )
    return {"name": value.name, "dtype": element, "shape": shape if tensor.HasField("shape") else None}
