"""Running PyTorch's ONNX exporter with our translations and decompositions in place of its own."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from shortrt.compiler.frontends.frameworks.pytorch.operators.assertions import assert_conditions, return_conditions
from shortrt.compiler.frontends.frameworks.pytorch.operators.attention import ATTENTION
from shortrt.compiler.frontends.frameworks.pytorch.operators.bounds import BOUNDS, ONE_HOT, mark_bounds
from shortrt.compiler.frontends.frameworks.pytorch.operators.decompositions import DECOMPOSITIONS
from shortrt.compiler.frontends.frameworks.pytorch.operators.elementwise import ELEMENTWISE
from shortrt.compiler.frontends.frameworks.pytorch.operators.encoder_layers import ENCODER_LAYERS
from shortrt.compiler.frontends.frameworks.pytorch.operators.indexing import INDEXING
from shortrt.compiler.frontends.frameworks.pytorch.operators.pools import POOLS
from shortrt.compiler.frontends.frameworks.pytorch.operators.random_integers import RANDOM_INTEGERS
from shortrt.compiler.frontends.frameworks.pytorch.operators.resizing import RESIZING
from shortrt.compiler.frontends.frameworks.pytorch.operators.running import RUNNING
from shortrt.compiler.frontends.frameworks.pytorch.operators.scatters import SCATTERS
from shortrt.compiler.frontends.frameworks.pytorch.operators.sizes import SIZES, keep_sizes_exact
from shortrt.compiler.frontends.frameworks.pytorch.operators.special import EARLY, SPECIAL
from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table

# These write ONNX, once types are promoted. Those write other operators of PyTorch, before that.
_TRANSLATED = ATTENTION | BOUNDS | ELEMENTWISE | INDEXING | POOLS | RESIZING | RUNNING | SIZES
_DECOMPOSED = DECOMPOSITIONS | ENCODER_LAYERS | ONE_HOT | RANDOM_INTEGERS | SCATTERS | SPECIAL
_NARROW = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}
# Operators whose last two operands have one type.
_OF_ONE_TYPE = {"Add", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Sub", "Where"}


def to_onnx(program: Any, names: Sequence[str]) -> ir.Model:
    program = _prepared(program)
    try:
        model, conditions = _export(program, names)
    except torch.onnx.OnnxExporterError:  # it takes some operators in only one form
        core = torch.export.default_decompositions().materialize()
        model, conditions = _export(
            _decompose(program, {key: core[key] for key in core.keys() - _TRANSLATED.keys()}), names
        )
    model = passes.InlinePass()(model).model
    _type_literals(model)
    _narrow_results(model, program)
    tidy = passes.RemoveUnusedNodesPass(), passes.OutputFixPass(), passes.NameFixPass()
    model = ir.passes.Sequential(*tidy)(model).model
    assert_conditions(model, conditions)
    return model


def _prepared(program: Any) -> Any:
    """A copy, with the changes for which a table of decompositions comes too late."""
    prepared = copy.copy(program)
    prepared._graph_module = copy.deepcopy(program.graph_module)
    for module in prepared.graph_module.modules():
        mark_bounds(module.graph)
        for node in module.graph.nodes:
            node.target = EARLY.get(node.target, node.target)
        module.recompile()
    return prepared


def _type_literals(model: ir.Model) -> None:
    """Beside a value whose type it has not noted, the exporter makes a Python number an int64 or a float32."""
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _OF_ONE_TYPE or len(node.inputs) < 2:
            continue
        last = len(node.inputs) - 1
        for at, beside in ((last, last - 1), (last - 1, last)):
            literal, other = node.inputs[at], node.inputs[beside]
            if other and other.dtype is None and _is_literal(literal) and not _is_literal(other):
                cast = ir.node("CastLike", [literal, other])
                node.prepend(cast)
                node.replace_input_with(at, cast.outputs[0])


def _narrow_results(model: ir.Model, program: Any) -> None:
    """Where the exporter has computed a result of 16 bits in float32, it leaves it so."""
    nodes = {node.name: node for node in program.graph.nodes}
    results = [nodes[name].meta["val"] for name in program.graph_signature.user_outputs if name in nodes]
    for at, result in enumerate(results):  # the model's conditions follow these
        value = model.graph.outputs[at]
        if (wanted := _NARROW.get(getattr(result, "dtype", None))) and value.dtype != wanted:
            model.graph.append(cast := ir.node("Cast", [value], {"to": wanted}))
            cast.outputs[0].dtype, cast.outputs[0].shape = wanted, value.shape
            model.graph.outputs[at] = cast.outputs[0]


def _is_literal(value: Any) -> bool:
    return value.producer() is not None and value.producer().op_type == "Constant"


def _export(program: Any, names: Sequence[str]) -> tuple[ir.Model, list[str]]:
    """The model, and the text of the conditions that are its last results."""
    conditions: list[str] = []

    def decomposed(table: Table) -> Any:
        result = _decompose(program, table)
        conditions[:] = return_conditions(result)
        return result

    # The exporter decomposes what it cannot translate, and that may bring up an operator of ours. So ours join its
    # table, for which it has no argument. That also saves tracing the program once more.
    joined = copy.copy(program)
    joined.run_decompositions = decomposed
    # Its optimiser changes values: it takes x + 1e-8 for x, and a scatter that adds for one that overwrites.
    exported = torch.onnx.export(
        joined, input_names=names, custom_translation_table=_TRANSLATED, optimize=False, verbose=False
    )
    return exported.model, conditions


def _decompose(program: Any, table: Table) -> Any:
    result = program.run_decompositions(table | _DECOMPOSED)
    for module in result.graph_module.modules():
        keep_sizes_exact(module.graph)
    return result
