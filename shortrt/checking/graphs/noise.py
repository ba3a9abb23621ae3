"""A graph that rounds otherwise: with a little noise on every float that it computes from its inputs.

That tips near ties and steps of quantisation, and spoils cancellations, as another order of summation would. Floats of
16 bits are rounded as they would be. The noise is an input, so one session serves for any number of runs.
"""

import itertools
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from shortrt.checking.graphs.exact import replace_nodes
from shortrt.checking.graphs.flow import HALVES, Types
from shortrt.compiler.frontends.onnx.reading import all_nodes, subgraphs
from shortrt.dtypes import Array

_INPUT = "\1noise"
_LENGTH = 16381  # a prime, so that the noise does not repeat with a tensor's rows

# Relative, by type: several times what one rounding does.
_NOISE: dict[int, float] = {
    TensorProto.DOUBLE: 1e-7,  # since attributes are float32
    TensorProto.FLOAT: 4e-6,
    TensorProto.FLOAT16: 2e-3,
    TensorProto.BFLOAT16: 4e-3,
}
_OF_A_SUM = 2e-5  # of the mean size of all the sums, since a small one has the errors of its large terms
_OF_A_CURVE = 5e-7  # absolute: approximations of these bounded functions are that far off near their zeros
_BEFORE_A_STEP = 1e-3  # relative, before quantising: enough to tip some steps in every run
_GROUP = 32  # numbers of a row that share a scale, where a product rounds them to 8 bits
_SMALLEST = 1e-37  # Devices flush what is smaller to zero.

_EXACT = {
    "Abs", "Ceil", "Clip", "Compress", "Concat", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "Flatten",
    "Floor", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Hardmax", "Identity", "If", "Loop", "Max",
    "MaxPool", "Min", "Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence", "Round",
    "Scan", "SequenceAt", "Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu",
    "Unique", "Unsqueeze", "Where",
}  # fmt: skip
# These keep whole numbers of any size exact, as when a mask is multiplied by -3e38.
_EXACT_ON_WHOLE = {
    "Add", "Cast", "CastLike", "CumSum", "Mul", "Range", "ReduceSum", "ScatterElements", "ScatterND", "Sub", "Sum",
}  # fmt: skip
# Parts of the names of operators.
_PRODUCTS = ("Attention", "Conv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_SUMS = (
    *_PRODUCTS, "Average", "CumSum", "DFT", "GridSample", "Linear", "Mean", "Norm", "ReduceL", "ReduceSum", "Resize",
    "RoiAlign", "STFT", "SVM", "TreeEnsemble",
)  # fmt: skip
_CURVES = ("Celu", "Cos", "Elu", "Erf", "Gelu", "Hard", "Log", "Mish", "Selu", "Sin", "Softplus", "Tan", "TreeEnsemble")
_UNDERFLOW = ("Exp", "Pow", "Reciprocal", "Softmax")
# By operator, the operand that decides on which side of a step a value falls. For integer arithmetic that is a scale.
_QUANTISERS = {
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"), 0),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm"), 1),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"), 1),
    "QLinearSoftmax": 1,
    "QLinearConcat": 0,
}


def oldest_opset(rounds_products: bool) -> int:
    """That has the operators and the types used here."""
    return 13 if rounds_products else 11


def draw(seed: int) -> Array:
    """An odd seed has the noise of the one before, negated, so that one of the two tips a near tie."""
    noise = np.random.default_rng(seed // 2).uniform(-1, 1, _LENGTH)
    return np.asarray(noise * (-1) ** seed, np.float32)


def in_bytes(model: ModelProto) -> set[str]:
    """The results of the products that may round their rows to 8 bits. An exact graph no longer says which."""
    allowed = (node for node in all_nodes(model) for x in node.attribute if (x.name, x.i) == ("accuracy_level", 4))
    return {node.output[0] for node in allowed if node.op_type == "MatMulNBits"}


def add_noise(model: ModelProto, types: Types, rounds_products: bool, rounds_rows: set[str]) -> None:
    """To an exact graph, which gets one more input. `rounds_products` rounds the operands of products to bfloat16."""
    writer = _Writer(types, rounds_products, rounds_rows)
    writer.rewrite(model.graph, set())
    model.graph.initializer.extend(writer.constants.values())
    model.graph.input.append(helper.make_tensor_value_info(_INPUT, TensorProto.FLOAT, [_LENGTH]))


def _is_one_of(node: NodeProto, parts: tuple[str, ...]) -> bool:
    return any(part in node.op_type for part in parts) and "izeLinear" not in node.op_type


class _Writer:
    def __init__(self, types: Types, rounds_products: bool, rounds_rows: set[str]) -> None:
        self._types, self._rounds_products, self._rounds_rows = types, rounds_products, rounds_rows
        self.constants: dict[str, TensorProto] = {}
        self._nodes: list[NodeProto] = []
        self._numbers = itertools.count()

    def rewrite(self, graph: GraphProto, outer: set[str]) -> None:
        """Sizes and constants are the same everywhere, so only what depends on an input is disturbed."""
        varying, nodes = outer | {value.name for value in graph.input}, list[NodeProto]()
        for node in graph.node:
            bodies = list(subgraphs(node))
            for body in bodies:
                self.rewrite(body, varying)
            self._nodes = nodes
            if node.op_type in ("Shape", "Size") or not (bodies or varying.intersection(node.input)):
                nodes.append(node)
                continue
            self._disturb_operands(node, varying)
            varying.update(node.output)
            nodes.append(node)
            for at, name in enumerate(node.output if node.op_type not in _EXACT else ()):
                if self._types.get(name) in _NOISE:
                    node.output[at] = f"{name}\1exact"
                    result = self._disturbed_result(node, node.output[at], self._types[name])
                    nodes.append(helper.make_node("Identity", [result], [name]))
        replace_nodes(graph, nodes)

    def _disturb_operands(self, node: NodeProto, varying: set[str]) -> None:
        elements = [self._types.get(name, 0) for name in node.input]
        if node.output[0] in self._rounds_rows:
            length = next(each.i for each in node.attribute if each.name == "K")
            node.input[0] = self._in_groups(self._scaled(node.input[0], TensorProto.FLOAT, _BEFORE_A_STEP), length)
            return
        if (at := _QUANTISERS.get(node.op_type)) is not None:
            if elements[at] in _NOISE and (at or node.input[at] in varying):
                node.input[at] = self._scaled(node.input[at], elements[at], _BEFORE_A_STEP)
            return
        if _is_one_of(node, _SUMS) and elements[0] in _NOISE and "TreeEnsemble" not in node.op_type:
            noisy = self._scaled(node.input[0], elements[0], _NOISE[elements[0]])
            node.input[0] = self._keeping_whole(node, node.input[0], noisy, elements[0])
        if self._rounds_products and _is_one_of(node, _PRODUCTS):
            for at in (at for at, element in enumerate(elements[:3]) if element == TensorProto.FLOAT):
                is_bias = at == 2 and node.op_type.endswith(("Conv", "ConvTranspose", "Gemm"))
                if not is_bias:
                    noisy = self._scaled(node.input[at], TensorProto.FLOAT, _NOISE[TensorProto.BFLOAT16] / 2)
                    node.input[at] = self._rounded(noisy, TensorProto.BFLOAT16)

    def _disturbed_result(self, node: NodeProto, x: str, element: int) -> str:
        noise, size = self._noise_like(x, element), self._add("Abs", x)
        bound = self._add("Mul", size, self._float(_NOISE[element], element))
        if _is_one_of(node, _SUMS):
            # An infinity, as of a mask, would make all the sums uncertain.
            finite = self._add(
                "Where", self._add("Less", size, self._float(1e30, element)), size, self._float(0, element)
            )
            mean = self._add("ReduceMean", finite, keepdims=0)
            bound = self._add("Add", bound, self._add("Mul", mean, self._float(_OF_A_SUM, element)))
        if _is_one_of(node, _CURVES):
            bound = self._add("Add", bound, self._float(_OF_A_CURVE, element))
        moved = self._add("Add", x, self._add("Mul", bound, noise))
        y = self._add("Where", self._add("Less", size, self._float(np.inf, element)), moved, x)
        if not _is_one_of(node, _CURVES) and node.op_type not in _UNDERFLOW:
            y = self._keeping_whole(node, x, y, element)
        if node.op_type in _UNDERFLOW:
            is_tiny = self._add("Less", size, self._float(_SMALLEST, element))
            y = self._add("Where", is_tiny, self._float(0, element), y)
        return self._rounded(y, element) if element in HALVES else y

    def _scaled(self, x: str, element: int, size: float) -> str:
        change = self._add("Mul", self._noise_like(x, element), self._float(size, element))
        return self._add("Mul", x, self._add("Add", change, self._float(1, element)))

    def _keeping_whole(self, node: NodeProto, x: str, noisy: str, element: int) -> str:
        """Noise on a mask would make any result pass. Its zeros and ones also come through a resize or a product."""
        is_noisy = self._add("Less", self._add("Floor", x), x)
        if node.op_type not in _EXACT_ON_WHOLE:
            is_noisy = self._add("Or", is_noisy, self._add("Greater", self._add("Abs", x), self._float(1, element)))
        return self._add("Where", is_noisy, noisy, x)

    def _in_groups(self, x: str, length: int) -> str:
        """Rounded to 8 bits, with a scale for each group. ONNX Runtime does so only where it can pack the weights."""
        add, padded = self._add, length + -length % _GROUP

        def whole(*numbers: int) -> str:
            return self._constant(list(numbers), np.int64)

        rows = add("Pad", add("Reshape", x, whole(-1, length)), whole(0, 0, 0, padded - length))
        groups = add("Reshape", rows, whole(-1, 1, _GROUP))
        step = add("Div", add("GlobalMaxPool", add("Abs", groups)), self._float(127, TensorProto.FLOAT))
        step = add("Max", step, self._float(_SMALLEST, TensorProto.FLOAT))
        rows = add("Reshape", add("Mul", add("Round", add("Div", groups, step)), step), whole(-1, padded))
        return add("Reshape", add("Slice", rows, whole(0), whole(length), whole(1)), add("Shape", x))

    def _rounded(self, x: str, element: int) -> str:
        return self._add("Cast", self._add("Cast", x, to=element), to=TensorProto.FLOAT)

    def _noise_like(self, x: str, element: int) -> str:
        """A stretch of the repeated noise that broadcasts to `x`. Reshape would misread a size of 0."""
        add, one, shape = self._add, self._constant([1], np.int64), self._add("Shape", x)
        shape = add("Where", add("Equal", shape, self._constant([0], np.int64)), one, shape)
        count = add("ReduceProd", add("Concat", shape, one, axis=0))
        start = self._constant([next(self._numbers) * 7919 % _LENGTH], np.int64)
        end = add("Add", start, count)
        repeats = add("Add", add("Div", end, self._constant([_LENGTH], np.int64)), one)
        noise = add("Reshape", add("Slice", add("Tile", _INPUT, repeats), start, end), shape)
        return add("Cast", noise, to=element) if element == TensorProto.DOUBLE else noise

    def _float(self, value: float, element: int) -> str:
        return self._constant(value, np.float64 if element == TensorProto.DOUBLE else np.float32)

    def _constant(self, value: Any, dtype: type) -> str:
        if (name := f"\1{dtype.__name__} {value}") not in self.constants:
            self.constants[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [f"\1noise{next(self._numbers)}"], **attributes))
        return str(self._nodes[-1].output[0])
