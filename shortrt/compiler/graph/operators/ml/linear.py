"""Linear models and support vector machines."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import Graph, Result, attributes, dims, operands
from shortrt.compiler.graph.operators.bodies import loop
from shortrt.compiler.graph.operators.ml.scores import best, both_classes, either, features, one_or_many
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.tensors import arange, full, new_axis, take


def _linear(graph: Graph, node: Node) -> Result:
    options, x = attributes(node), features(graph, operands(node)[0])
    labels, bias, after = (
        options.get("classlabels_ints"),
        options.get("intercepts"),
        options.get("post_transform", "NONE"),
    )
    count = options.get("targets", 1) if labels is None else len(bias or labels)
    scores = graph.add("MatMul", x, np.float32(options["coefficients"]).reshape(count, -1).T) + (bias or 0)
    if labels is None:
        return one_or_many(graph, scores, after)
    if count > 1:
        return best(graph, labels, scores), one_or_many(graph, scores, after)
    both = both_classes(graph, scores, after, True) if len(labels) == 2 else one_or_many(graph, scores, after)
    return either(graph, labels, scores, 0), both


def _similarities(graph: Graph, x: Value, options: dict[str, Any], count: int) -> Value:
    """Each sample's with each support vector."""
    vectors, name = np.float32(options["support_vectors"]).reshape(count, -1), options.get("kernel_type", "LINEAR")
    gamma, offset, degree = options.get("kernel_params") or (0, 0, 0)
    if name == "RBF":  # as differences, since a product would cancel
        apart = new_axis(graph, x, 1) - vectors
        return graph.add("Exp", reduce(graph, "ReduceSum", apart * apart, (2,), 0) * -gamma)
    products = graph.add("MatMul", x, vectors.T)
    if name == "LINEAR":
        return products
    return (
        graph.add("Pow", products * gamma + offset, degree)
        if name == "POLY"
        else graph.add("Tanh", products * gamma + offset)
    )


def _svm_regressor(graph: Graph, node: Node) -> Result:
    options, x = attributes(node), features(graph, operands(node)[0])
    x = _similarities(graph, x, options, options["n_supports"]) if options.get("n_supports") else x
    y = graph.add("MatMul", x, np.float32(options["coefficients"]).reshape(-1, 1)) + options["rho"][0]
    return (
        graph.add("Where", graph.add("Greater", y, 0), graph.constant(1, np.float32), -1)
        if options.get("one_class")
        else y
    )


def _svm_classifier(graph: Graph, node: Node) -> Result:
    add, options, x = graph.add, attributes(node), features(graph, operands(node)[0])
    labels, after, counts = (
        options["classlabels_ints"],
        options.get("post_transform", "NONE"),
        options.get("vectors_per_class", ()),
    )
    given = np.array(options["coefficients"], np.float32)
    if not sum(counts):
        scores = add("MatMul", x, given.reshape(len(labels), -1).T) + options["rho"][0]
        label = best(graph, labels, scores)
        if len(labels) == 2:  # ONNX Runtime gives the second class whenever the better score is high enough
            top = reduce(graph, "ReduceMax", scores, (1,), 0)
            label = add(
                "Where",
                add("GreaterOrEqual", top, 0.5) if given.min() >= 0 else add("Greater", top, 0),
                np.int64(labels[1]),
                label,
            )
        return label, one_or_many(graph, scores, after)
    # Each pair of classes has a score, from the vectors of those two, and votes for one of them.
    pairs, owners = list(itertools.combinations(range(len(labels)), 2)), np.repeat(np.arange(len(labels)), counts)
    given, (first, second) = (
        given.reshape(len(labels) - 1, -1),
        np.eye(len(labels), dtype=np.float32)[np.transpose(pairs)],
    )
    weights = np.stack([given[j - 1] * (owners == i) + given[i] * (owners == j) for i, j in pairs], 1)
    scores = add("MatMul", _similarities(graph, x, options, len(owners)), weights) + options["rho"]
    label = best(
        graph, labels, add("MatMul", graph.cast(add("Greater", scores, 0), np.float32), first - second) + second.sum(0)
    )
    if options.get("prob_a"):
        wins = add("Clip", add("Sigmoid", -(scores * options["prob_a"] + options["prob_b"])), 1e-7, 1 - 1e-7)
        places = np.full((len(labels), len(labels)), 2 * len(pairs))
        for at, (i, j) in enumerate(pairs):
            places[i, j], places[j, i] = at, len(pairs) + at
        wins = add("Concat", wins, 1 - wins, full(graph, [dims(x)[0], 1], 0, np.float32), axis=1)
        scores = _coupled(graph, take(graph, wins, graph.constant(places), 1))
    elif len(labels) == 2:
        return label, both_classes(graph, scores, after, after != "NONE")
    return label, one_or_many(graph, scores, after)


def _coupled(graph: Graph, wins: Value) -> Value:
    """The probabilities of classes, from wins[sample, i, j] of each over each, by the iteration of Wu, Lin and Weng."""
    add, (samples, count, _) = graph.add, dims(wins)
    losses = add("Transpose", wins, perm=[0, 2, 1])
    diagonal = reduce(graph, "ReduceSum", losses * losses, (2,), 0)
    matrix = new_axis(graph, diagonal, 2) * np.eye(count) - wins * losses

    def step(counter: Value, shares: Value, active: Value) -> list[Value]:
        """Improve one class's share. A sample stops at the start of the first sweep that it does not need."""
        products = reduce(graph, "ReduceSum", matrix * new_axis(graph, shares, 1), (2,), 0)
        errors, which = reduce(graph, "ReduceSum", shares * products, (1,)) - products, add("Mod", counter, count)
        far = graph.cast(
            add("GreaterOrEqual", reduce(graph, "ReduceMax", add("Abs", errors), (1,)), 0.005 / count), np.float32
        )
        active = add("Where", add("Equal", which, 0), active * far, active)
        change = add("Where", add("Equal", arange(graph, count), which), errors / diagonal, 0) * active
        shares = (shares + change) / (reduce(graph, "ReduceSum", change, (1,)) + 1)
        return [add("Greater", reduce(graph, "ReduceSum", active, (0, 1), 0), 0), shares, active]

    initial = [full(graph, [samples, count], 1 / count, np.float32), full(graph, [samples, 1], 1, np.float32)]
    return loop(graph, 100 * count, initial, step, stops=True)[0]


LINEAR: dict[str, Callable[[Graph, Node], Result]] = {
    "LinearClassifier": _linear,
    "LinearRegressor": _linear,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
}
