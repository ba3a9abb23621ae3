"""Rules that replace what exporters and the opset upgrade write with forms that fuse and vectorise.

Each has a pattern, for onnxscript's matcher, and a function that gives the replacement if its conditions hold.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
from onnx_ir import Node, Value
from onnxscript.rewriter.pattern import Pattern

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import (
    OWN,
    Graph,
    Result,
    attributes,
    constant,
    dims,
    dtype,
    kind,
    label,
    only_user,
    operands,
    rank,
    scalar,
)
from shortrt.compiler.graph.operators.pools import padding
from shortrt.compiler.graph.operators.shaping import permutation, reshape
from shortrt.dtypes import Array

Replacement = Callable[..., Value | None]
_RULES: dict[str, list[tuple[Pattern, Replacement]]] = defaultdict(list)
_REST: dict[str, Any] = {"_allow_other_inputs": True}


def simplify(graph: Graph, node: Node) -> Result:
    for pattern, replacement in _RULES.get(kind(node), ()):
        assert node.graph is not None
        match = pattern.match(graph.model, node.graph, node, check_nodes_are_removable=False)
        # The pattern's nodes, from the last to the first.
        if match and (result := replacement(graph, *match.nodes)) is not None:
            return result
    return None


def _rule(root: str, pattern: Callable[..., Any]) -> Callable[[Replacement], Replacement]:
    def register(replacement: Replacement) -> Replacement:
        _RULES[root].append((Pattern(pattern), replacement))
        return replacement

    return register


def _reshaped(op: Any, x: Any) -> Any:
    return op.Reshape(x, _domain=OWN, **_REST)


def _first(node: Node) -> Value:
    value: Value = operands(node)[0]
    return value


@_rule("Pow", lambda op, x, exponent: op.Pow(x, exponent))
def multiply_out(graph: Graph, power: Node) -> Value | None:
    """x^2 and x^3, of layer normalisation and GELU."""
    x, exponent = operands(power)
    if scalar(exponent) not in (2, 3) or rank(exponent) > rank(x):
        return None
    square = graph.add("Mul", x, x)
    return square if scalar(exponent) == 2 else graph.add("Mul", square, x)


@_rule("Mul", lambda op, a, b: op.Mul(a, b))
def whole_gelu(graph: Graph, product: Node) -> Value | None:
    """x (erf(x / sqrt 2) + 1) / 2, as exporters spell it before opset 20. The operator takes half as long."""
    result = product.outputs[0]
    for inner, outer in permutations(operands(product)) if dtype(result) == np.float32 else ():
        for x, gate, half in permutations([*_given(inner, "Mul"), outer]) if _given(inner, "Mul") else ():
            if scalar(half) == 0.5 and dims(x) == dims(result) and _is_gate(gate, x):
                return graph.add("Gelu", x)
    return None


def _given(value: Value, operator: str) -> list[Value]:
    """The operands from which this operator computes a value, or none."""
    node = value.producer()
    return operands(node) if node is not None and kind(node) == operator else []


def _is_gate(gate: Value, x: Value) -> bool:
    """Whether it is erf(x / sqrt 2) + 1."""
    curves = [curve for curve, one in permutations(_given(gate, "Add"), 2) if scalar(one) == 1]
    for scaled in (each for curve in curves for each in _given(curve, "Erf")):
        numbers = [(scalar(b), math.sqrt(0.5)) for a, b in permutations(_given(scaled, "Mul"), 2) if a is x]
        if (quotient := _given(scaled, "Div")) and quotient[0] is x:
            numbers.append((scalar(quotient[1]), math.sqrt(2)))
        return any(math.isclose(number or 0, wanted, rel_tol=2e-7) for number, wanted in numbers)
    return False


@_rule(f"{OWN}.Reshape", lambda op, x: _reshaped(op, op.Softmax(_reshaped(op, x))))
def unflatten_softmax(graph: Graph, restore: Node, softmax: Node, flatten: Node) -> Value | None:
    """The upgrade from opset 12 flattens the operand of a Softmax, needlessly on the last axis."""
    x, flat = _first(flatten), _first(softmax)
    if attributes(softmax).get("axis", -1) not in (-1, rank(flat) - 1) or dims(flat)[-1:] != dims(x)[-1:]:
        return None
    return reshape(graph, graph.add("Softmax", x, axis=-1), dims(restore.outputs[0]))


@_rule(f"{OWN}.Reshape", lambda op, x: _reshaped(op, op.Transpose(_reshaped(op, x))))
def transpose_in_place(graph: Graph, restore: Node, transpose: Node, flatten: Node) -> Value | None:
    """PyTorch transposes the keys of attention with their leading axes merged."""
    x = _first(flatten)
    *batch, rows, columns = (1, 1, *dims(x))[min(2, rank(x)) :]
    merged = permutation(transpose) == [0, 2, 1] and dims(_first(transpose))[1:] == (rows, columns)
    if not merged or rank(x) < 3 or dims(restore.outputs[0]) != (*batch, columns, rows):
        return None
    return graph.add("Transpose", x, perm=[*range(len(batch)), rank(x) - 1, rank(x) - 2])


@_rule(f"{OWN}.Reshape", lambda op, x: _reshaped(op, op.Gemm(_reshaped(op, x), **_REST)))
def unflatten_product(graph: Graph, restore: Node, gemm: Node, flatten: Node) -> Value | None:
    """A Gemm between reshapes could not take the activation that follows it into its kernel."""
    x, (flat, weights, bias), options = _first(flatten), operands(gemm, 3), attributes(gemm)
    result, values = restore.outputs[0], constant(weights)
    plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
    alone = len(set(map(label, gemm.outputs[0].consumers()))) == 1  # the Reshape of the source is still there too
    if not plain or values is None or not alone or (bias and rank(bias) > 1):
        return None
    if dims(result)[-1:] != dims(gemm.outputs[0])[1:] or dtype(x) != np.float32:
        return None
    x = reshape(graph, x, [*dims(result)[:-1], dims(flat)[1]])
    product = graph.add("MatMul", x, values.T if options.get("transB") else weights)
    return product if bias is None else graph.add("Add", product, bias)


@_rule("BatchNormalization", lambda op, x: op.BatchNormalization(x, **_REST))
def scale_and_shift(graph: Graph, normalization: Node) -> Value | None:
    """With constant statistics it is a Mul and an Add, which the kernel before it can do."""
    (x, *given), options = operands(normalization), attributes(normalization)
    arrays = [array.astype(np.float64) for array in map(constant, given) if array is not None]
    if len(arrays) < 4 or options.get("training_mode") or len(normalization.outputs) > 1 or rank(x) < 2:
        return None
    gain, bias, mean, variance = (array.reshape(-1, *[1] * (rank(x) - 2)) for array in arrays)
    scale = gain / np.sqrt(variance + options.get("epsilon", 1e-5))
    shift = bias - mean * scale
    if only_user(x) is normalization and (folded := _scaled_convolution(graph, x, scale, shift)) is not None:
        return folded
    return graph.add("Add", graph.add("Mul", x, scale.astype(dtype(x))), shift.astype(dtype(x)))


def _scaled_convolution(graph: Graph, y: Value, scale: Array, shift: Array) -> Value | None:
    """If `y` comes from a convolution with constant weights, those can take the scale and the shift."""
    convolution = y.producer()
    if convolution is None or kind(convolution) != "Conv" or dtype(y) != np.float32:
        return None
    x, weights, bias = operands(convolution, 3)
    taps, offsets = constant(weights), np.zeros(()) if bias is None else constant(bias)
    if taps is None or offsets is None:
        return None
    taps, offsets = taps * scale[:, None], offsets * scale.ravel() + shift.ravel()
    result: Value = graph.again(convolution, x, taps.astype(np.float32), offsets.astype(np.float32))[0]
    return result


@_rule("Conv", lambda op, x: op.Conv(op.Pad(x, _domain=OWN, **_REST), **_REST))
def pad_in_convolution(graph: Graph, convolution: Node, pad: Node) -> Value | None:
    """Zeros around an image, as exporters from TensorFlow add them."""
    (x, filler, *_), (padded, weights, *bias), widths = operands(pad), operands(convolution), pad.meta["formulas"]
    before, after = widths[: rank(x)], widths[rank(x) :]
    own = padding(attributes(convolution), dims(weights)[2:], dims(padded)[2:])
    if scalar(filler) != 0 or not sizes.is_fixed([*widths, *own[0], *own[1]]) or any(before[:2] + after[:2]):
        return None
    pads = np.add([before[2:], after[2:]], own).ravel().tolist()
    result: Value = graph.again(convolution, x, weights, *bias, pads=pads, auto_pad=None)[0]
    return result


@_rule("Cast", lambda op, x: op.Cast(op.MatMulInteger(x, **_REST), to=1))
@_rule("Cast", lambda op, x: op.Cast(op.ConvInteger(x, **_REST), to=1))
def multiply_as_floats(graph: Graph, cast: Node, product: Node) -> Value | None:
    """A quantised product, in the one form for which kernels are chosen.

    The terms are whole numbers, so every sum below 2^24 is exact, and the cast would have rounded the larger ones.
    """
    x, weights, x_zero, weights_zero = operands(product, 4)
    values, offset = constant(weights), np.zeros(()) if weights_zero is None else constant(weights_zero)
    if values is None or offset is None or (x_zero is not None and dims(x_zero) not in ((), (1,))):
        return None
    if kind(product) == "ConvInteger":
        offset = offset.reshape(-1, *[1] * (values.ndim - 1))
    x = graph.add("DequantizeLinear", x, np.float32(1), x_zero)
    real = values.astype(np.float32) - offset.astype(np.float32)
    return graph.add(product.op_type.removesuffix("Integer"), x, real, **attributes(product))
