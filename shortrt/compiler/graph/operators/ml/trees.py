"""Ensembles of decision trees."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, refusal
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.ml.scores import best, both_classes, either, features, one_or_many, table
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import expand
from shortrt.compiler.graph.operators.tensors import pick, run_kernel, take
from shortrt.dtypes import Array
from shortrt.kernels.trees import leaves

# A bit for each case in which a test holds: less than the threshold, equal, greater, and NaN. The order is that of
# TreeEnsemble's numbers.
_TESTS = {"LEQ": 0b11, "LT": 0b1, "GTE": 0b110, "GT": 0b100, "EQ": 0b10, "NEQ": 0b1101, "MEMBER": 0b10, "LEAF": 0}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


class _Forest(NamedTuple):
    """The nodes of all trees in one table, in which a leaf leads to itself."""

    tests: Array  # 16 times the feature, plus the bits of `_TESTS`
    thresholds: Array
    children: Array  # [node, whether the test holds]
    roots: Array
    weights: tuple[Array, Array, Array]  # at which leaf, for which target, how much


def _tests(options: dict[str, Any], cases: Array) -> Array:
    missing = table(options, "nodes_missing_value_tracks_true", [0]).astype(np.int64)
    tests: Array = np.where(cases, table(options, "nodes_featureids") * 16 + (cases | missing << 3), 0)
    return tests


def _by_ids(options: dict[str, Any], prefix: str) -> _Forest:
    trees, ids = table(options, "nodes_treeids"), table(options, "nodes_nodeids")
    order = np.argsort(keys := trees << 32 | ids)

    def find(owners: Array, wanted: Array) -> Array:
        places: Array = order[np.searchsorted(keys, owners << 32 | wanted, sorter=order) % len(keys)]
        return places

    cases = np.array([_TESTS[mode.removeprefix("BRANCH_")] for mode in options["nodes_modes"]])
    sides = [find(trees, table(options, f"nodes_{side}nodeids")) for side in ("false", "true")]
    children = np.where(cases, sides, np.arange(len(ids))).T
    at = find(table(options, f"{prefix}_treeids"), table(options, f"{prefix}_nodeids"))
    weights = at, table(options, f"{prefix}_ids"), table(options, f"{prefix}_weights")
    return _Forest(
        _tests(options, cases),
        table(options, "nodes_values"),
        children,
        np.unique(trees, return_index=True)[1],
        weights,
    )


def _by_places(options: dict[str, Any]) -> _Forest:
    modes, ends = table(options, "nodes_modes"), table(options, "leaf_weights")
    count, at = len(modes), len(modes) + np.arange(len(ends))
    sides = [
        table(options, f"nodes_{side}nodeids") + count * table(options, f"nodes_{side}leafs")
        for side in ("false", "true")
    ]
    tests = [*_tests(options, np.array(list(_TESTS.values()))[modes]), *[0] * len(ends)]
    thresholds, children = (
        [*table(options, "nodes_splits"), *[0] * len(ends)],
        [*np.transpose(sides).tolist(), *np.stack([at, at], 1).tolist()],
    )
    members = iter(table(options, "membership_values").tolist())
    for node in np.flatnonzero(modes == list(_TESTS).index("MEMBER")).tolist():  # a chain of tests for equality
        thresholds[node] = value = next(members)
        while value == value and (value := next(members, np.nan)) == value:
            tests.append(tests[node]), thresholds.append(value), children.append(list(children[node]))  # type: ignore[func-returns-value]
            children[node][0] = len(tests) - 1
    weights = at, table(options, "leaf_targetids"), ends
    return _Forest(np.array(tests), np.array(thresholds), np.array(children), table(options, "tree_roots"), weights)


def _walk(graph: Graph, x: Value, forest: _Forest) -> Value:
    """[sample, tree]: the leaves."""
    add, (tests, thresholds, children, roots, _), shape = graph.add, forest, [dims(x)[0], len(forest.roots)]
    graph.require(sizes.less(int(tests.max()) // 16, dims(x)[1]), "a tree tests a feature that is not there")
    depths, level, owners = np.zeros(len(roots), np.int64), roots, np.arange(len(roots))
    while (inner := children[level, 0] != level).any():
        depths[np.unique(owners[inner])] += 1
        level, owners = np.unique([children[level[inner]].ravel(), owners[inner].repeat(2)], axis=1)
        if depths.max() > len(tests):
            raise refusal(graph.cursor, "whose nodes form a circle", "Export the model again.")
    if graph.machine and dtype(x) == np.float32:
        nodes = np.column_stack([tests, thresholds.astype(np.float32).view(np.int32), children])
        return run_kernel(graph, leaves, shape, x, nodes, roots, depths)

    def step(_: Value, at: Value) -> list[Value]:
        value = add("GatherElements", x, take(graph, graph.constant(tests // 16), at), axis=1)
        threshold = take(graph, graph.constant(thresholds, dtype(x)), at)
        case = graph.cast(add("GreaterOrEqual", value, threshold), np.int32) + graph.cast(
            add("Greater", value, threshold), np.int32
        )
        following = np.take_along_axis(children, tests[:, None] >> np.arange(4) & 1, 1).ravel()
        return [take(graph, graph.constant(following, np.int32), at * 4 + add("Where", add("IsNaN", value), 3, case))]

    return loop(graph, int(depths.max()), [expand(graph, graph.constant(roots, np.int32), shape)], step)[0]


def _scores(graph: Graph, x: Value, forest: _Forest, targets: int, combine: str) -> Value:
    x = features(graph, x, np.float64 if dtype(x) == np.float64 else np.float32)
    (at, target, weight), start = forest.weights, {"MIN": np.inf, "MAX": -np.inf}.get(combine, 0)
    values = np.full((len(forest.tests), targets), start, dtype(x))
    {"MIN": np.minimum, "MAX": np.maximum}.get(combine, np.add).at(values, (at, target), weight)
    operator = {"MIN": "ReduceMin", "MAX": "ReduceMax", "AVERAGE": "ReduceMean"}.get(combine, "ReduceSum")
    scores = reduce(graph, operator, take(graph, graph.constant(values), _walk(graph, x, forest)), (1,), 0)
    return graph.add("Where", graph.add("Equal", scores, start), 0, scores) if start else scores


def _ensemble(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    combine = ("AVERAGE", "SUM", "MIN", "MAX")[options.get("aggregate_function", 1)]
    scores = _scores(graph, x, _by_places(options), options["n_targets"], combine)
    return graph.cast(one_or_many(graph, scores, _TRANSFORMS[options.get("post_transform", 0)]), dtype(x))


def _regressor(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    scores = _scores(
        graph, x, _by_ids(options, "target"), options["n_targets"], options.get("aggregate_function", "SUM")
    )
    scores = graph.cast(scores + table(options, "base_values", [0]), np.float32)
    return one_or_many(graph, scores, options.get("post_transform", "NONE"))


def _classifier(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    forest, labels, after = (
        _by_ids(options, "class"),
        options["classlabels_int64s"],
        options.get("post_transform", "NONE"),
    )
    base, (_, targets, weights) = table(options, "base_values", [0]), forest.weights
    scores = graph.cast(_scores(graph, x, forest, len(labels), "SUM") + base, np.float32)
    if len(labels) > 2:
        return best(graph, labels, scores), one_or_many(graph, scores, after)
    single, is_probability = len(labels) == 2 and len(set(targets.tolist())) == 1, weights.min() >= 0
    score = graph.add("Unsqueeze", pick(graph, scores, 1, int(targets.max())), [1])
    label = either(graph, labels if single else (), score, 0.5 if single and is_probability else 0)
    if single and not targets.any() and len(base) == 1:
        return label, both_classes(graph, score, after, is_probability)
    if len(base) == 2:
        raise refusal(node, "for two classes with two base values", "Export it with one score, or with three classes.")
    return label, one_or_many(graph, scores, after)


TREES: dict[str, Callable[[Graph, Node], Result]] = {
    "TreeEnsemble": _ensemble,
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": _regressor,
}
