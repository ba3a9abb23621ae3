"""Functions of one element whose formulas in IREE overflow, cancel or drop a NaN, in forms that do not."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph.core import Graph, Result, attributes, dims, dtype, kind, operands, rank, scalar
from shortrt.compiler.graph.operators.shaping import expand, reshape
from shortrt.compiler.graph.operators.tensors import bitcast

_HUGE = 1e9  # from here on, x^2 + 1 is x^2
_TAU = Fraction("6.28318530717958647692528676656")


def _is_float(x: Value) -> bool:
    return "float" in dtype(x).name


def log1p(graph: Graph, x: Value) -> Value:
    """log(1 + x) for a finite x >= 0. The quotient undoes the rounding of the sum."""
    add = graph.add
    rounded = add("Add", x, 1)
    corrected = add("Mul", add("Log", rounded), add("Div", x, add("Sub", rounded, 1)))
    return add("Where", add("Equal", rounded, 1), x, corrected)


def _inverse_hyperbolic(graph: Graph, node: Node) -> Result:
    add, (x,) = graph.add, operands(node)
    if kind(node) == "Asinh":
        size = add("Abs", x)
        square = add("Mul", x, x)
        near = log1p(graph, add("Add", size, add("Div", square, add("Add", add("Sqrt", add("Add", square, 1)), 1))))
    else:
        size, excess = x, add("Sub", x, 1)
        near = log1p(graph, add("Add", excess, add("Mul", add("Sqrt", excess), add("Sqrt", add("Add", x, 1)))))
    value = add("Where", add("Greater", size, _HUGE), add("Add", add("Log", size), math.log(2)), near)
    return add("Where", add("Less", x, 0), add("Neg", value), value)


def _hyperbolic(graph: Graph, node: Node) -> Result:
    """e^x overflows before its half does, and near zero the two terms of sinh cancel."""
    add, (x,) = graph.add, operands(node)
    root = add("Exp", add("Mul", add("Abs", x), 0.5))
    rising = add("Mul", add("Mul", root, 0.5), root)
    cosh = add("Add", rising, add("Div", 0.25, rising))
    return cosh if kind(node) == "Cosh" else add("Mul", cosh, add("Tanh", x))


def _pieces(number: Fraction, count: int) -> list[float]:
    """A number as a sum of floats of 11 bits, whose products with a whole number of 13 bits are exact in float32."""
    found = []
    for _ in range(count):
        mantissa, exponent = math.frexp(number)
        found.append(math.ldexp(round(mantissa * 2**11), exponent - 11))
        number -= Fraction(found[-1])
    return found


def _periodic(graph: Graph, node: Node) -> Result:
    """IREE takes whole turns off an angle with one rounded product, which is 0.003 out at 100,000.

    Here each product is exact. Beyond 2^24 turns, floats lie more than a turn apart, and an angle gives NaN as an
    infinite one does.
    """
    add, (x,) = graph.add, operands(node)
    if dtype(x) != np.float32:
        return None
    turns = add("Floor", add("Add", add("Mul", x, float(1 / _TAU)), 0.5))
    coarse = add("Mul", add("Floor", add("Add", add("Mul", turns, 2.0**-12), 0.5)), 2.0**12)
    rest = x
    for piece in _pieces(_TAU, 4):
        for part in (coarse, add("Sub", turns, coarse)):
            rest = add("Sub", rest, add("Mul", part, piece))
    # IREE would add a quarter turn to a small negative angle, and lose its digits.
    (y,) = graph.again(node, add("Where", add("Less", add("Abs", x), float(_TAU * 2**24)), add("Abs", rest), np.nan))
    return y if kind(node) == "Cos" else add("Where", add("Less", rest, 0), add("Neg", y), y)


def _long_division(graph: Graph, x: Value, divisor: Value) -> Value:
    """The remainder of float32 values, from their mantissas. A GPU's own instruction subtracts a rounded multiple."""
    add = graph.add

    def parts(number: Value) -> tuple[Value, Value]:
        bits = graph.cast(bitcast(graph, add("Abs", number), np.int32), np.int64)
        exponent = add("Max", bits / 2**23, 1)
        return bits - (exponent - 1) * 2**23, exponent

    (rest, high), (mantissa, low) = parts(x), parts(divisor)
    gap = high - low
    for _ in range(7):  # the exponents differ by 253 at most, and int64 has room for 39 more bits
        step = add("Min", add("Max", gap, 0), 39)
        rest = add("Mod", add("BitShift", rest, step, direction="LEFT"), add("Max", mantissa, 1))
        gap = gap - step
    power = bitcast(graph, graph.cast(low * 2**23, np.int32), np.float32)
    size = graph.cast(rest, np.float32) * 2.0**-23 * power
    result = add("Where", add("Less", x, 0), add("Neg", size), size)
    result = add("Where", add("Less", add("Abs", x), add("Abs", divisor)), x, result)
    is_defined = add("And", add("Less", add("Abs", x), np.inf), add("Greater", add("Abs", divisor), 0))
    return add("Where", is_defined, result, np.nan)


def _modulo(graph: Graph, node: Node) -> Result:
    """IREE subtracts a rounded multiple, where the exact remainder is wanted."""
    (result,) = node.outputs
    is_exact = dtype(result) == np.float32 or (dtype(result) == np.float64 and graph.machine)
    if not is_exact or not attributes(node).get("fmod"):
        return None
    if not graph.machine:
        return _long_division(graph, *operands(node))
    for value in operands(node):
        for size, whole in zip(reversed(dims(value)), reversed(dims(result)), strict=False):
            graph.require_equal([whole if size == 1 else size], [whole])
    return graph.own(
        "Remainder", [expand(graph, x, dims(result)) for x in operands(node)], (), dtype(result), dims(result)
    )


def _power(graph: Graph, node: Node) -> Result:
    """IREE forgets the axes of an exponent that has one element."""
    x, exponent = operands(node)
    missing = rank(exponent) - rank(x)
    return graph.again(node, reshape(graph, x, (1,) * missing + dims(x)), exponent) if missing > 0 else None


def _softplus(graph: Graph, node: Node) -> Result:
    add, (x,) = graph.add, operands(node)
    return add("Add", add("Relu", x), log1p(graph, add("Exp", add("Neg", add("Abs", x)))))


def gelu(graph: Graph, node: Node) -> Result:
    """Far below zero, 1 + tanh(u) cancels. It is twice the sigmoid of 2u."""
    add, (x,) = graph.add, operands(node)
    if attributes(node).get("approximate") != "tanh":
        return None
    inner = add("Mul", add("Mul", x, math.sqrt(8 / math.pi)), add("Add", add("Mul", add("Mul", x, x), 0.044715), 1))
    return add("Mul", x, add("Sigmoid", inner))


def clip(graph: Graph, node: Node) -> Result:
    """IREE gives a bound for NaN."""
    x, *bounds = operands(node)
    if not _is_float(x):
        return None
    for beyond, bound in zip(("Less", "Greater"), bounds, strict=False):
        if bound is not None:
            bound = reshape(graph, bound, [])
            x = graph.add("Where", graph.add(beyond, x, bound), bound, x)
    return [x]


def _keep_nans(graph: Graph, node: Node) -> Result:
    """Several operands are also taken in pairs, since IREE gives the result so far the shape of the last."""
    inputs = operands(node)
    if kind(node) == "Sign":
        (result,) = graph.again(node, *inputs)
    else:
        result = functools.reduce(lambda a, b: graph.again(node, a, b)[0], inputs)
    for value in inputs if _is_float(result) and result is not inputs[0] else ():
        result = graph.add("Where", graph.add("IsNaN", value), value, result)
    return [result]


def _compare_with_itself(graph: Graph, node: Node) -> Result:
    """IREE takes it that every number equals itself."""
    a, b = operands(node)
    return graph.add("Not", graph.add("IsNaN", a)) if a is b and _is_float(a) else None


def _shift(graph: Graph, node: Node) -> Result:
    """In LLVM, a shift by the whole width or more is undefined."""
    add, (x, amount) = graph.add, operands(node)
    most, signed = 8 * dtype(x).itemsize - 1, dtype(x).kind == "i"
    if (fixed := scalar(amount)) is not None and 0 <= fixed <= most and not signed:
        return None
    within = add("And", add("GreaterOrEqual", amount, 0), add("LessOrEqual", amount, most))
    amount = add("Where", within, amount, 0)
    if not signed or attributes(node)["direction"] == "LEFT":
        return add("Where", within, *graph.again(node, x, amount), 0)
    # IREE shifts zeros in. The complement of a negative number has those on top.
    sign = add("Where", add("Less", x, 0), graph.constant(-1, dtype(x)), 0)
    (shifted,) = graph.again(node, add("BitwiseXor", x, sign), amount)
    return add("BitwiseXor", add("Where", within, shifted, 0), sign)


def _logarithm(graph: Graph, node: Node) -> Result:
    """Log1p and Expm1, by Kahan's corrections."""
    add, (given,) = graph.add, operands(node)
    x = given if dtype(given) == np.float64 else graph.cast(given, np.float32)
    if kind(node) == "Log1p":
        return graph.cast(add("Where", add("Greater", x, _HUGE), add("Log", x), log1p(graph, x)), dtype(given))
    power = add("Exp", x)
    near = add("Where", add("Equal", power, 1), x, (power - 1) * x / add("Log", power))
    return graph.cast(add("Where", add("Less", add("Abs", x), 1), near, power - 1), dtype(given))


LOGARITHMS: dict[str, Callable[[Graph, Node], Result]] = dict.fromkeys(("Expm1", "Log1p"), _logarithm)
ELEMENTARY: dict[str, Callable[[Graph, Node], Result]] = {
    "Softplus": _softplus,
    "Softsign": lambda graph, node: graph.add("Div", *node.inputs, graph.add("Add", graph.add("Abs", *node.inputs), 1)),
    **dict.fromkeys(("Acosh", "Asinh"), _inverse_hyperbolic),
    **dict.fromkeys(("Cosh", "Sinh"), _hyperbolic),
    **dict.fromkeys(("Cos", "Sin", "Tan"), _periodic),
    **dict.fromkeys(("Max", "Min", "Sign"), _keep_nans),
    **dict.fromkeys(("Equal", "GreaterOrEqual", "LessOrEqual"), _compare_with_itself),
    "Sum": lambda graph, node: [functools.reduce(functools.partial(graph.add, "Add"), operands(node))],
    "Pow": _power,
    "Mod": _modulo,
    "BitShift": _shift,
}
