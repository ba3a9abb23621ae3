"""Recognising layer and root-mean-square normalisation, as one operator or spelled out."""

from onnx_ir import Node

from shortrt.compiler.graph.core import attributes, constant, dims, kind, only_user, operands, rank, scalar
from shortrt.compiler.graph.operators.reductions import reduced_axes
from shortrt.compiler.graph.recognition.layers import GroupNorm, Norm, Unsuited


def layer_normalization(node: Node) -> Norm:
    (source, *given), options = operands(node), attributes(node)
    if any(each.uses() for each in node.outputs[1:]) or options.get("axis", -1) not in (-1, rank(source) - 1):
        raise Unsuited("it is over several axes, or its statistics are used")
    affine = [array for array in map(constant, given) if array is not None and array.shape == dims(source)[-1:]]
    if len(affine) < len(given):
        raise Unsuited("its gain or its bias is not a constant row")
    return Norm(source, node.outputs[0], options.get("epsilon", 1e-5), True, affine)


def group_normalization(node: Node) -> GroupNorm:
    return GroupNorm(operands(node)[0], node.outputs[0], **node.meta["details"])


def spelled_normalization(mean: Node) -> Norm | None:
    """d / sqrt(mean(d * d) + epsilon), if `mean` is the mean in it."""
    square, add = operands(mean)[0].producer(), only_user(mean.outputs[0])
    if not _is_row_mean(mean) or kind(square) != "Mul" or len(set(square.inputs)) != 1:
        return None
    if add is None or kind(add) != "Add":
        return None
    epsilon, root = scalar(add.inputs[1]), only_user(add.outputs[0])
    if epsilon is None or root is None or kind(root) != "Sqrt":
        return None
    deviation, last = square.inputs[0], only_user(root.outputs[0])
    if last is None:
        return None
    if kind(last) == "Reciprocal" or (kind(last) == "Div" and scalar(last.inputs[0]) == 1):
        inverse, last = last.outputs[0], only_user(last.outputs[0])
        if last is None or kind(last) != "Mul" or set(last.inputs) != {deviation, inverse}:
            return None
    elif kind(last) != "Div" or last.inputs[0] is not deviation:
        return None

    source, subtract = deviation, deviation.producer()
    if kind(subtract) == "Sub":
        center = subtract.inputs[1].producer()
        if _is_row_mean(center) and center.inputs[0] is subtract.inputs[0]:
            source = subtract.inputs[0]
    (result,) = last.outputs
    return (
        Norm(source, result, epsilon, source is not deviation, nodes=[last]) if dims(result) == dims(source) else None
    )


def _is_row_mean(node: Node) -> bool:
    last = kind(node) == "ReduceMean" and reduced_axes(node) == (rank(operands(node)[0]) - 1,)
    return last and attributes(node)["keepdims"] == 1
