"""Random ensembles of decision trees against ONNX Runtime, many in one model."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import shortrt as srt

from onnx_support import reference

pytestmark = pytest.mark.needs_compiler
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
FEATURES = [-np.inf, -1, -0.0, 0, 0.5, 1, 2, 3, np.inf, np.nan]
THRESHOLDS = [-1, 0, 0, 0.5, 1, 1, 2, 3, 1e-45, -1e-45, np.inf, np.nan]
TREES = 3


def grown(random):
    """The attributes of some trees' nodes, and the tree and the id of each leaf."""
    rows, leaves = [], []

    def grow(tree, ids, depth):
        own, place = next(ids), len(rows)
        rows.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
        if depth == 0 or random.random() < 0.2:
            leaves.append((tree, own))
        else:
            test = str(random.choice(MODES)), int(random.integers(3)), float(random.choice(THRESHOLDS))
            children = grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
            rows[place] = tree, own, *test, *children, int(random.integers(2))
        return own

    for tree in range(TREES):
        grow(tree, itertools.count(), 3)
    names = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names.append("missing_value_tracks_true")
    return {f"nodes_{name}": column for name, column in zip(names, zip(*rows, strict=True), strict=True)}, leaves


def voting(random, prefix, targets, lowest):
    """`targets(tree)` gives those of a leaf. The weights are sixteenths, so that sums are exact and tie."""
    nodes, leaves = grown(random)
    votes = [(*leaf, int(to), random.integers(lowest, 6) / 16) for leaf in leaves for to in targets(leaf[0])]
    names = "treeids", "nodeids", "ids", "weights"
    return nodes | {f"{prefix}_{name}": column for name, column in zip(names, zip(*votes, strict=True), strict=True)}


def with_base(random, count):
    return {"base_values": (random.integers(-3, 4, count) / 16).tolist()} if count else {}


def classifier(random, classes, voters, lowest, bases, after):
    targets = {
        "first": lambda tree: [0],  # as for two classes from XGBoost, LightGBM and scikit-learn
        "second": lambda tree: [1],
        "all": lambda tree: range(classes),
        "by tree": lambda tree: [tree % classes],
        "one": lambda tree: [random.integers(classes)],
        "some": lambda tree: [0] if tree == 0 else np.flatnonzero(random.random(classes) < 0.3),
    }[voters]
    options = voting(random, "class", targets, lowest) | with_base(random, bases)
    return "TreeEnsembleClassifier", options | {"classlabels_int64s": [3, 7, 9, 4][:classes], "post_transform": after}


def regressor(random, count, aggregate, has_base, after):
    options = voting(random, "target", lambda tree: random.integers(count, size=random.integers(tree == 0, 3)), -5)
    options |= with_base(random, count * has_base)
    return "TreeEnsembleRegressor", options | {
        "n_targets": count,
        "aggregate_function": aggregate,
        "post_transform": after,
    }


def ensemble(random, count, aggregate, after):
    """The newer operator. Each tree is a root with two tests below it, which may ask for members of a set."""
    inner, modes = np.arange(3 * TREES), random.integers(7, size=3 * TREES)
    is_last = (inner % 3 > 0).astype(int)
    sets = [[*random.choice([0, 1, 2, 3, 0.5], 2, replace=False), np.nan] for mode in modes if mode == 6]
    options = {
        "nodes_modes": numpy_helper.from_array(modes.astype(np.uint8)),
        "nodes_featureids": random.integers(3, size=len(inner)),
        "nodes_splits": numpy_helper.from_array(random.choice(np.float32(THRESHOLDS), len(inner))),
        "nodes_missing_value_tracks_true": random.integers(2, size=len(inner)),
        "nodes_truenodeids": np.where(is_last, 2 * inner, inner + 1),
        "nodes_falsenodeids": np.where(is_last, 2 * inner + 1, inner + 2),
        "nodes_trueleafs": is_last,
        "nodes_falseleafs": is_last,
        "leaf_targetids": random.integers(count, size=2 * len(inner)),
        "leaf_weights": numpy_helper.from_array(np.float32(random.integers(-5, 6, 2 * len(inner)) / 16)),
        "tree_roots": inner[::3],
        "aggregate_function": AGGREGATES.index(aggregate),
        "post_transform": TRANSFORMS.index(after),
        "n_targets": count,
    }
    members = {"membership_values": numpy_helper.from_array(np.float32(sets).ravel())} if sets else {}
    return "TreeEnsemble", options | members


def model_of(cases, element=np.float32, version=3):
    nodes = []
    for at, (operator, options) in enumerate(cases):
        results = [f"label{at}"] * ("Classifier" in operator) + [f"scores{at}"]
        nodes.append(helper.make_node(operator, ["x"], results, domain="ai.onnx.ml", **options))
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(element)), [1000, 3])
    outputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64 if "label" in name else onnx.TensorProto.FLOAT, None)
        for node in nodes
        for name in node.output
    ]
    graph = helper.make_graph(nodes, "trees", [x], outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("ai.onnx.ml", version)])


def assert_all_agree(cases, device, element=np.float32, version=3):
    """On every combination of the features' values."""
    model, x = model_of(cases, element, version), np.array(list(itertools.product(FEATURES, repeat=3)), element)
    results = srt.loads(model.SerializeToString(), device, check=False)(x)
    expected = reference(model.SerializeToString()).run(None, {"x": x})
    faults = [
        f"{value.name}: {found}"
        for value, ours, theirs in zip(model.graph.output, results, expected, strict=True)
        if not (found := srt.compare(ours, theirs, rtol=1e-4, atol=1e-4))
    ]
    assert not faults, "\n".join(faults)


CLASSIFIERS = [
    (2, "first", 0, 1, "LOGISTIC"),  # one-sided leaves
    (2, "first", 0, 0, "NONE"),
    (2, "first", -5, 0, "LOGISTIC"),
    (2, "first", -5, 1, "SOFTMAX"),
    (2, "first", -5, 2, "LOGISTIC"),
    (2, "second", 0, 1, "SOFTMAX_ZERO"),
    (2, "all", 0, 2, "SOFTMAX"),
    (2, "all", 0, 0, "PROBIT"),
    (2, "one", -5, 0, "LOGISTIC"),
    (2, "some", -5, 2, "NONE"),
    (4, "one", -5, 0, "NONE"),  # classes without votes
    (4, "by tree", -5, 0, "SOFTMAX"),
    (4, "some", -5, 4, "SOFTMAX_ZERO"),
    (1, "first", -5, 1, "LOGISTIC"),
]


def test_classifiers_and_regressors():
    random = np.random.default_rng(0)
    cases = [classifier(random, *case) for case in CLASSIFIERS]
    cases += [regressor(random, 3, name, at % 2, TRANSFORMS[at]) for at, name in enumerate(AGGREGATES)]
    cases += [regressor(random, 1, "MIN", True, "LOGISTIC"), regressor(random, 1, "SUM", False, "PROBIT")]
    assert_all_agree(cases, "local-task")


def test_doubles_are_walked_without_the_kernel():
    random = np.random.default_rng(1)
    cases = [classifier(random, *CLASSIFIERS[0]), regressor(random, 2, "MAX", True, "NONE")]
    assert_all_agree(cases, "local-task", np.float64)


def test_ensembles_with_sets():
    random = np.random.default_rng(2)
    cases = [ensemble(random, 1 + at % 3, name, TRANSFORMS[at]) for at, name in enumerate(AGGREGATES)]
    assert_all_agree(cases, "local-task", version=5)


def test_scores_that_onnx_runtime_leaves_undefined_are_refused():
    random = np.random.default_rng(3)
    cases = [(2, "first", 0, 0, "PROBIT"), (2, "some", 0, 1, "NONE"), (4, "all", 0, 1, "NONE")]
    with pytest.raises(srt.CompileError, match=r"(?s)post_transform=PROBIT.*either of two classes.*1 base_values"):
        srt.loads(model_of([classifier(random, *case) for case in cases]).SerializeToString())


def test_many_trees_with_one_kind_of_test(device, monkeypatch):
    monkeypatch.setitem(globals(), "TREES", 19)
    monkeypatch.setitem(globals(), "THRESHOLDS", [-1, 0, 0.5, 1, 2, np.inf])
    random, cases = np.random.default_rng(0), []
    for mode, missing in itertools.product(MODES, (0, 1)):
        operator, options = regressor(random, 1, "SUM", False, "NONE")
        options["nodes_modes"] = [each if each == "LEAF" else mode for each in options["nodes_modes"]]
        options["nodes_missing_value_tracks_true"] = [missing] * len(options["nodes_modes"])
        cases.append((operator, options))
    assert_all_agree(cases, device)
