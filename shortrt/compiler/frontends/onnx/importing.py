"""From an ONNX file to a graph of layers and primitives. Importing this module does not import onnx."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shortrt.compiler import contracts
from shortrt.compiler.failures import RecipeFailed
from shortrt.errors import ArgumentError, CompileError, Error, require

if TYPE_CHECKING:
    from shortrt.compiler.graph.core import Graph, Options


def import_onnx(
    source: Path | bytes, shapes: Mapping[str, Sequence[int]] | None, options: "Options"
) -> tuple["Graph", contracts.Interface]:
    """Read a model, fix the shapes of its inputs, and rewrite it."""
    require("onnxscript", "onnx")
    try:
        return _import(source, shapes or {}, options)
    except (Error, MemoryError):
        raise
    except Exception as error:  # on a malformed graph, onnx raises nearly anything
        name = "The source" if isinstance(source, bytes) else source
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise RecipeFailed(f"{name} cannot be imported ({reason}).\nCheck it with onnx.checker.check_model.") from None


def _import(
    source: Path | bytes, shapes: Mapping[str, Sequence[int]], options: "Options"
) -> tuple["Graph", contracts.Interface]:
    import numpy as np
    import onnx_ir as ir

    from shortrt.compiler.frontends.onnx.reading import fix_shapes, has_fixed_inputs, read_model
    from shortrt.compiler.frontends.onnx.screening import screen
    from shortrt.compiler.frontends.onnx.upgrading import name_domains, upgrade
    from shortrt.compiler.frontends.onnx.weights import is_mapped, mapped_array
    from shortrt.compiler.graph.core import Conflict, constant
    from shortrt.compiler.graph.passes import prepare

    proto = read_model(source)
    name_domains(proto)
    screen(proto)
    trusts_stated = has_fixed_inputs(proto)
    names = [[value.name for value in side] for side in (proto.graph.input, proto.graph.output)]
    contract = next(
        (contracts.Contract(*json.loads(p.value)) for p in proto.metadata_props if p.key == contracts.KEY), None
    )
    names = [names[0][: len(names[0]) - len(contract.state)], contract.outputs] if contract else names
    fix_shapes(proto, shapes)
    upgrade(proto)
    mapped = {tensor.name: mapped_array(tensor) for tensor in proto.graph.initializer if is_mapped(tensor)}
    model = ir.from_proto(proto)
    for name, array in mapped.items():
        model.graph.initializers[name].const_value = ir.tensor(array)
    state = [constant(model.graph.initializers[name]) for name in contract.state] if contract else []
    input_count = len(model.graph.inputs)
    del proto  # Each other weight is copied as it becomes a constant
    try:
        with np.errstate(all="ignore"):
            graph = prepare(model, options, trusts_stated)
    except Conflict as conflict:
        if shapes:
            raise ArgumentError(f"shapes: the model cannot take {dict(shapes)}.\nWith those, {conflict}.") from None
        raise CompileError(f"The model cannot run: {conflict}.\nCheck it with onnx.checker.check_model.") from None
    written, structure = (contract.written, contract.structure) if contract else ([], "")
    is_random = len(model.graph.inputs) > input_count
    return graph, contracts.Interface(names[0], names[1], written, state, is_random, structure)
