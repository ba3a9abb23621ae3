"""Ensembles of decision trees. ONNX leaves much about them open, and there the rules are ONNX Runtime's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, operands, refusal
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.ml.scores import best, either, features, one_or_many, table, transformed
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.shaping import expand, split
from shortrt.compiler.graph.operators.tensors import run_kernel, take
from shortrt.dtypes import Array, DType
from shortrt.kernels.layers.trees import leaves

# A bit for each case in which a test holds: less than the threshold, equal, greater, and NaN. The order is that of
# TreeEnsemble's numbers.
_TESTS = {"LEQ": 0b11, "LT": 0b1, "GTE": 0b110, "GT": 0b100, "EQ": 0b10, "NEQ": 0b1101, "MEMBER": 0b10, "LEAF": 0}
# By TreeEnsemble's numbers as ONNX Runtime reads them. ONNX's text has the second and the third the other way round.
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")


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


def _ordinary_tests(forest: _Forest, element: DType) -> tuple[Array, Array]:
    """The same tests with zero for each threshold that is NaN, or so small that a device would flush it to zero."""
    with np.errstate(over="ignore"):
        tests, thresholds = forest.tests, forest.thresholds.astype(element)
    less, greater = tests & 1, tests >> 2 & 1
    is_nan, is_tiny = np.isnan(thresholds), (thresholds != 0) & (np.abs(thresholds) < np.finfo(element).tiny)
    at_zero = np.where(thresholds > 0, less, greater)
    tests = np.where(is_tiny, tests & ~0b10 | at_zero << 1, tests)
    tests = np.where(is_nan, tests & ~0b111 | (less & greater) * 0b111, tests)  # of NaN only "not equal" holds
    return tests, np.where(is_nan | is_tiny, 0, thresholds)


def _walk(graph: Graph, x: Value, forest: _Forest) -> Value:
    """[sample, tree]: the leaves."""
    x = features(graph, x, np.float64 if dtype(x) == np.float64 else np.float32)
    add, children, roots, shape = graph.add, forest.children, forest.roots, [dims(x)[0], len(forest.roots)]
    tests, thresholds = _ordinary_tests(forest, dtype(x))
    graph.require(sizes.less(int(tests.max()) // 16, dims(x)[1]), "a tree tests a feature that is not there")
    depths, level, owners = np.zeros(len(roots), np.int64), roots, np.arange(len(roots))
    while (inner := children[level, 0] != level).any():
        depths[np.unique(owners[inner])] += 1
        level, owners = np.unique([children[level[inner]].ravel(), owners[inner].repeat(2)], axis=1)
        if depths.max() > len(tests):
            raise refusal(graph.cursor, "whose nodes form a circle", "Export the model again.")
    if graph.machine and dtype(x) == np.float32:
        nodes = np.column_stack([tests, thresholds.view(np.int32), children])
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


def _scores(graph: Graph, x: Value, reached: Value, forest: _Forest, targets: int, combine: str) -> Value:
    """[sample, target], from the leaves that were reached. A target without a vote has 0."""
    (at, target, weight), start = forest.weights, {"MIN": np.inf, "MAX": -np.inf}.get(combine, 0)
    values = np.full((len(forest.tests), targets), start, np.float64 if dtype(x) == np.float64 else np.float32)
    if targets == 1:  # then a leaf has one number: its first vote, or else what stands in place of its threshold
        voting, first = np.unique(at, return_index=True)
        values[:, 0] = forest.thresholds
        values[voting, 0] = weight[first]
    else:
        {"MIN": np.minimum, "MAX": np.maximum}.get(combine, np.add).at(values, (at, target), weight)
    operator = {"MIN": "ReduceMin", "MAX": "ReduceMax", "AVERAGE": "ReduceMean"}.get(combine, "ReduceSum")
    scores = reduce(graph, operator, take(graph, graph.constant(values), reached), (1,), 0)
    return graph.add("Where", graph.add("Equal", scores, start), 0, scores) if start else scores


def _base_values(node: Node, *counts: int) -> Array:
    base = table(attributes(node), "base_values")
    if len(base) not in (0, *counts):
        raise refusal(node, f"with {len(base)} base_values", f"Export it with {counts[-1]}, or with none.")
    return base


def _ensemble(graph: Graph, node: Node) -> Result:
    (x,), options = operands(node), attributes(node)
    forest, combine = _by_places(options), ("AVERAGE", "SUM", "MIN", "MAX")[options.get("aggregate_function", 1)]
    scores = _scores(graph, x, _walk(graph, x, forest), forest, options["n_targets"], combine)
    return graph.cast(one_or_many(graph, scores, _TRANSFORMS[options.get("post_transform", 0)]), dtype(x))


class _Votes(NamedTuple):
    """What the trees say of each class, or of each target of a regressor."""

    scores: Value  # [sample, class]
    given: Value  # [sample or 1, class]: whether any tree voted for it
    certain: Array  # [class]: whether every sample gets a vote for it
    possible: Array  # [class]: whether any may


def _votes(graph: Graph, node: Node, forest: _Forest, classes: int, combine: str = "SUM") -> _Votes:
    (x,), (at, target, _) = operands(node), forest.weights
    reached = _walk(graph, x, forest)
    votes = np.zeros((len(forest.tests), classes), bool)
    votes[at, target] = True

    # A class is certain of a vote if all the leaves of one tree have one for it.
    is_leaf = forest.children[:, 0] == np.arange(len(votes))
    owners = np.unique(table(attributes(node), "nodes_treeids"), return_inverse=True)[1]
    unanimous = np.ones((len(forest.roots), classes), bool)
    np.logical_and.at(unanimous, owners[is_leaf], votes[is_leaf])
    certain, possible = np.asarray(unanimous.any(0)), votes[is_leaf].any(0)
    if np.array_equal(certain, possible):
        given = graph.constant(certain[None])
    else:
        counts = reduce(graph, "ReduceSum", take(graph, graph.constant(votes, np.float32), reached), (1,), 0)
        given = graph.add("Greater", counts, 0)
    return _Votes(_scores(graph, x, reached, forest, classes, combine), given, certain, possible)


def _regressor(graph: Graph, node: Node) -> Result:
    options = attributes(node)
    targets, base = options["n_targets"], _base_values(node, options["n_targets"])
    votes = _votes(graph, node, _by_ids(options, "target"), targets, options.get("aggregate_function", "SUM"))
    scores = votes.scores + base if len(base) else votes.scores
    if len(base) and targets > 1 and not votes.certain.all():  # a target without a vote gets no base value either
        scores = graph.add("Where", votes.given, scores, 0)
    return one_or_many(graph, graph.cast(scores, np.float32), options.get("post_transform", "NONE"))


def _classifier(graph: Graph, node: Node) -> Result:
    options = attributes(node)
    forest, labels = _by_ids(options, "class"), options["classlabels_int64s"]
    votes = _votes(graph, node, forest, len(labels))
    if len(labels) == 2:
        return _two_classes(graph, node, forest, votes)
    base = _base_values(node, len(labels))
    scores = votes.scores + base if len(base) else votes.scores
    if len(labels) == 1:
        label = either(graph, (0, 1), scores, 0)
    else:  # a base value counts as a vote, and a class without one is not chosen
        label = best(graph, labels, scores if len(base) else graph.add("Where", votes.given, scores, -np.inf))
    return label, one_or_many(graph, graph.cast(scores, np.float32), options.get("post_transform", "NONE"))


def _two_classes(graph: Graph, node: Node, forest: _Forest, votes: _Votes) -> Result:
    """Converters give the second class's score as votes for the first, and none for the second. Other cases differ."""
    add, options, base = graph.add, attributes(node), _base_values(node, 1, 2)
    after, (_, targets, weights) = options.get("post_transform", "NONE"), forest.weights
    is_single = len(np.unique(targets)) == 1
    is_probability = is_single and bool(weights.min() >= 0)
    if len(base) < 2 and not votes.certain[1]:
        _refuse_undefined_score(node, after, len(base) == 1 and not is_single)

    first, second = split(graph, votes.scores, 1, [1, 1])
    has_first, has_second = split(graph, votes.given, 1, [1, 1])
    if len(base) == 2:  # which sets the votes for the second class aside
        second = add("Where", has_second, first + base[1], 0)
        first = add("Where", has_second, -second, first + base[0])
    elif len(base) == 1:
        first = first + base[0]
    first = add("Where", has_first, first, 0)
    labels = options["classlabels_int64s"] if is_single else (0, 1)
    label = either(graph, labels, add("Where", has_second, second, first), 0.5 if is_probability else 0)

    first, second = graph.cast(first, np.float32), graph.cast(second, np.float32)
    from_both = transformed(graph, add("Concat", first, second, axis=1), after)
    if len(base) == 2 or votes.certain[1]:
        return label, from_both
    if after == "LOGISTIC":
        from_one = add("Sigmoid", add("Concat", -first, first, axis=1))
    else:
        from_one = add("Concat", 1 - first if is_probability else -first, first, axis=1)
    return label, add("Where", has_second, from_both, from_one) if votes.possible[1] else from_one


def _refuse_undefined_score(node: Node, after: str, is_mixed: bool) -> None:
    """Where a sample has no vote for the second class, ONNX Runtime then leaves that score unwritten."""
    remedy = "Export it with votes for both classes at every leaf."
    if after == "PROBIT":
        raise refusal(node, "with post_transform=PROBIT and one score for two classes", remedy)
    if is_mixed:
        raise refusal(node, "with one of base_values and votes for either of two classes", remedy)


TREES: dict[str, Callable[[Graph, Node], Result]] = {
    "TreeEnsemble": _ensemble,
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": _regressor,
}
