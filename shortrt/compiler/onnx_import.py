"""From an ONNX file to MLIR bytecode. Importing this module imports neither onnx nor the compiler."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shortrt.compiler.jobs import RecipeFailed
from shortrt.compiler.onnx_external import source_files
from shortrt.compiler.recipes import Recipe
from shortrt.errors import ArgumentError, Error, require

__all__ = ["Imported", "import_onnx", "source_files"]


class Imported(NamedTuple):
    """A module whose one public function is `main`, with the model's own names for its values."""

    mlir: bytes
    input_names: list[str]
    output_names: list[str]


def import_onnx(
    source: Path | bytes, shapes: Mapping[str, Sequence[int]] | None, recipe: Recipe, backend: str = "cpu"
) -> Imported:
    """Read a model, fix the shapes of its inputs, rewrite it as `recipe` says and convert it."""
    require("onnx", "onnx")
    try:
        return _import(source, shapes or {}, recipe, backend)
    except Error:
        raise
    except Exception as error:  # on a malformed graph, onnx and IREE's importer raise nearly anything
        name = "The source" if isinstance(source, bytes) else source
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise RecipeFailed(f"{name} cannot be imported ({reason}).\nCheck it with onnx.checker.check_model.") from None


def _import(source: Path | bytes, shapes: Mapping[str, Sequence[int]], recipe: Recipe, backend: str) -> Imported:
    from shortrt.compiler import onnx_preparing as preparing
    from shortrt.compiler.onnx_graph import Graph
    from shortrt.compiler.onnx_indices import guard_indices
    from shortrt.compiler.onnx_integers import repair_integers
    from shortrt.compiler.onnx_lowering import lower_to_kernels
    from shortrt.compiler.onnx_mlir import to_mlir
    from shortrt.compiler.onnx_padding import crop_by_slices, pad_before_max_pools, round_pools_down
    from shortrt.compiler.onnx_reading import fix_shapes, read_model
    from shortrt.compiler.onnx_refusals import refuse_miscompiled
    from shortrt.compiler.onnx_rewrites import split_by_slices, tidy, widening_products

    model = read_model(source)
    sound = bool(shapes) and preparing.find_conflict(model) is None
    stated = preparing.stated_shapes(model)
    fix_shapes(model, shapes)
    preparing.forget_sizes(model)
    preparing.upgrade(model)
    if split_by_slices(graph := Graph(model)) | round_pools_down(graph):
        model = graph.to_model()
    if recipe.simplify:
        model = preparing.simplify(model)
    if sound and (conflict := preparing.find_conflict(model)):
        raise ArgumentError(f"shapes: the model cannot take {dict(shapes)}.\nONNX says: {conflict}")
    preparing.infer_types(model)
    preparing.complete_shapes(model, stated)

    graph = Graph(model)
    refuse_miscompiled(graph)
    repair_integers(graph)
    guard_indices(graph)
    crop_by_slices(graph)
    if recipe.simplify:
        tidy(graph)
    if recipe.machine:
        graph = Graph(graph.to_model())
        lower_to_kernels(graph, recipe.machine)
    kernels, graph = graph.kernels, Graph(graph.to_model())
    pad_before_max_pools(graph)
    unfused = widening_products(graph) if backend == "vulkan" else ()
    mlir = to_mlir(graph.to_model(), kernels, unfused)
    return Imported(mlir, [value.name for value in model.graph.input], graph.outputs)
