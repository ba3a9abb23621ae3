"""The types and sizes of a node's results: ONNX's own inference, completed by formulas where it knows only numbers.

A size that neither gives becomes a new symbol, which is read from the result itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    Conflict,
    Graph,
    attributes,
    constant,
    declare,
    dims,
    is_tensor,
    kind,
    label,
    operands,
)
from shortrt.compiler.graph.sizes import Dims, Size
from shortrt.errors import CompileError
from shortrt.kernels.arithmetic import OPERATORS

ELEMENTWISE = {*OPERATORS, "Mean", "Sum"}
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
_WEIGHT = 1024  # elements. Smaller constants may be shapes or axes, which ONNX's inference reads.

Rule = Callable[[Graph, Node], Sequence[Size | None] | None]


def infer(graph: Graph, node: Node) -> None:
    """Give each of a node's results its type and sizes."""
    inputs = [value for value in node.inputs if value is not None]
    typed = all(map(is_tensor, inputs))
    rule = _elementwise if kind(node) in ELEMENTWISE else _RULES.get(kind(node))
    found = _plain_type(node) if typed and kind(node) in (*ELEMENTWISE, "Cast") else _ask_onnx(graph, node)
    formulas = rule(graph, node) if rule and typed else None
    for value, (type_, shape) in zip(node.outputs, found, strict=True):
        stated_type, stated = graph.stated.get(value.name, (None, None))
        value.type, value.shape = type_ or stated_type, shape
        if value.type is None and not value.uses() and len(node.outputs) > 1:
            continue  # an optional result that is left out
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            value.shape = shape or stated
            continue
        known = None if shape is None else [sizes.from_dim(dim) for dim in shape]
        if formulas is not None:
            pairs = zip(known or [None] * len(formulas), formulas, strict=True)
            known = [size if isinstance(size, int) or formula is None else formula for size, formula in pairs]
        if known is None and stated is not None:
            known = [None] * len(stated)
        if known is None or value.dtype is None:
            raise CompileError(
                f"The {'shape' if value.dtype else 'type'} of the result of the node {label(node)!r} "
                f"({kind(node)}) cannot be worked out.\nExport the model without this operator, or with its shapes."
            )
        if typed and all(sizes.is_fixed(dims(each)) for each in inputs):
            known = as_stated(graph, value, known)
        shape_ = [graph.unknown(value, axis) if size is None else size for axis, size in enumerate(known)]
        declare(value, value.dtype.numpy(), shape_)


def stated_shape(graph: Graph, value: Value) -> Dims | None:
    """The fixed shape that the model gives a value. It counts only while the inputs are fixed and no other is wrong."""
    shape = graph.stated.get(value.name, (None, None))[1]
    return tuple(shape.numpy()) if graph.trusts_stated and shape is not None and shape.is_static() else None


def as_stated(graph: Graph, value: Value, known: Sequence[Size | None]) -> list[Size | None]:
    """Take the model's word for sizes that depend on the elements of inputs, and have each call check it."""
    stated = stated_shape(graph, value)
    if stated is None or len(stated) != len(known):
        return list(known)
    if any(isinstance(size, int) and size != word for size, word in zip(known, stated, strict=True)):
        graph.trusts_stated = False
        return list(known)
    if not all(graph.origins[each].is_element for each in sizes.symbols_in(known)):
        return list(known)
    for size, word in zip(known, stated, strict=True):
        if size is not None:
            graph.require(sizes.equal(size, word), "the result would not have the shape that the model states")
    return list(stated)


def alone(graph: Graph, node: Node, most: float) -> onnx.ModelProto:
    """A model of one node. Constants with more than `most` elements become inputs, named by their positions."""
    inputs, constants = [], []
    for at, value in enumerate(node.inputs):
        if value is None:
            continue
        if (array := constant(value)) is not None and array.size <= most:
            constants.append(ir.serde.serialize_tensor(ir.tensor(array, name=str(at))))
        else:
            inputs.append(ir.serde.serialize_value(value, name=str(at)))
    names = ["" if value is None else str(at) for at, value in enumerate(node.inputs)]
    results = [f"result{at}" for at in range(len(node.outputs))]
    proto = helper.make_node(node.op_type, names, results, domain=node.domain)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    outputs = [onnx.ValueInfoProto(name=name) for name in results]
    # A rewrite may use an operator that is newer than the model.
    newer = not node.domain and not onnx.defs.has(node.op_type, graph.opset)
    opsets = [helper.make_opsetid("", onnx.defs.get_schema(node.op_type).since_version if newer else graph.opset)]
    return helper.make_model(
        helper.make_graph([proto], "alone", inputs, outputs, constants), ir_version=10, opset_imports=opsets
    )


def _plain_type(node: Node) -> list[tuple[Any, ir.Shape | None]]:
    """For the commonest operators, as asking ONNX takes longer than all else that happens to a node."""
    name, given = kind(node), [value.dtype for value in node.inputs if value is not None][kind(node) == "Where" :]
    if name != "Pow" and len(set(given)) != 1:
        raise Conflict(f"the operands are of different types in {label(node)}")
    element = (
        ir.DataType(attributes(node)["to"]) if name == "Cast" else ir.DataType.BOOL if name in _TESTS else given[0]
    )
    return [(element and ir.TensorType(element), None)]


def _ask_onnx(graph: Graph, node: Node) -> list[tuple[Any, ir.Shape | None]]:
    try:
        model = onnx.shape_inference.infer_shapes(alone(graph, node, _WEIGHT), strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        reason = str(error).strip().splitlines()[0].rpartition("Error] ")[2].rstrip(".")
        raise Conflict(f"{reason}, in {label(node)}") from None
    types = {value.name: value.type for value in (*model.graph.output, *model.graph.value_info)}
    return [
        (ir.serde.deserialize_type_proto_for_type(type_), ir.serde.deserialize_type_proto_for_shape(type_))
        for type_ in (types[value.name] for value in model.graph.output)
    ]


def broadcast(graph: Graph, *shapes: Dims) -> Dims:
    length, result = max(map(len, shapes)), []
    for axis in zip(*((1,) * (length - len(shape)) + shape for shape in shapes), strict=True):
        others = list(dict.fromkeys(size for size in axis if size != 1))
        result.append(whole := sizes.broadcast(*others) if len(others) > 1 else others[0] if others else 1)
        for size in others:
            if size != whole:
                graph.require(sizes.either([sizes.equal(size, whole), sizes.equal(size, 1)]))
    return tuple(result)


def _elementwise(graph: Graph, node: Node) -> Dims:
    return broadcast(graph, *map(dims, operands(node)[: 1 if kind(node) == "Clip" else None]))


def _same(graph: Graph, node: Node) -> Dims:
    return dims(operands(node)[0])


def _matmul(graph: Graph, node: Node) -> Dims:
    a, b = map(dims, operands(node)[:2])
    graph.require_equal(a[-1:], b[-2:-1] or b)
    return (*broadcast(graph, a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _gemm(graph: Graph, node: Node) -> Dims | None:
    (a, b, c), options = operands(node, 3), attributes(node)
    if len(dims(a)) != 2:
        return None
    rows, depth = dims(a)[:: -1 if options.get("transA") else 1]
    other, columns = dims(b)[:: -1 if options.get("transB") else 1]
    graph.require_equal([depth], [other])
    for size, whole in zip(reversed(dims(c) if c else ()), (columns, rows), strict=False):
        graph.require(sizes.either([sizes.equal(size, whole), sizes.equal(size, 1)]))
    return rows, columns


def _concat(graph: Graph, node: Node) -> Dims:
    shapes = [dims(value) for value in operands(node)]
    axis = attributes(node)["axis"] % len(shapes[0])
    graph.require_equal(*(shape[:axis] + shape[axis + 1 :] for shape in shapes))
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _window(graph: Graph, node: Node) -> list[Size | None]:
    (x, *others), options = operands(node), attributes(node)
    batch, channels, *image = dims(x)
    convolves = kind(node) in ("Conv", "ConvInteger")
    window = options.get("kernel_shape") or dims(others[0])[2:]
    count = len(image)
    if convolves:
        inputs = dims(others[0])[1] * options.get("group", 1)
        graph.require_equal([channels], [inputs])
    strides, dilations = (options.get(name, [1] * count) for name in ("strides", "dilations"))
    pads, same = options.get("pads", [0] * 2 * count), options.get("auto_pad", "").startswith("SAME")
    result: list[Size | None] = [batch, dims(others[0])[0] if convolves else channels]
    for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
        slack = pads[axis] + pads[count + axis] - (window[axis] - 1) * dilations[axis] - 1
        # ONNX's own rule divides towards zero, and so counts a first window that hangs over the end of the input.
        if (sizes.is_fixed([size, slack]) and not -stride < size + slack < 0) or options.get("ceil_mode"):
            result.append(None)
        elif same:
            result.append(sizes.steps(size, stride))
        else:
            graph.require(sizes.less(-1, size + slack), "an input is smaller than the window that slides over it")
            result.append(sizes.quotient(sizes.greatest(size + slack + stride, 0), stride))
    return result


def _one_hot(graph: Graph, node: Node) -> list[Size]:
    indices, depth, _ = operands(node)
    result = list(dims(indices))
    result.insert(attributes(node).get("axis", -1) % (len(result) + 1), *graph.elements(depth))
    return result


def _mel_weights(graph: Graph, node: Node) -> list[Size]:
    bins, length = (graph.elements(value)[0] for value in operands(node)[:2])
    return [sizes.quotient(length, 2) + 1, bins]


def _sized_by_input(graph: Graph, node: Node) -> list[Size]:
    return graph.elements(operands(node)[0])


_RULES: dict[str, Rule] = {
    "Concat": _concat,
    "Gemm": _gemm,
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    "MelWeightMatrix": _mel_weights,
    "OneHot": _one_hot,
    **dict.fromkeys(("Cast", "GroupNormalization", "MeanVarianceNormalization"), _same),
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool"), _window),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), _sized_by_input),
}
