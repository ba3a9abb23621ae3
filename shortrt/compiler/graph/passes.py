"""The order in which a graph is changed.

One pass from inputs to results does most of it, and goes through the bodies of If, Loop and Scan on its way. Each node
is rewritten until it is in a form that IREE gets right, gets the sizes of its results, and is folded if it can be. The
nodes that a rewrite makes are treated in the same way at once. Kernels are chosen afterwards.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, Result, bodies, declare, dims, dtype, is_tensor, kind, label
from shortrt.compiler.graph.folding import fold, fold_constant_node
from shortrt.compiler.graph.inference import BROADCASTING, as_stated, infer, require_whole_axes
from shortrt.compiler.graph.kinds import RANDOM
from shortrt.compiler.graph.operators.assorted import OPERATORS, global_pool, layer_normalization
from shortrt.compiler.graph.operators.bodies import BODIES, settle
from shortrt.compiler.graph.operators.elementary import ELEMENTARY, gelu
from shortrt.compiler.graph.operators.indices import INDEXING, guard_indices
from shortrt.compiler.graph.operators.integers import repair_integers
from shortrt.compiler.graph.operators.padding import pad_operator
from shortrt.compiler.graph.operators.pools import pad_before_windows, round_pools_down
from shortrt.compiler.graph.operators.reductions import ACCUMULATING, REDUCTIONS, fix_axes, widen, widen_halves
from shortrt.compiler.graph.operators.refusals import refuse_miscompiled
from shortrt.compiler.graph.operators.sequences import SEQUENCES
from shortrt.compiler.graph.operators.shaping import SHAPING, reshape
from shortrt.compiler.graph.patterns import simplify
from shortrt.compiler.graph.selection.selector import select_kernels
from shortrt.errors import CompileError
from shortrt.kernels.epilogue import OPERATORS as EPILOGUE_OPERATORS
from shortrt.kernels.machine import Machine

Rewrite = Callable[[Graph, Node], Result]

# These work out the sizes of their results themselves.
_BEFORE_INFERENCE: dict[str, Rewrite] = {
    **SHAPING,
    **SEQUENCES,
    "Constant": fold_constant_node,
    "Pad": pad_operator,
    **dict.fromkeys(REDUCTIONS, fix_axes),
    **dict.fromkeys(("AveragePool", "MaxPool"), round_pools_down),
}
_REPAIRS: list[tuple[Collection[str] | None, Rewrite]] = [
    (None, repair_integers),
    (ACCUMULATING, widen),
    (INDEXING, guard_indices),
    *(((name,), rewrite) for name, rewrite in (OPERATORS | ELEMENTARY).items()),
]
_WITH_KERNELS: list[tuple[Collection[str] | None, Rewrite]] = [
    ({*BROADCASTING, *EPILOGUE_OPERATORS, "Conv", "Exp", "Gemm", "Log", "MatMul", "Reciprocal", "Sqrt"}, widen_halves)
]
# What a kernel does by itself, and IREE does not.
_AFTER_SELECTION: dict[str, Rewrite] = {
    "Gelu": gelu,
    "LayerNormalization": layer_normalization,
    "Transpose": SHAPING["Transpose"],
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"), global_pool),
    **dict.fromkeys(("AveragePool", "Conv", "LpPool", "MaxPool"), pad_before_windows),
}


def prepare(model: ir.Model, simplifies: bool, machine: Machine | None, trusts_stated: bool) -> Graph:
    """Change a model, whose inputs have ranks, into one that `mlir` can convert."""
    graph = Graph(model, partial(_visit, simplifies=simplifies, has_kernels=bool(machine)))
    graph.trusts_stated = trusts_stated
    model.graph.sort()
    _name_sizes(graph)
    settle(graph, model.graph)
    graph.prune()
    if machine:
        select_kernels(graph, machine)
    for node in graph.nodes():
        if rewrite := _AFTER_SELECTION.get(kind(node)):
            _replace(graph, node, _once(graph, node, rewrite))
    graph.prune()
    for node in graph.nodes():
        refuse_miscompiled(node)
        require_whole_axes(graph, node)
    return graph


def _name_sizes(graph: Graph) -> None:
    """Give each dynamic axis of an input a symbol. What the model says of other values is set aside.

    Axes of one name still get a symbol each. ONNX Runtime lets them differ, and published models rely on that.
    """
    for node in graph.nodes():
        for value in node.outputs:
            graph.stated[value.name] = value.type, value.shape
            value.type = value.shape = None
    named: dict[object, sizes.Size] = {}
    for value in graph.model.graph.inputs:
        assert value.shape is not None
        shape = [dim if isinstance(dim, int) else graph.unknown(value, axis) for axis, dim in enumerate(value.shape)]
        for dim, size in zip(value.shape, shape, strict=True):
            if not isinstance(dim, int):
                graph.namesakes[size] = named.setdefault(dim.value or size, size)
        declare(value, dtype(value), shape)


def _visit(graph: Graph, node: Node, simplifies: bool, has_kernels: bool) -> Sequence[Value | None]:
    """What a node's results are in the end."""
    name = kind(node)
    if missing := [value.name for value in node.inputs if value is not None and value.type is None]:
        raise CompileError(
            f"The node {label(node)!r} reads {missing[0]!r}, which nothing before it defines.\n"
            "Check the model with onnx.checker.check_model."
        )
    if name in BODIES:
        return _replace(graph, node, BODIES[name](graph, node))
    if bodies(node):
        raise CompileError(f"IREE has no {name}, which the node {label(node)!r} is.\nExport the model without it.")
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    while len(node.outputs) > 1 and not node.outputs[-1].name:
        node.resize_outputs(len(node.outputs) - 1)
    result: Result = None
    if node.domain != OWN:
        if rewrite := _BEFORE_INFERENCE.get(name):
            result = _once(graph, node, rewrite) if name in REDUCTIONS else rewrite(graph, node)
        if result is None:
            infer(graph, node)
            result = fold(graph, node)
        for names, repair in _WITH_KERNELS + _REPAIRS if has_kernels else _REPAIRS:
            if result is None and (names is None or name in names):
                result = _once(graph, node, repair)
    if result is None and simplifies:
        result = simplify(graph, node)
    return _replace(graph, node, _twin(graph, node) if result is None else result)


def _once(graph: Graph, node: Node, rewrite: Rewrite) -> Result:
    """Apply a rewrite, unless this node is what it made."""
    done = node.meta.get("repairs", ())
    if rewrite in done:
        return None
    node.meta["repairs"] = (*done, rewrite)
    if (result := rewrite(graph, node)) is None:
        node.meta["repairs"] = done
    return result


def _twin(graph: Graph, node: Node) -> Result:
    """The results of an earlier node that computes the same."""
    if kind(node) in RANDOM or kind(node) == "Dropout":
        return None
    options = [ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values()]
    details = node.meta.get("formulas"), str(node.meta.get("details")), *(value.dtype for value in node.outputs)
    shapes = [dims(value) for value in node.outputs] if node.domain == OWN else []
    key = node.graph, kind(node), *node.inputs, *sorted(options), *details, *shapes
    earlier = graph.seen.get(key)
    if earlier is not None and earlier.graph is not None and earlier.inputs == node.inputs:
        return earlier.outputs
    graph.seen[key] = node
    return None


def _replace(graph: Graph, node: Node, result: Result) -> Sequence[Value | None]:
    if result is None:
        return node.outputs
    values = [result] if isinstance(result, Value) else list(result)
    for at, (old, new) in enumerate(zip(node.outputs, values, strict=True)):
        if new is not None:
            if is_tensor(new) and old.type is None:
                values[at] = new = reshape(graph, new, as_stated(graph, old, dims(new)))
            graph.replace(old, new)
    graph.remove(node)
    return values
