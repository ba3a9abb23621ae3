"""The element-wise operators by ONNX's names, and the choice of a formula by the operands' types."""

import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shortrt.dtypes import DType, kind
from shortrt.kernels.arithmetic import activations, angles, exponentials, floats, logarithms, powers, remainders
from shortrt.kernels.arithmetic.conversions import FLOAT32, FLOAT64, convert, is_narrow, known, wrapped
from shortrt.kernels.arithmetic.integers import Integers
from shortrt.kernels.language.values import Code, Operand, Value

Formula = Callable[..., Value]


class Operator(NamedTuple):
    """Formulas take the operands, then the attributes by keyword. That for integers takes their `Integers` first.

    Without a formula of their own, bools are computed as bytes, and integers as floats.
    """

    cost: int  # about how many instructions float32 takes
    floats: Formula | None
    integers: Formula | None = None
    bools: Formula | None = None


def _same(formula: Formula) -> Formula:
    """For integers with or without a sign."""
    return lambda _, *operands: formula(*operands)


def _compare(predicate: str) -> Formula:
    return lambda a, b: a.code.compare(predicate, a, b)


def _maximum(a: Value, b: Value) -> Value:
    return a.code.select(floats.is_nan(b), b, a.code.at_least(a, b))


def _minimum(a: Value, b: Value) -> Value:
    return a.code.select(floats.is_nan(b), b, a.code.at_most(a, b))


def _clip(x: Value, low: "Operand | None" = None, high: "Operand | None" = None) -> Value:
    x = x if low is None else x.code.at_least(x, low)
    return x if high is None else x.code.at_most(x, high)


def _sign(x: Value) -> Value:
    k = x.code
    return k.select(k.compare("ogt", x, 0), 1, k.select(k.compare("olt", x, 0), -1, abs(x)))


def _is_infinite(x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    k = x.code
    if not detect_negative and not detect_positive:
        return k.lift(0, "i1", x.lanes)
    if detect_negative and detect_positive:
        return k.compare("oeq", abs(x), math.inf)
    return k.compare("oeq", x, math.inf if detect_positive else -math.inf)


def _select(condition: Value, a: Value, b: Value) -> Value:
    return condition.code.select(condition, a, b)


def _never(_: Integers, x: Value, **attributes: int) -> Value:
    return x.code.lift(0, "i1", x.lanes)


_UNCHANGED = _same(lambda x: x)
_LOGIC: dict[str, Formula] = {"And": python.and_, "Or": python.or_, "Xor": python.xor, "Not": python.invert}
OPERATORS: dict[str, Operator] = {
    "Add": Operator(1, python.add, _same(python.add)),
    "Sub": Operator(1, python.sub, _same(python.sub)),
    "Mul": Operator(1, python.mul, _same(python.mul)),
    "Div": Operator(8, python.truediv, Integers.quotient),
    "Mod": Operator(80, remainders.modulo, Integers.modulo),
    "Pow": Operator(120, powers.power),
    "Neg": Operator(1, python.neg, _same(python.neg)),
    "Abs": Operator(1, abs, Integers.absolute),
    "Sign": Operator(4, _sign, Integers.sign),
    "Reciprocal": Operator(8, lambda x: 1 / x),
    "Sqrt": Operator(12, lambda x: x.code.root(x)),
    "Floor": Operator(2, floats.floor, _UNCHANGED),
    "Ceil": Operator(2, floats.ceil, _UNCHANGED),
    "Round": Operator(2, floats.round_to_even, _UNCHANGED),
    "Max": Operator(3, _maximum, Integers.maximum, python.or_),
    "Min": Operator(3, _minimum, Integers.minimum, python.and_),
    "Clip": Operator(2, _clip, Integers.clip),
    "Where": Operator(1, _select),
    "Equal": Operator(1, _compare("oeq"), _same(_compare("eq")), lambda a, b: ~(a ^ b)),
    "Less": Operator(1, _compare("olt"), Integers.is_less),
    "Greater": Operator(1, _compare("ogt"), lambda integers, a, b: integers.is_less(b, a)),
    "LessOrEqual": Operator(1, _compare("ole"), lambda integers, a, b: ~integers.is_less(b, a)),
    "GreaterOrEqual": Operator(1, _compare("oge"), lambda integers, a, b: ~integers.is_less(a, b)),
    "IsNaN": Operator(1, floats.is_nan, _never),
    "IsInf": Operator(2, _is_infinite, _never),
    **{name: Operator(1, None, None, formula) for name, formula in _LOGIC.items()},
    **{f"Bitwise{name}": Operator(1, None, _same(formula), formula) for name, formula in _LOGIC.items()},
    "BitShift": Operator(3, None, Integers.shift),
    "Exp": Operator(18, exponentials.exp),
    # Two short cuts for a softmax, which ONNX lacks: a maximum that passes over NaN, and e^x for x <= 0.
    "MaxOfNumbers": Operator(1, lambda a, b: a.code.at_least(a, b)),
    "ExpOfNegative": Operator(12, exponentials.exp_of_negative),
    "Expm1": Operator(20, exponentials.expm1),
    "Sinh": Operator(36, exponentials.sinh),
    "Cosh": Operator(28, exponentials.cosh),
    "Tanh": Operator(24, exponentials.tanh),
    "Erf": Operator(28, exponentials.erf),
    "Log": Operator(34, logarithms.log),
    "Log1p": Operator(48, logarithms.log1p),
    "Asinh": Operator(76, logarithms.asinh),
    "Acosh": Operator(70, logarithms.acosh),
    "Atanh": Operator(60, logarithms.atanh),
    "Sin": Operator(28, angles.sin),
    "Cos": Operator(28, angles.cos),
    "Tan": Operator(36, angles.tan),
    "Asin": Operator(30, angles.asin),
    "Acos": Operator(32, angles.acos),
    "Atan": Operator(26, angles.atan),
    "Relu": Operator(1, activations.relu, Integers.relu),
    "LeakyRelu": Operator(2, activations.leaky_relu),
    "PRelu": Operator(2, activations.prelu, Integers.leaky_relu),
    "ThresholdedRelu": Operator(2, activations.thresholded_relu),
    "Shrink": Operator(5, activations.shrink),
    "Sigmoid": Operator(24, activations.sigmoid),
    "HardSigmoid": Operator(3, activations.hard_sigmoid),
    "HardSwish": Operator(4, activations.hard_swish),
    "Gelu": Operator(24, activations.gelu),
    "Elu": Operator(23, activations.elu),
    "Selu": Operator(24, activations.selu),
    "Celu": Operator(31, activations.celu),
    "Softplus": Operator(32, activations.softplus),
    "LogAddExp": Operator(36, activations.log_add_exp),
    "Softsign": Operator(10, activations.softsign),
    "Mish": Operator(30, activations.mish),
}


def cost(operator: str) -> int:
    return OPERATORS[operator].cost


def compute(
    k: Code, operator: str, operands: Sequence[Value | None], dtypes: Sequence[DType | None], **attributes: Any
) -> Value:
    """An operator with ONNX's attributes and meaning. Only a bound of Clip may be None."""
    values: Sequence[Any] = operands
    types: Sequence[Any] = dtypes
    if operator == "Where":  # bits of any type
        return _select(*values)
    if operator == "Pow":
        return _power(k, values[0], values[1], types[0], types[1])
    formulas, dtype = OPERATORS[operator], types[0]
    if kind(dtype) == "b" and formulas.bools:
        return formulas.bools(*values)
    if kind(dtype) in "biu" and formulas.integers:
        working = np.dtype(np.uint8) if kind(dtype) == "b" else dtype
    else:
        working = _float_for(dtype)
    values = [None if x is None else convert(k, x, given, working) for x, given in zip(values, types, strict=True)]
    if kind(working) == "f":
        assert formulas.floats, f"{operator} does not take {dtype}"
        result = formulas.floats(*values, **attributes)
    else:
        assert formulas.integers
        result = formulas.integers(Integers(working), *values, **attributes)
    return result if result.element == "i1" else convert(k, wrapped(result, working), working, dtype)


def _float_for(dtype: DType) -> DType:
    """The shorter of the two floats that registers hold, if it has every value of a type."""
    return FLOAT32 if dtype == FLOAT32 or dtype.itemsize < 4 else FLOAT64


def _power(k: Code, x: Value, y: Value, dtype: DType, exponents: DType) -> Value:
    is_whole = kind(exponents) in "iu"
    if is_whole and kind(dtype) in "iu":
        return wrapped(Integers(dtype).power(x, y, Integers(exponents)), dtype)
    working = _float_for(dtype) if is_whole or is_narrow(exponents) else max(_float_for(dtype), _float_for(exponents))
    base, fixed = convert(k, x, dtype, working), known(y, exponents)
    result = None if fixed is None else powers.fixed_power(base, fixed)
    if result is None:
        result = powers.power(base, convert(k, y, exponents, working), k.compare("ne", y & 1, 0) if is_whole else None)
    return convert(k, result, working, dtype)
