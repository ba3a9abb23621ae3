"""From an ONNX file to MLIR bytecode. Importing this module imports neither onnx nor the compiler."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shortrt.compiler.recipes import Recipe
from shortrt.errors import require


class Imported(NamedTuple):
    """A module whose one public function is `main`, with the model's own names for its values."""

    mlir: bytes
    input_names: list[str]
    output_names: list[str]


def source_files(path: Path) -> list[Path]:
    """The model's file, then every file that holds external data of it."""
    return [path]


def import_onnx(source: Path | bytes, shapes: Mapping[str, Sequence[int]] | None, recipe: Recipe) -> Imported:
    """Read a model, fix the shapes of its inputs, rewrite it as `recipe` says and convert it."""
    onnx = require("onnx", "onnx")
    from iree.compiler import ir
    from iree.compiler.extras import onnx_importer

    model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, (shapes or {}).get(value.name, ()), strict=False):
            dim.dim_value = size
    if model.opset_import[0].version < 17:
        model = onnx.version_converter.convert_version(model, 17)
    if "simplify" in recipe.rewrites:
        model = require("onnxslim", "onnx").slim(model)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(ir.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    stream = io.BytesIO()
    module.write_bytecode(stream)
    return Imported(stream.getvalue(), list(info.main_graph.input_map), [v.name for v in model.graph.output])
