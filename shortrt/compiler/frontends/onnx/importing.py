"""From an ONNX file to MLIR bytecode. Importing this module imports neither onnx nor the compiler."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shortrt.compiler import contracts
from shortrt.compiler.failures import RecipeFailed
from shortrt.errors import ArgumentError, CompileError, Error, require
from shortrt.kernels.targets.machine import Machine


class Imported(NamedTuple):
    """A module whose one public function is `main`, with the model's own names for its values."""

    mlir: bytes
    input_names: list[str]
    output_names: list[str]
    kernels: dict[str, int]  # how many of each
    origins: Mapping[str, Any]  # the `layers` with their kernels, and the `costs` of the source nodes
    contract: contracts.Contract | None  # of a framework's program
    state: list[Any]  # its first values
    is_random: bool  # `main` then has two more inputs, as `draw_bits` makes them


def import_onnx(
    source: Path | bytes,
    shapes: Mapping[str, Sequence[int]] | None,
    simplify: bool,
    machine: Machine | None,
    converts: bool = True,
) -> Imported:
    """Read a model, fix the shapes of its inputs, rewrite it and convert it. With a `machine` it gets kernels."""
    require("onnxscript", "onnx")
    try:
        return _import(source, shapes or {}, simplify, machine, converts)
    except (Error, MemoryError):
        raise
    except Exception as error:  # on a malformed graph, onnx and IREE's importer raise nearly anything
        name = "The source" if isinstance(source, bytes) else source
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise RecipeFailed(f"{name} cannot be imported ({reason}).\nCheck it with onnx.checker.check_model.") from None


def _import(
    source: Path | bytes, shapes: Mapping[str, Sequence[int]], simplify: bool, machine: Machine | None, converts: bool
) -> Imported:
    import numpy as np
    import onnx_ir as ir
    from onnx import numpy_helper

    from shortrt.compiler.frontends.onnx.reading import fix_shapes, has_fixed_inputs, read_model
    from shortrt.compiler.frontends.onnx.screening import screen
    from shortrt.compiler.frontends.onnx.upgrading import name_domains, upgrade
    from shortrt.compiler.graph.core import Conflict
    from shortrt.compiler.graph.passes import prepare

    proto = read_model(source)
    name_domains(proto)
    screen(proto)
    trusts_stated = has_fixed_inputs(proto)
    names = [[value.name for value in side] for side in (proto.graph.input, proto.graph.output)]
    contract = next(
        (contracts.Contract(*json.loads(p.value)) for p in proto.metadata_props if p.key == contracts.KEY), None
    )
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    state = [numpy_helper.to_array(weights[name]) for name in contract.state] if contract else []
    names = [names[0][: len(names[0]) - len(state)], contract.outputs] if contract else names
    fix_shapes(proto, shapes)
    upgrade(proto)
    model = ir.from_proto(proto)
    input_count = len(model.graph.inputs)
    del proto, weights  # each weight is copied as it becomes a constant
    try:
        with np.errstate(all="ignore"):
            graph = prepare(model, simplify, machine, trusts_stated)
    except Conflict as conflict:
        if shapes:
            raise ArgumentError(f"shapes: the model cannot take {dict(shapes)}.\nWith those, {conflict}.") from None
        raise CompileError(f"The model cannot run: {conflict}.\nCheck it with onnx.checker.check_model.") from None
    layers = [
        {"node": node, **choice._asdict()}
        for node in graph.costs | graph.choices
        if (choice := graph.choices.get(node))
    ]
    mlir, kernels = b"", dict[str, int]()
    if converts:
        from shortrt.compiler.graph.mlir import to_mlir

        mlir, kernels = to_mlir(graph)
    origins, is_random = {"layers": layers, "costs": graph.costs}, len(model.graph.inputs) > input_count
    return Imported(mlir, names[0], names[1], kernels, origins, contract, state, is_random)
