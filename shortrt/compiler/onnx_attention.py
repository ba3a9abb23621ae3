"""Recognising attention, however an exporter has spelled it."""

from onnx import NodeProto, TensorProto

from shortrt.compiler.kernels.attention import LARGEST_HEAD, Transposed, attention
from shortrt.compiler.kernels.epilogue import Epilogue, Step
from shortrt.compiler.onnx_fusion import Fuser
from shortrt.compiler.onnx_graph import Graph, attributes, kind
from shortrt.compiler.recipes import Machine

_FEWEST_QUERIES = 4  # the kernel works on two vectors of them at a time


def lower_attention(fuser: Fuser, first: NodeProto, machine: Machine) -> None:
    """Replace MatMul, any scaling and masking, Softmax and MatMul by one kernel, if `first` starts such a chain."""
    graph = fuser.graph
    scores = graph.tensor(first.output[0])
    if scores is None or len(scores.shape) < 2:
        return
    rank = len(scores.shape)
    epilogue, nodes = Epilogue(scores.name), [first]
    while (node := graph.only_user(epilogue.result)) is not None and _adjusts_scores(graph, node, epilogue, rank):
        nodes.append(node)
    if node is None or kind(node) != "Softmax" or attributes(node).get("axis", -1) not in (-1, rank - 1):
        return
    weights = _without_nans(graph, node.output[0])
    second = graph.only_user(weights)
    if second is None or kind(second) != "MatMul" or second.input[1] == weights:
        return

    names = [*first.input, second.input[1]]
    shapes = [graph.dims(name) for name in names]
    if any(dims is None or len(dims) != rank for dims in shapes):
        return
    # A batch axis that MatMul or the mask would broadcast is left to IREE.
    extents = [dims[:-2] for dims in (*shapes, graph.dims(weights)) if dims]
    if any(len({size == 1 for size in sizes}) > 1 for sizes in zip(*extents, strict=True)):
        return
    if [size == 1 for size in scores.shape] != [size == 1 for size in graph.dims(weights) or ()]:
        return
    scale = 1.0
    operands = []
    for index, name in enumerate(names):
        if index < 2:
            name, factor = _unscaled(fuser, name)
            scale *= factor
        operands.append(_untransposed(graph, name, keep_last=index == 0))
    query, _, value = operands
    if query is None or value is None or None in operands:
        return
    queries, depth, width = (o.tensor.shape[o.axes[axis]] for o, axis in ((query, -2), (query, -1), (value, -1)))
    if (
        depth is None
        or width is None
        or max(depth, width) > LARGEST_HEAD
        or (queries or _FEWEST_QUERIES) < _FEWEST_QUERIES
    ):
        return
    if scale != 1:
        epilogue.steps.insert(0, Step("Mul", ("\0product", "\0scale"), epilogue.source))
        epilogue.source, epilogue.scalars["\0scale"] = "\0product", scale

    result, axes = second.output[0], list(range(rank))
    last = graph.only_user(result)
    if last is not None and kind(last) == "Transpose" and attributes(last).get("perm", [0])[-1] == rank - 1:
        result, axes = last.output[0], attributes(last)["perm"]
    fuser.take(*nodes, second)
    found = [operand for operand in operands if operand]
    graph.define_by_kernel(result, attention(machine, found, epilogue, axes, zero_if_masked=weights != node.output[0]))


def _adjusts_scores(graph: Graph, node: NodeProto, epilogue: Epilogue, rank: int) -> bool:
    """Add a node to the epilogue if it scales, biases or masks the scores."""
    if kind(node) not in ("Add", "Sub", "Mul", "Div", "Where", "Tanh"):
        return False
    for name in set(node.input) - {epilogue.result}:
        dims = graph.dims(name)
        if dims is None or len(dims) > rank:
            return False
        if (scalar := graph.scalar(name)) is not None:
            epilogue.scalars[name] = scalar
        elif mask := graph.tensor(_as_float(graph, _unexpanded(graph, name))):
            epilogue.tensors[name] = mask
        else:
            return False
    epilogue.steps.append(Step(node.op_type, tuple(node.input), node.output[0]))
    return True


def _unexpanded(graph: Graph, name: str) -> str:
    """The kernel broadcasts a mask itself, and reads one that is the same for every query much faster."""
    node = graph.producer(name)
    if node is not None and kind(node) == "Cast" and graph.element_type(node.input[0]) == graph.element_type(name):
        return _unexpanded(graph, node.input[0])
    expands = node is not None and kind(node) == "Expand" and graph.dims(node.input[0]) is not None
    return node.input[0] if node is not None and expands else name


def _as_float(graph: Graph, name: str) -> str:
    if graph.element_type(name) != TensorProto.BOOL:
        return name
    return graph.add("Cast", [name], TensorProto.FLOAT, graph.dims(name) or (), to=TensorProto.FLOAT)


def _without_nans(graph: Graph, name: str) -> str:
    """PyTorch follows the softmax with Where(IsNaN(x), 0, x). The result of that if it is there, else `name`."""
    users = graph.users[name]
    if [kind(user) for user in users] == ["IsNaN", "Where"] and name not in graph.outputs:
        test, where = users
        zero = graph.scalar(where.input[1]) == 0 and graph.dims(where.output[0]) == graph.dims(name)
        if zero and graph.only_user(test.output[0]) is where and where.input[2] == name:
            return str(where.output[0])
    return name


def _unscaled(fuser: Fuser, name: str) -> tuple[str, float]:
    """Look through a multiplication or division by a constant, which the scores can take instead."""
    graph, node = fuser.graph, fuser.graph.producer(name)
    if node is not None and kind(node) in ("Mul", "Div"):
        factor = graph.scalar(node.input[1])
        if factor and len(graph.dims(node.input[0]) or ()) == len(graph.dims(name) or ()):
            fuser.take(node)
            return node.input[0], factor if node.op_type == "Mul" else 1 / factor
    return name, 1.0


def _untransposed(graph: Graph, name: str, keep_last: bool) -> Transposed | None:
    """Look through transposes, which cost the kernel nothing."""
    axes = tuple(range(len(graph.dims(name) or ())))
    while (node := graph.producer(name)) is not None and kind(node) == "Transpose":
        order = attributes(node).get("perm", range(len(axes) - 1, -1, -1))
        if (keep_last and order[-1] != len(axes) - 1) or graph.tensor(node.input[0]) is None:
            break
        name, axes = node.input[0], tuple(order[axis] for axis in axes)
    tensor = graph.tensor(name)
    return tensor and Transposed(tensor, axes)
