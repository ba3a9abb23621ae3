"""Reasons why a build may differ from ONNX Runtime and still be right. They are looked for only after a difference."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from shortrt.compiler.frontends.onnx.reading import all_nodes, subgraphs
from shortrt.compiler.frontends.onnx.reference.comparing import Difference, difference
from shortrt.compiler.frontends.onnx.reference.inputs import Trial
from shortrt.compiler.frontends.onnx.reference.session import NoVerdict, Session, copy_of
from shortrt.compiler.frontends.onnx.upgrading import light_copy
from shortrt.dtypes import Array

# Relative noise for each type: well above what another order of summation or another approximation brings.
_NOISE: dict[int, float] = {TensorProto.FLOAT: 5e-5, TensorProto.DOUBLE: 1e-7, TensorProto.FLOAT16: 3e-3}
_SEEDS = 3
_MARGIN = 8  # times what the noise does
_SECOND_OPINION_SECONDS = 20
# These round nothing.
_EXACT = {
    "Abs", "Ceil", "Clip", "Compress", "Concat", "Dropout", "Expand", "Flatten", "Floor", "Gather", "GatherElements",
    "GatherND", "Identity", "If", "Loop", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu",
    "Reshape", "Round", "Scan", "Sign", "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze",
    "Where",
}  # fmt: skip
# These keep whole numbers exact, as for a mask that is then multiplied by -3e38.
_EXACT_ON_WHOLE = {"", "Add", "Cast", "CastLike", "CumSum", "Mul", "ReduceSum", "Sub"}


def doubt(model: ModelProto, trial: Trial, got: list[Array], tolerance: float) -> str | None:
    """Why no verdict can be drawn from a difference, or None if it stands."""
    types = _element_types(model)
    for reason in (_amplified_rounding, _unspecified, _second_opinion):
        try:
            if found := reason(model, types, trial, got, tolerance):
                return found
        except (NoVerdict, TimeoutError) as error:
            return f"the results differ, and it cannot be told why ({error})"
    return None


def _element_types(model: ModelProto) -> dict[str, int]:
    inferred = onnx.shape_inference.infer_shapes(light_copy(model))
    graphs = [inferred.graph, *(graph for node in all_nodes(inferred) for graph in subgraphs(node))]
    return {v.name: v.type.tensor_type.elem_type for g in graphs for v in (*g.input, *g.value_info, *g.output)}


def _amplified_rounding(
    model: ModelProto, types: dict[str, int], trial: Trial, got: list[Array], tolerance: float
) -> str | None:
    """Run the reference with noise on all that it rounds. Ties, quantisation and cancellation amplify that as well."""
    noisy: list[list[Difference]] = []
    for seed in range(_SEEDS):
        for operator in ("Mul", "Div"):  # the same noise with both signs, so that one of them tips a near tie
            changed = copy_of(model)
            _add_noise(
                changed.graph,
                types,
                {value.name for value in model.graph.input},
                operator,
                iter(range(seed << 20, 1 << 24)),
            )
            results = Session(changed).run(trial.feed)
            noisy.append([difference(*pair, tolerance / _MARGIN) for pair in zip(results, trial.expected, strict=True)])
    for ours, expected, *others in zip(got, trial.expected, *noisy, strict=True):
        found = difference(ours, expected, tolerance)
        count, error = map(max, zip(*others, strict=True))
        if found.count and (found.count > _MARGIN * count or found.error > _MARGIN * error):
            return None
    return "the model amplifies rounding, as ties and quantisation do, and the results differ by no more than that"


def _add_noise(
    graph: GraphProto, types: dict[str, int], varying: set[str], operator: str, seeds: Iterator[int]
) -> None:
    """Disturb each float that depends on the values of the inputs. Sizes and constants are the same everywhere."""
    nodes: list[NodeProto] = []

    def disturb(source: str, name: str, element: int, keeps_whole: bool) -> None:
        def add(operator: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(operator, inputs, [f"{name}/noise{len(nodes)}"], **attributes))
            return str(nodes[-1].output[0])

        wide = TensorProto.DOUBLE if element == TensorProto.DOUBLE else TensorProto.FLOAT
        x, spread = add("Cast", source, to=wide), _NOISE[element]
        noise = add("RandomUniformLike", x, low=1 - spread, high=1 + spread, seed=float(next(seeds)))
        y = add(operator, x, noise)
        if keeps_whole:
            y = add("Where", add("Less", add("Floor", x), x), y, x)
        nodes.append(helper.make_node("Cast", [y], [name], to=element))

    renamed = {value.name: f"{value.name}/noisy" for value in graph.input if types.get(value.name) in _NOISE}
    for name, noisy in renamed.items():
        disturb(name, noisy, types[name], keeps_whole=True)
    varying = varying | {value.name for value in graph.input}
    for original in graph.node:
        nodes.append(node := NodeProto())
        node.CopyFrom(original)
        inner = list(subgraphs(node))
        for body in inner:
            _add_noise(body, types, varying, operator, seeds)
        if node.op_type in ("Shape", "Size") or not (inner or varying.intersection(node.input)):
            continue
        varying.update(node.output)
        for at, name in enumerate(node.output if node.op_type not in _EXACT else ()):
            if types.get(name) in _NOISE:
                node.output[at] = f"{name}/exact"
                disturb(node.output[at], name, types[name], node.op_type in _EXACT_ON_WHOLE)
        node.input[:] = [renamed.get(name, name) for name in node.input]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _out_of_range(node: NodeProto, x: Array, *_: Array) -> bool:
    target = helper.tensor_dtype_to_np_dtype(next(each.i for each in node.attribute if each.name == "to"))
    if x.dtype.kind != "f" or target.kind not in "iu":
        return False
    return not ((x > np.iinfo(target).min - 1.0) & (x < np.iinfo(target).max + 1.0)).all()


def _repeats(node: NodeProto, data: Array, indices: Array, *_: Array) -> bool:
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if options.get("reduction", b"none") != b"none" or not indices.size:
        return False
    if node.op_type == "ScatterND":
        rows = indices.reshape(-1, indices.shape[-1]) % data.shape[: indices.shape[-1]]
        return len(np.unique(rows, axis=0)) < len(rows)
    axis = options.get("axis", 0)
    return bool((np.diff(np.sort(indices % data.shape[axis], axis), axis=axis) == 0).any())


# By operator: what ONNX leaves open, and a test of a node and its operands for it.
_OPEN: dict[str, tuple[str, Callable[..., bool]]] = {
    "Cast": ("a float that its integer type cannot hold", _out_of_range),
    "TopK": ("results in any order", lambda node, *_: any(a.name == "sorted" and not a.i for a in node.attribute)),
    **dict.fromkeys(
        ("Div", "Mod"), ("an integer division by zero", lambda _, a, b: b.dtype.kind in "iu" and not b.all())
    ),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), ("two writes to one element", _repeats)),
}
# ONNX does not say what these make of a NaN.
_ORDERING = {
    "ArgMax", "ArgMin", "Clip", "DynamicQuantizeLinear", "GlobalMaxPool", "Hardmax", "HardSigmoid", "If", "Loop", "Max",
    "MaxPool", "Min", "NonMaxSuppression", "QuantizeLinear", "ReduceMax", "ReduceMin", "Relu", "Scan", "Shrink", "Sign",
    "ThresholdedRelu", "TopK",
}  # fmt: skip


def _unspecified(
    model: ModelProto, types: dict[str, int], trial: Trial, got: list[Array], tolerance: float
) -> str | None:
    """Look at the operands of the nodes for which ONNX allows more than one result."""
    nodes = [node for node in model.graph.node if node.op_type in _OPEN or node.op_type in _ORDERING]
    nodes = [node for node in nodes if all(types.get(name, 1) for name in node.input)]
    names = list(dict.fromkeys(name for node in nodes for name in node.input if name))
    if not names:
        return None
    opened = copy_of(model)
    opened.graph.ClearField("output")
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, Session(opened).run(trial.feed), strict=True))
    for node in nodes:
        operands = [np.asarray(values[name]) for name in node.input if name]
        case, applies = _OPEN.get(node.op_type, ("a NaN", lambda _, *arrays: any((x != x).any() for x in arrays)))
        if applies(node, *operands):
            return f"ONNX leaves open what {node.op_type} {node.name or node.output[0]} gives for {case}"
    return None


def _second_opinion(
    model: ModelProto, types: dict[str, int], trial: Trial, got: list[Array], tolerance: float
) -> str | None:
    """ONNX's own implementation is too slow for large models, but settles where ONNX Runtime departs from it."""
    from onnx.reference import ReferenceEvaluator

    results: list[Any] = []

    def evaluate() -> None:
        with suppress(Exception), np.errstate(all="ignore"):  # it lacks operators, and then has no opinion
            results.extend(map(np.asarray, ReferenceEvaluator(model).run(None, trial.feed)))

    thread = threading.Thread(target=evaluate, daemon=True)
    thread.start()
    thread.join(_SECOND_OPINION_SECONDS)
    if len(results) == len(got) and all(
        not difference(ours, one, tolerance).count or not difference(ours, other, tolerance).count
        for ours, one, other in zip(got, results, trial.expected, strict=True)
    ):
        return "ONNX Runtime differs from ONNX's own reference implementation, and the build agrees with the latter"
    return None
