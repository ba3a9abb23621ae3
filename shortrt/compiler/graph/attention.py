"""Recognising attention, however an exporter has spelled it."""

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import OWN, attributes, dims, dtype, kind, only_user, operands, rank, scalar
from shortrt.compiler.graph.fusion import Fuser
from shortrt.compiler.graph.shaping import permutation
from shortrt.compiler.kernels.attention import LARGEST_HEAD, Transposed, attention
from shortrt.compiler.kernels.epilogue import Epilogue
from shortrt.compiler.recipes import Machine

_FEWEST_QUERIES = 4  # the kernel works on two vectors of them at a time
# The kernel applies the keys' factor to the queries. In this range that cannot overflow, or round them to zero.
_SMALLEST_SCALE, _LARGEST_SCALE = 2**-10, 1


def lower_attention(fuser: Fuser, first: Node, machine: Machine) -> None:
    """Replace MatMul, any scaling and masking, Softmax and MatMul by one kernel, if `first` starts such a chain."""
    (scores,) = first.outputs
    if fuser.tensor(scores) is None or (count := rank(scores)) < 2:
        return
    epilogue, nodes = Epilogue(fuser.name(scores)), [first]
    while (node := only_user(nodes[-1].outputs[0])) is not None and _adjusts_scores(fuser, node, epilogue):
        nodes.append(node)
    if node is None or kind(node) != "Softmax" or attributes(node).get("axis", -1) not in (-1, count - 1):
        return
    weights = _without_nans(node.outputs[0])
    second = only_user(weights)
    if second is None or kind(second) != "MatMul" or second.inputs[1] is weights:
        return

    given = [*operands(first), operands(second)[1]]
    # A batch axis that MatMul or the mask would broadcast is left to IREE.
    if any(rank(value) != count for value in (*given, weights)):
        return
    if any(len({size == 1 for size in axis}) > 1 for axis in zip(*(dims(value)[:-2] for value in given), strict=True)):
        return
    if [size == 1 for size in dims(scores)] != [size == 1 for size in dims(weights)]:
        return
    (query, query_scale), (key, key_scale) = map(_unscaled, given[:2])
    found = [_untransposed(fuser, value, keep_last=at == 0) for at, value in enumerate((query, key, given[2]))]
    (queries, depth), width = dims(query)[-2:], dims(given[2])[-1]
    if None in found or not (isinstance(depth, int) and isinstance(width, int)) or max(depth, width) > LARGEST_HEAD:
        return
    if isinstance(queries, int) and queries < _FEWEST_QUERIES:
        return

    result, axes = second.outputs[0], list(range(count))
    last = only_user(result)
    if last is not None and kind(last) == "Transpose" and permutation(last)[-1] == count - 1:
        result, axes = last.outputs[0], permutation(last)
    # A mask's dynamic axis may prove to be 1, but the scores' may not.
    fuser.graph.require_equal(dims(scores), dims(weights))
    fuser.take(*nodes, second)
    masked = weights is not node.outputs[0]
    kernel = attention(machine, list(filter(None, found)), query_scale * key_scale, epilogue, axes, masked)
    fuser.define(fuser.name(result), kernel)


def _adjusts_scores(fuser: Fuser, node: Node, epilogue: Epilogue) -> bool:
    """Add a node to the epilogue if it scales, biases or masks the scores."""
    if kind(node) not in ("Add", "Sub", "Mul", "Div", "Where", "Tanh"):
        return False
    for value in operands(node):
        if (name := fuser.name(value)) == epilogue.result:
            continue
        if (number := scalar(value)) is not None:
            epilogue.scalars[name] = number
        elif mask := fuser.tensor(_as_float(fuser, _unexpanded(value))):
            epilogue.tensors[name] = mask
        else:
            return False
    epilogue.steps.append(fuser.step(node))
    return True


def _unexpanded(value: Value) -> Value:
    """The kernel broadcasts a mask itself, and reads one that is the same for every query much faster."""
    node = value.producer()
    return operands(node)[0] if node is not None and kind(node) == f"{OWN}.Expand" else value


def _as_float(fuser: Fuser, value: Value) -> Value:
    return fuser.graph.cast(value, np.float32) if dtype(value) == np.bool_ else value


def _without_nans(value: Value) -> Value:
    """PyTorch follows the softmax with Where(IsNaN(x), 0, x). The result of that if it is there, else `value`."""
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


def _untransposed(fuser: Fuser, value: Value, keep_last: bool) -> Transposed | None:
    """Look through a transpose, which costs the kernel nothing."""
    axes, node = list(range(rank(value))), value.producer()
    if node is not None and kind(node) == "Transpose" and (not keep_last or permutation(node)[-1] == axes[-1]):
        value, axes = operands(node)[0], permutation(node)
    tensor = fuser.tensor(value)
    return tensor and Transposed(tensor, tuple(axes))
