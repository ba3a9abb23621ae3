"""The layers that a GPU wants whole. They stay primitives, so that maps and arithmetic still fuse into them."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    OWN,
    Choice,
    Graph,
    constant,
    dims,
    dtype,
    kind,
    label,
    only_user,
    operands,
    rank,
)
from shortrt.compiler.graph.operators.factors import rounded, widened
from shortrt.compiler.graph.operators.shaping import reshape, take_runs
from shortrt.compiler.graph.operators.tensors import as_operand, result_of
from shortrt.compiler.graph.recognition import attention, products
from shortrt.compiler.graph.recognition.layers import Dense, Mixture, Unsuited
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.gpu.attention import LONGEST_BLOCK, PARTS, Softmax, merge

_FEW_QUERIES = 16  # for which the heads alone would leave most of a GPU idle
_SHORT_RUN, _LONGEST_RUN, _MOST_RUNS = 256, 4096, 64  # of keys


def select_layers(graph: Graph) -> None:
    for node in graph.nodes():
        if (layer := attention.mixture(node)) is not None:
            with graph.at(layer.nodes[-1]):
                _attend(graph, layer)
    graph.prune()
    _join_projections(graph)
    graph.prune()


def _attend(graph: Graph, layer: Mixture) -> None:
    scores, values = layer.scores, widened(graph, rounded(graph, layer.values))
    shape, real = dims(layer.result), np.dtype(np.float32)
    run = _run_of_keys(graph, dims(scores)[-2], dims(values)[-2])
    if run is None:
        result = graph.own("Attend", [scores, values], (), real, shape, operator=Softmax(layer.zeros, False))
    else:
        count, softmax = sizes.steps(dims(scores)[-1], run), Softmax(layer.zeros, True)
        runs = graph.own("Attend", [scores, values], [run], real, [count, *shape, PARTS], operator=softmax)
        runs = reshape(graph, runs, [count, length := sizes.product(shape), PARTS])
        kernel = merge(graph.device, as_operand("runs", runs), layer.zeros)
        result = reshape(graph, result_of(graph, kernel, kernel.operands, {"runs": runs}, [length]), shape)
    graph.replace(layer.result, graph.cast(result, dtype(layer.result)))
    others = sorted(set(map(label, layer.nodes)) - {label(graph.cursor)})
    graph.choices[label(graph.cursor)] = Choice(["attention"], "a softmax weighs the rows of a product", others)


def _run_of_keys(graph: Graph, queries: Size, keys: Size) -> Size | None:
    """How many keys a workgroup takes, unless it is sure to take all."""
    assert graph.workgroups
    if isinstance(keys, int) and keys <= 2 * _SHORT_RUN:
        return None
    longest = _LONGEST_RUN if graph.workgroups.limits_steps else sizes.greatest(keys, 1)
    grow_together = {*sizes.symbols_in([keys])} <= {*sizes.symbols_in([queries])}
    are_many = isinstance(queries, int) and queries > _FEW_QUERIES
    if are_many or (grow_together and sizes.likely(keys) <= 2 * sizes.likely(queries)):
        is_too_long = graph.workgroups.limits_steps and not (isinstance(keys, int) and keys <= _LONGEST_RUN)
        return longest if is_too_long else None
    short = sizes.least(sizes.greatest(sizes.steps(keys, _MOST_RUNS), _SHORT_RUN), longest)
    return sizes.steps(sizes.select(sizes.less(_FEW_QUERIES, queries), longest, short), LONGEST_BLOCK) * LONGEST_BLOCK


def _join_projections(graph: Graph) -> None:
    """Dense layers of one tensor whose results are split into heads, as queries, keys and values are, become one."""
    found: dict[tuple[Value, object], list[tuple[Node, Dense]]] = defaultdict(list)
    for node in graph.nodes():
        with suppress(Unsuited):
            layer = products.dense(node) if kind(node) in ("Gemm", "MatMul") else None
            if (
                isinstance(layer, Dense)
                and layer.scale == 1
                and _is_split_into_heads((layer := _with_bias(layer)).result)
            ):
                found[layer.source, node.graph].append((node, layer))
    for siblings in found.values():
        if len(siblings) > 1:
            _join(graph, siblings)


def _with_bias(layer: Dense) -> Dense:
    user, columns = only_user(layer.result), len(layer.weights)
    if layer.bias is None and user is not None and kind(user) == "Add":
        rows = [row for row in map(constant, operands(user)) if row is not None and row.shape == (columns,)]
        return layer._replace(result=user.outputs[0], bias=rows[0]) if rows else layer
    return layer


def _is_split_into_heads(value: Value) -> bool:
    while (user := only_user(value)) is not None and kind(user) in (f"{OWN}.Reshape", "Mul"):
        if kind(user) != "Mul" and dims(user.outputs[0])[-1:] != dims(value)[-1:]:
            return True
        value = user.outputs[0]
    return False


def _join(graph: Graph, siblings: list[tuple[Node, Dense]]) -> None:
    (first, head), layers = siblings[0], [layer for _, layer in siblings]
    element, source = dtype(head.result), operands(first)[0]
    with graph.at(first):
        whole = graph.add("MatMul", source, np.concatenate([layer.weights.T for layer in layers], axis=1))
        if any(layer.bias is not None for layer in layers):
            rows = [np.zeros(len(x.weights)) if x.bias is None else x.bias.ravel() for x in layers]
            whole += np.concatenate([row.astype(element) for row in rows])
    start = 0
    for node, layer in siblings:
        with graph.at(node):
            graph.replace(layer.result, take_runs(graph, whole, {rank(whole) - 1: (start, len(layer.weights), 1)}))
        start += len(layer.weights)
    others = [label(node) for node, _ in siblings[1:]]
    graph.choices[label(first)] = Choice(["product"], "several dense layers read one tensor", others)
