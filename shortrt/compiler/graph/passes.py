"""The order in which a graph is changed.

One pass from inputs to results does most of it, and goes through the bodies of If, Loop and Scan on its way. Each node
is rewritten until it is a layer or a primitive, gets the sizes of its results, and is folded if it can be. The
nodes that a rewrite makes are treated in the same way at once. The layers get their kernels afterwards, and
those that get none become primitives.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

import onnx_ir as ir
from onnx_ir import Node, Value

from shortrt.compiler.failures import Refusal
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    OWN,
    Graph,
    Options,
    Result,
    declare,
    dims,
    dtype,
    is_tensor,
    kind,
    label,
    operands,
)
from shortrt.compiler.graph.costs import costs
from shortrt.compiler.graph.folding import fold
from shortrt.compiler.graph.inference import ELEMENTWISE, as_stated, infer
from shortrt.compiler.graph.operators.bodies import BODIES, settle
from shortrt.compiler.graph.operators.decoders import LAYERS, RECORDED
from shortrt.compiler.graph.operators.functions import expand_function
from shortrt.compiler.graph.operators.quantization import pool_levels
from shortrt.compiler.graph.operators.randomness import BITS, draw_bits
from shortrt.compiler.graph.operators.reductions import ACCUMULATING, REDUCTIONS, widen, widen_halves
from shortrt.compiler.graph.operators.refusals import refuse_leftovers
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.operators.table import AFTER_SELECTION, REPAIRS, REPLACEMENTS, Rewrite, is_handled
from shortrt.compiler.graph.selection.decoders import select_decoder_layers
from shortrt.compiler.graph.selection.gpus import select_layers
from shortrt.compiler.graph.selection.selector import select_kernels
from shortrt.errors import CompileError

_BY_KIND: list[tuple[Collection[str] | None, Rewrite]] = [(ACCUMULATING, widen)]
_WITH_KERNELS: list[tuple[Collection[str] | None, Rewrite]] = [
    (ELEMENTWISE, widen_halves),
    (("Conv", "Gemm", "MatMul"), widen),
    (("MaxPool",), pool_levels),
]
_KEEP_SHAPES = ("Cast", "CastLike", "Exp", "Identity", "Log", "Sqrt")


def prepare(model: ir.Model, options: Options, trusts_stated: bool) -> Graph:
    """Change a model, whose inputs have ranks, into kernels and primitives."""
    graph = Graph(model, _visit, options)
    graph.trusts_stated = trusts_stated
    model.graph.sort()
    _name_sizes(graph)
    try:
        settle(graph, model.graph)
    except CompileError:
        if not graph.refusals:  # or else it is likely to follow from one
            raise
    if graph.refusals:
        raise Refusal([node for each in graph.refusals for node in each.nodes])
    graph.prune()
    draw_bits(graph)
    graph.costs = costs(graph)
    select_decoder_layers(graph)
    if options.machine:
        select_kernels(graph, options.machine)
    elif graph.workgroups and not options.by_node:
        select_layers(graph)
    # A rewrite may make nodes that need one of their own.
    while due := [node for node in graph.nodes() if kind(node) in AFTER_SELECTION and not node.meta.get("lowered")]:
        for node in due:
            if node.graph is not None:
                graph.cursor, node.meta["lowered"] = node, True
                _replace(graph, node, _once(graph, node, AFTER_SELECTION[kind(node)]))
        graph.prune()
    for node in graph.nodes():
        refuse_leftovers(node)
    return graph


def _name_sizes(graph: Graph) -> None:
    """Give each dynamic axis of an input a symbol. What the model says of other values is set aside.

    Axes of one name still get a symbol each. ONNX Runtime lets them differ, and published models rely on that.
    """
    for node in graph.nodes():
        for value in node.outputs:
            graph.stated[value.name] = value.type, value.shape
            value.type = value.shape = None
    for node in reversed(list(graph.nodes())):
        if kind(node) in _KEEP_SHAPES and (source := operands(node)[0]).producer():
            (element, own), after = graph.stated[source.name], graph.stated[node.outputs[0].name][1]
            graph.stated[source.name] = element, after if own is None else own
    named: dict[object, sizes.Size] = {}
    for value in graph.model.graph.inputs:
        assert value.shape is not None
        shape = [dim if isinstance(dim, int) else graph.unknown(value, axis) for axis, dim in enumerate(value.shape)]
        for dim, size in zip(value.shape, shape, strict=True):
            if not isinstance(dim, int):
                graph.namesakes[size] = named.setdefault(dim.value or size, size)
        declare(value, dtype(value), shape)


def _visit(graph: Graph, node: Node) -> Sequence[Value | None]:
    """What a node's results are in the end. After a refusal the pass goes on where it can, to find any others."""
    is_source = "source" not in node.meta
    if missing := [value.name for value in node.inputs if value is not None and value.type is None]:
        if graph.refusals and is_source:
            return node.outputs
        raise CompileError(
            f"The node {label(node)!r} reads {missing[0]!r}, which nothing before it defines.\n"
            "Check the model with onnx.checker.check_model."
        )
    try:
        return _replace(graph, node, _rewritten(graph, node))
    except Refusal as refusal:
        if not is_source:
            raise
        graph.refusals.append(refusal)
        with suppress(CompileError):
            infer(graph, node)
        return node.outputs


def _rewritten(graph: Graph, node: Node) -> Result:
    if (name := kind(node)) in BODIES:
        return BODIES[name](graph, node)
    if node.domain == RECORDED:
        return LAYERS[node.op_type](graph, node)
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    while len(node.outputs) > 1 and not node.outputs[-1].name:
        node.resize_outputs(len(node.outputs) - 1)
    result: Result = None
    if node.domain != OWN:
        if rewrite := REPLACEMENTS.get(name) if is_handled(name) else expand_function:
            result = _once(graph, node, rewrite) if name in REDUCTIONS else rewrite(graph, node)
        if result is None:
            infer(graph, node)
            result = fold(graph, node)
        own: list[tuple[Collection[str] | None, Rewrite]] = [(None, REPAIRS[name])] if name in REPAIRS else []
        for names, repair in _WITH_KERNELS * bool(graph.machine) + _BY_KIND + own:
            if result is None and (names is None or name in names):
                result = _once(graph, node, repair)
    if result is None and graph.options.simplifies:
        from shortrt.compiler.graph.patterns import simplify  # whose library is slow to import

        result = simplify(graph, node)
    return _twin(graph, node) if result is None else result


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
    if kind(node) in (BITS, f"{OWN}.Kernel", f"{OWN}.Empty"):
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
