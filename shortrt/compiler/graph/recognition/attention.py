"""Recognising attention, however an exporter has spelled it."""

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, attributes, dims, dtype, kind, only_user, operands, rank, scalar
from shortrt.compiler.graph.operators.shaping import permutation
from shortrt.compiler.graph.recognition.layers import Attention, Mixture
from shortrt.kernels.layers.attention import Zeros

_SOFTMAXES = {"Softmax": Zeros.NEVER, f"{OWN}.SafeSoftmax": Zeros.IF_MASKED}
_REAL = ("float16", "bfloat16", "float32")
_ADJUSTMENTS = ("Add", "Sub", "Mul", "Div", "Where", "Tanh")
# The kernel applies the keys' factor to the queries. In this range that cannot overflow, or round them to zero.
_SMALLEST_SCALE, _LARGEST_SCALE = 2**-10, 1


def attention(first: Node) -> Attention | None:
    """MatMul, any scaling and masking, Softmax and MatMul, if `first` starts such a chain."""
    (scores,), nodes = first.outputs, [first]
    if (count := rank(scores)) < 2:
        return None
    while (node := only_user(nodes[-1].outputs[0])) is not None and kind(node) in _ADJUSTMENTS:
        nodes.append(node)
    if node is None or kind(node) not in _SOFTMAXES or attributes(node).get("axis", -1) not in (-1, count - 1):
        return None
    weights = _without_nans(node.outputs[0])
    second = only_user(weights)
    if second is None or kind(second) != "MatMul" or second.inputs[1] is weights:
        return None

    given = [*operands(first), operands(second)[1]]
    # The kernel broadcasts keys, values and masks, but not queries.
    if any(rank(value) != count for value in (*given, weights)):
        return None
    ones = [[size == 1 for size in dims(value)[:-2]] for value in (given[0], second.outputs[0])]
    if ones[0] != ones[1] or [size == 1 for size in dims(scores)] != [size == 1 for size in dims(weights)]:
        return None
    (query, query_scale), (key, key_scale) = map(_unscaled, given[:2])
    found = [(*_untransposed(query, keep_last=True), 1)]
    found += [_unrepeated(*_untransposed(value, keep_last=False)) for value in (key, given[2])]
    result, axes = second.outputs[0], list(range(count))
    last = only_user(result)
    if last is not None and kind(last) == "Transpose" and permutation(last)[-1] == count - 1:
        result, axes = last.outputs[0], permutation(last)
    zeros = _SOFTMAXES[kind(node)] if weights is node.outputs[0] else Zeros.FOR_NAN
    return Attention(found, result, axes, query_scale * key_scale, scores, nodes[1:], zeros, [*nodes[1:], node, second])


def mixture(softmax: Node) -> Mixture | None:
    """A softmax whose weights are only multiplied with values, perhaps after they are rounded to the type of those."""
    if kind(softmax) not in _SOFTMAXES:
        return None
    (scores,), (weights,), nodes = operands(softmax), softmax.outputs, [softmax]
    if dtype(scores) != np.float32 or attributes(softmax).get("axis", -1) not in (-1, rank(scores) - 1):
        return None
    zeros = _SOFTMAXES[kind(softmax)]
    while True:
        if (cleared := _without_nans(weights)) is not weights:
            weights, zeros = cleared, Zeros.FOR_NAN
        if (user := only_user(weights)) is None:
            return None
        nodes.append(user)
        if kind(user) != "Cast" or dtype(user.outputs[0]).name not in _REAL:
            break
        weights = user.outputs[0]
    values, result = operands(user)[-1], user.outputs[0]
    if kind(user) != "MatMul" or values is weights or min(rank(scores), rank(values)) < 2:
        return None
    return None if 0 in dims(scores) + dims(values) else Mixture(scores, values, result, zeros, nodes)


def _without_nans(value: Value) -> Value:
    """torch.onnx follows the softmax with Where(IsNaN(x), 0, x). The result of that if it is there, else `value`."""
    users = sorted(value.consumers(), key=kind)
    if [kind(user) for user in users] == ["IsNaN", "Where"]:
        test, where = users
        zero = scalar(where.inputs[1]) == 0 and dims(where.outputs[0]) == dims(value)
        if zero and only_user(test.outputs[0]) is where and where.inputs[2] is value:
            return where.outputs[0]
    return value


def _unscaled(value: Value) -> tuple[Value, float]:
    """Look through a multiplication or division by a constant, which the kernel can do as it reads the queries."""
    node = value.producer()
    if node is not None and kind(node) in ("Mul", "Div"):
        x, other = operands(node)
        if (number := scalar(other)) and rank(x) == rank(value):
            factor = number if kind(node) == "Mul" else 1 / number
            if _SMALLEST_SCALE <= abs(factor) <= _LARGEST_SCALE:
                return x, factor
    return value, 1.0


def _untransposed(value: Value, keep_last: bool) -> tuple[Value, list[int]]:
    """Look through a transpose, which costs the kernel nothing."""
    axes, node = list(range(rank(value))), value.producer()
    if node is not None and kind(node) == "Transpose" and (not keep_last or permutation(node)[-1] == axes[-1]):
        value, axes = operands(node)[0], permutation(node)
    return value, axes


def _unrepeated(value: Value, axes: list[int]) -> tuple[Value, list[int], int]:
    """Look through the copies of a head by which a group of queries shares it."""
    merge = value.producer()
    expand = operands(merge)[0].producer() if merge and kind(merge) == f"{OWN}.Reshape" else None
    if len(axes) < 3 or expand is None or kind(expand) != f"{OWN}.Expand" or rank(expand.outputs[0]) != len(axes) + 1:
        return value, axes, 1
    at, source, spread = axes[-3], operands(expand)[0], dims(expand.outputs[0])
    before, (heads, repeats), after = spread[:at], spread[at : at + 2], spread[at + 2 :]
    if not sizes.is_fixed([heads, repeats]) or dims(value) != (*before, heads * repeats, *after):
        return value, axes, 1
    if dims(source) != (*before, heads, 1, *after):
        return value, axes, 1
    return source, [axis + (axis > at) for axis in axes], repeats
