"""Recognising layer and root-mean-square normalisation, as one operator or spelled out."""

from onnx_ir import Node

from shortrt.compiler.graph.core import attributes, constant, dims, kind, only_user, operands, rank, scalar
from shortrt.compiler.graph.fusion import Fuser
from shortrt.compiler.graph.reductions import reduced_axes
from shortrt.compiler.kernels.epilogue import Epilogue, Step
from shortrt.compiler.kernels.normalization import normalization
from shortrt.compiler.recipes import Machine


def lower_layer_normalization(fuser: Fuser, node: Node, machine: Machine) -> None:
    (source, *given), options = operands(node), attributes(node)
    x = fuser.tensor(source)
    if (
        x is None
        or any(each.uses() for each in node.outputs[1:])
        or options.get("axis", -1) not in (-1, rank(source) - 1)
    ):
        return
    epilogue = Epilogue("\0normalized")
    for operator, value in zip(("Mul", "Add"), given, strict=False):
        array, name = constant(value), fuser.name(value)
        if array is None or array.shape != x.shape[-1:]:
            return
        epilogue.channels[name] = array
        result = fuser.name(node.outputs[0]) if len(epilogue.steps) + 1 == len(given) else "\0scaled"
        epilogue.steps.append(Step(operator, (epilogue.result, name), result))
    fuser.grow(epilogue, channel_axis=-1)
    fuser.define(epilogue.result, normalization(machine, x, options.get("epsilon", 1e-5), True, epilogue))


def lower_spelled_normalization(fuser: Fuser, mean: Node, machine: Machine) -> None:
    """Replace d / sqrt(mean(d * d) + epsilon) by a kernel, if `mean` is the mean in it."""
    square, add = operands(mean)[0].producer(), only_user(mean.outputs[0])
    if not _is_row_mean(mean) or kind(square) != "Mul" or len(set(square.inputs)) != 1:
        return
    if add is None or kind(add) != "Add":
        return
    epsilon, root = scalar(add.inputs[1]), only_user(add.outputs[0])
    if epsilon is None or root is None or kind(root) != "Sqrt":
        return
    deviation, last = square.inputs[0], only_user(root.outputs[0])
    if last is None:
        return
    if kind(last) == "Reciprocal" or (kind(last) == "Div" and scalar(last.inputs[0]) == 1):
        inverse, last = last.outputs[0], only_user(last.outputs[0])
        if last is None or kind(last) != "Mul" or set(last.inputs) != {deviation, inverse}:
            return
    elif kind(last) != "Div" or last.inputs[0] is not deviation:
        return

    source, subtract = deviation, deviation.producer()
    if kind(subtract) == "Sub":
        center = subtract.inputs[1].producer()
        if _is_row_mean(center) and center.inputs[0] is subtract.inputs[0]:
            source = subtract.inputs[0]
    x, (result,) = fuser.tensor(source), last.outputs
    if x is not None and dims(result) == dims(source):
        fuser.take(last)
        epilogue = fuser.grow(Epilogue(fuser.name(result)), channel_axis=-1)
        fuser.define(epilogue.result, normalization(machine, x, epsilon, source is not deviation, epilogue))


def _is_row_mean(node: Node) -> bool:
    last = kind(node) == "ReduceMean" and reduced_axes(node) == (rank(operands(node)[0]) - 1,)
    return last and attributes(node)["keepdims"] == 1
