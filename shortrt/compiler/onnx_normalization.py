"""Recognising layer and root-mean-square normalisation, as one operator or spelled out."""

from onnx import NodeProto

from shortrt.compiler.kernels.epilogue import Epilogue, Step
from shortrt.compiler.kernels.normalization import normalization
from shortrt.compiler.onnx_fusion import Fuser
from shortrt.compiler.onnx_graph import Graph, attributes, kind
from shortrt.compiler.recipes import Machine


def lower_layer_normalization(fuser: Fuser, node: NodeProto, machine: Machine) -> None:
    graph, options = fuser.graph, attributes(node)
    x = graph.tensor(node.input[0])
    if x is None or any(node.output[1:]) or options.get("axis", -1) not in (-1, len(x.shape) - 1):
        return
    epilogue, names = Epilogue("\0normalized"), [name for name in node.input[1:] if name]
    for operator, name in zip(("Mul", "Add"), names, strict=False):
        constant = graph.constant(name)
        if constant is None or constant.shape != x.shape[-1:]:
            return
        epilogue.channels[name] = constant
        result = node.output[0] if len(epilogue.steps) + 1 == len(names) else "\0scaled"
        epilogue.steps.append(Step(operator, (epilogue.result, name), result))
    fuser.grow(epilogue, channel_axis=-1)
    graph.define_by_kernel(epilogue.result, normalization(machine, x, options.get("epsilon", 1e-5), True, epilogue))


def lower_spelled_normalization(fuser: Fuser, mean: NodeProto, machine: Machine) -> None:
    """Replace d / sqrt(mean(d * d) + epsilon) by a kernel, if `mean` is the mean in it."""
    graph = fuser.graph
    square, add = graph.producer(mean.input[0]), graph.only_user(mean.output[0])
    if not _is_row_mean(graph, mean) or square is None or kind(square) != "Mul" or len(set(square.input)) != 1:
        return
    if add is None or kind(add) != "Add" or graph.dims(add.input[1]) not in ((), (1,)):
        return
    epsilon, root = graph.scalar(add.input[1]), graph.only_user(add.output[0])
    if epsilon is None or root is None or kind(root) != "Sqrt":
        return
    deviation, last = square.input[0], graph.only_user(root.output[0])
    if last is None:
        return
    if kind(last) == "Reciprocal" or (kind(last) == "Div" and graph.scalar(last.input[0]) == 1):
        inverse, last = last.output[0], graph.only_user(last.output[0])
        if last is None or kind(last) != "Mul" or set(last.input) != {deviation, inverse}:
            return
    elif kind(last) != "Div" or last.input[0] != deviation:
        return

    source, subtract = deviation, graph.producer(deviation)
    if subtract is not None and kind(subtract) == "Sub":
        center = graph.producer(subtract.input[1])
        if center is not None and _is_row_mean(graph, center) and center.input[0] == subtract.input[0]:
            source = subtract.input[0]
    x, result = graph.tensor(source), graph.tensor(last.output[0])
    if x is not None and result is not None and x.shape[-1] is not None and result.shape == x.shape:
        fuser.take(last)
        epilogue = fuser.grow(Epilogue(result.name), channel_axis=-1)
        graph.define_by_kernel(epilogue.result, normalization(machine, x, epsilon, source != deviation, epilogue))


def _is_row_mean(graph: Graph, node: NodeProto) -> bool:
    if kind(node) != "ReduceMean" or not (dims := graph.dims(node.input[0])):
        return False
    options = attributes(node)
    axes = [graph.scalar(node.input[1])] if len(node.input) > 1 else options.get("axes")
    return axes in ([-1], [len(dims) - 1]) and options.get("keepdims", 1) == 1
