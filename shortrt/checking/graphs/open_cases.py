"""The operands for which an operator has more than one right result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from shortrt.dtypes import Array


class Seen(NamedTuple):
    """One node in one run. An operand that is left out is None."""

    operator: str
    options: Mapping[str, Any]
    operands: Sequence[Any]
    results: Sequence[Any]


class Case(NamedTuple):
    operators: Sequence[str]
    words: str
    applies: Callable[[Seen], Any]
    group: str = ""  # of cases that only some references leave open


def _overflows(node: Seen) -> Any:
    x, target = node.operands[0], node.results[0].dtype
    if x.dtype.kind != "f" or target.kind not in "iu":
        return False
    return not ((x > np.iinfo(target).min - 1.0) & (x < np.iinfo(target).max + 1.0)).all()


def _repeats(node: Seen) -> Any:
    data, indices = node.operands[:2]
    if node.options.get("reduction", b"none") != b"none" or not indices.size:
        return False
    if node.operator == "MaxUnpool":
        return len(np.unique(indices)) < indices.size
    if node.operator == "ScatterND":
        rows = indices.reshape(-1, indices.shape[-1]) % data.shape[: indices.shape[-1]]
        return len(np.unique(rows, axis=0)) < len(rows)
    return _has_equals(indices % data.shape[(axis := node.options.get("axis", 0))], axis)


def _has_equals(x: Array, axis: int) -> Any:
    ordered = np.moveaxis(np.sort(x, axis), axis, 0)
    return (ordered[1:] == ordered[:-1]).any()


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def _leaves_the_integers(node: Seen) -> Any:
    base, exponent = node.operands
    with np.errstate(all="ignore"):
        return _is_integer(base) and ((exponent < 0) | ~(np.abs(base.astype(float) ** exponent) < 2**31)).any()


def _shifts_too_far(node: Seen) -> Any:
    return (node.operands[1] >= 8 * node.operands[0].itemsize).any()


def _has_a_tied_vote(node: Seen) -> Any:
    scores = np.sort(node.results[1], axis=-1)
    return scores.shape[-1] > 1 and (scores[..., -1] - scores[..., -2] <= 1e-5 * np.abs(scores[..., -1])).any()


def _has_other_lengths(node: Seen) -> Any:
    query, _, _, past, _, last, total = node.operands[:7]
    return ((last + 1 != total) | (total != query.shape[1] + (0 if past is None else past.shape[2]))).any()


def _has_nan(node: Seen) -> Any:
    return any(isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isnan(x).any() for x in node.operands)


_ORDERING = (
    "ArgMax", "ArgMin", "Clip", "DynamicQuantizeLinear", "GlobalMaxPool", "Hardmax", "HardSigmoid", "If", "Loop", "Max",
    "MaxPool", "Min", "NonMaxSuppression", "QuantizeLinear", "ReduceMax", "ReduceMin", "Relu", "Scan", "Shrink", "Sign",
    "ThresholdedRelu", "TopK",
)  # fmt: skip
_CASES = [
    Case(["Cast", "CastLike"], "a float that its integer type cannot hold", _overflows),
    Case(
        ["Div", "Mod"], "an integer division by zero", lambda n: _is_integer(n.operands[1]) and not n.operands[1].all()
    ),
    Case(["Pow"], "a power that its integer type cannot hold", _leaves_the_integers),
    Case(["BitShift"], "a shift by the whole width", _shifts_too_far),
    Case(["Scatter", "ScatterElements", "ScatterND", "MaxUnpool"], "two writes to one element", _repeats),
    Case(["TopK"], "results in any order", lambda node: not node.options.get("sorted", 1)),
    Case(["TopK"], "equal values", lambda node: _has_equals(node.operands[0], node.options.get("axis", -1)), "ties"),
    Case(["LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"], "a tied vote", _has_a_tied_vote),
    Case(["Loop"], "no steps, whose results have no shape", lambda node: not all(map(np.size, node.results))),
    Case(["GroupQueryAttention"], "lengths other than those of its keys", _has_other_lengths),
    Case(_ORDERING, "a NaN", _has_nan, "nan"),
]


def cases_of(node: NodeProto, groups: Sequence[str]) -> list[Case]:
    return [case for case in _CASES if node.op_type in case.operators and case.group in ("", *groups)]


def affected(node: NodeProto, case: Case, values: Mapping[str, Any]) -> Sequence[str]:
    """The results of a node that the case leaves open, given the values of a run."""
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    operands, results = ([values.get(name) for name in names] for names in (node.input, node.output))
    if not case.applies(Seen(node.op_type, options, operands, results)):
        return ()
    if node.op_type.endswith("Classifier"):
        return list(node.output[:1])
    return list(node.output[1:] if case.group == "ties" else node.output)
