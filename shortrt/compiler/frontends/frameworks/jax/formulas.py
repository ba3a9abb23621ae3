"""StableHLO's functions of real elements, with XLA's results where ONNX has no such operator or leaves them open."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, working_type
from shortrt.dtypes import BITS, DType, kind

_BOOL = np.dtype(bool)


def _method(name: str, result: DType | None = None) -> Callable[..., "Number"]:
    return lambda self, *others: self.apply(name, *others, dtype=result)


def _reflected(name: str) -> Callable[..., "Number"]:
    return lambda self, other: self.lift(other).apply(name, self)


def _logical(name: str) -> Callable[..., "Number"]:
    return lambda self, *others: self.apply(name if self.dtype == _BOOL else f"Bitwise{name}", *others)


@dataclass(frozen=True, eq=False)
class Number:
    """Each element of a tensor, for use in a formula. Python's numbers beside it have its type."""

    term: Term
    dtype: DType
    known: float | None = None  # the value of all elements

    def lift(self, other: "Number | float") -> "Number":
        if isinstance(other, Number):
            return other
        return Number(self.term.writer.lift(np.asarray(other).astype(self.dtype)), self.dtype)

    def apply(self, name: str, *others: "Number | float", dtype: DType | None = None, **options: Any) -> "Number":
        term = self.term.writer.add(name, self.term, *(self.lift(each).term for each in others), **options)
        return Number(term, self.dtype if dtype is None else dtype)

    def to(self, dtype: Any) -> "Number":
        if dtype == self.dtype:
            return self
        return Number(self.term.writer.cast(Tensor(self.term, (), self.dtype), dtype), np.dtype(dtype))

    def view(self, dtype: Any) -> "Number":
        """The same bits as another type, or as the signed or unsigned integers of their width for "i" or "u"."""
        dtype = np.dtype(f"{dtype}{self.dtype.itemsize}" if isinstance(dtype, str) else dtype)
        if "f" not in (kind(dtype), kind(self.dtype)):
            return self.to(dtype)
        return self.apply("BitCast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    __add__ = __radd__ = _method("Add")
    __mul__ = __rmul__ = _method("Mul")
    __sub__, __rsub__ = _method("Sub"), _reflected("Sub")
    __truediv__, __rtruediv__ = _method("Div"), _reflected("Div")
    __and__, __or__, __xor__, __invert__ = _logical("And"), _logical("Or"), _logical("Xor"), _logical("Not")
    __lt__, __le__ = _method("Less", _BOOL), _method("LessOrEqual", _BOOL)
    __gt__, __ge__ = _method("Greater", _BOOL), _method("GreaterOrEqual", _BOOL)
    __abs__, equals, is_nan = _method("Abs"), _method("Equal", _BOOL), _method("IsNaN", _BOOL)

    def __neg__(self) -> "Number":
        return self.apply("Neg") if kind(self.dtype) == "f" else 0 - self

    def __lshift__(self, count: "Number | int") -> "Number":
        return self.apply("BitShift", count, direction="LEFT")

    def __rshift__(self, count: "Number | int") -> "Number":
        return self.apply("BitShift", count, direction="RIGHT")


def where(condition: Number, chosen: Number | float, other: Number | float) -> Number:
    typed = chosen if isinstance(chosen, Number) else other
    assert isinstance(typed, Number)
    return condition.apply("Where", typed.lift(chosen), typed.lift(other), dtype=typed.dtype)


def widened(x: Number) -> Number:
    return x.to(np.float32) if kind(x.dtype) == "f" and x.dtype.itemsize < 4 else x


def _has_minus(x: Number) -> Number:
    return x.view("i") < 0


def with_sign_of(size: Number, x: Number) -> Number:
    return where(_has_minus(x), -size, size)


def _mirrored(bits: Number) -> Number:
    """The bits of negative floats count the wrong way. Doing this twice restores them."""
    return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def order_key(x: Number) -> Number:
    """Signed integers of at least 32 bits in the same order. That of floats is -NaN, -inf, -0, 0, inf, NaN."""
    if kind(x.dtype) == "f":
        return _mirrored(widened(x).view("i"))
    if x.dtype.itemsize < 4:
        return x.to(np.int32)
    signed = x.view("i")
    return signed if x.dtype == signed.dtype else signed ^ np.iinfo(signed.dtype).min


def from_order_key(key: Number, dtype: DType) -> Number:
    if kind(dtype) == "f":
        return _mirrored(key).view("f").to(dtype)
    return (key ^ np.iinfo(key.dtype).min if kind(dtype) == "u" and dtype.itemsize >= 4 else key).to(dtype)


def compare(direction: str, a: Number, b: Number) -> Number:
    if a.dtype == _BOOL:
        a, b = a.to(np.int32), b.to(np.int32)
    if direction in ("EQ", "NE"):
        return a.equals(b) if direction == "EQ" else ~a.equals(b)
    result: Number = getattr(operator, direction.lower())(a, b)
    return result


def convert(x: Number, dtype: DType) -> Number:
    """A float beyond an integer type gives the nearest integer, and NaN gives 0."""
    if kind(x.dtype) != "f" or kind(dtype) not in "iu":
        return x.to(dtype)
    x, limits = widened(x), ml_dtypes.iinfo(dtype)
    low, beyond = float(limits.min), float(limits.max + 1)  # both are exact as floats
    inside = where((x > low) & (x < beyond), x, 0).to(working_type(dtype))
    return where(x >= beyond, limits.max, where(x <= low, limits.min, inside)).to(dtype)


def _cannot_trap(divisor: Number) -> bool:
    return kind(divisor.dtype) == "f" or divisor.known not in (None, 0, -1)


def _safe(divisor: Number) -> Number:
    """A divisor of 0 is a fault of the call. ONNX Runtime, which folds constants, traps on the least number over -1."""
    traps = divisor.equals(0) | divisor.equals(-1) if kind(divisor.dtype) == "i" else divisor.equals(0)
    return where(traps, 1, divisor)


def _divide(a: Number, b: Number) -> Number:
    """An integer over zero has all bits set."""
    if _cannot_trap(b):
        return a / b
    quotient = a / _safe(b)
    if kind(b.dtype) == "i":
        quotient = where(b.equals(-1), -a, quotient)
    return where(b.equals(0), -1, quotient)


def _remainder(a: Number, b: Number) -> Number:
    if _cannot_trap(b):
        return a.apply("Mod", b, fmod=1)
    return where(b.equals(0), a, a.apply("Mod", _safe(b), fmod=1))


def _extreme(name: str, a: Number, b: Number) -> Number:
    """-0 counts as less than 0."""
    if a.dtype == _BOOL:
        return a | b if name == "Max" else a & b
    result = a.apply(name, b)
    if kind(a.dtype) != "f" or a.known or b.known:
        return result
    a_wins = ~_has_minus(a) if name == "Max" else _has_minus(a)
    return where(a.equals(b), where(a_wins, a, b), result)


maximum, minimum = functools.partial(_extreme, "Max"), functools.partial(_extreme, "Min")


def _sign(x: Number) -> Number:
    return where(x.equals(0), x, x.apply("Sign"))


def _round_away(x: Number) -> Number:
    """Adding a half first would round the largest float below a half up."""
    whole = abs(x).apply("Floor")
    return with_sign_of(where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def atan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(rise.equals(run), (rise > 0).to(x.dtype), slope)  # for two zeros or two infinities
    angle = slope.apply("Atan")
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return with_sign_of(where(_has_minus(x), math.pi - angle, angle), y)


def _shift(direction: str, signedness: str, x: Number, count: Number) -> Number:
    """The graph's shifts give what XLA's do for any count, also one that is negative or past the width."""
    return x.view(signedness).apply("BitShift", count.view(signedness), direction=direction).to(x.dtype)


def _count_ones(x: Number) -> Number:
    """Neighbouring fields of bits are added, until one field is left."""
    bits, width = x.view("u"), BITS[x.dtype]
    for field in (2**power for power in range(width.bit_length() - 1)):
        every_other = (2**width - 1) // (2**field + 1)
        bits = (bits & every_other) + (bits >> field & every_other)
    return bits.to(x.dtype)


def _count_leading_zeros(x: Number) -> Number:
    bits = x.view("u")
    for power in range(BITS[x.dtype].bit_length() - 1):
        bits = bits | bits >> 2**power
    return _count_ones(~bits).to(x.dtype)


def reduce_precision(x: Number, exponent_bits: int, mantissa_bits: int) -> Number:
    """Round to the nearest even float of a smaller format, which has no subnormal numbers."""
    own, result = ml_dtypes.finfo(x.dtype), x
    if (dropped := own.nmant - mantissa_bits) > 0:
        bits = x.view("u")
        rounded = bits + (bits >> dropped & 1) + (2 ** (dropped - 1) - 1)
        result = (rounded >> dropped << dropped).view(x.dtype)
    if exponent_bits < own.nexp:
        bias, size = 2 ** (exponent_bits - 1) - 1, abs(result)
        size = where(size >= 2.0 ** (bias + 1), math.inf, where(size < 2.0 ** (1 - bias), 0, size))
        result = with_sign_of(size, x)
    return where(x.is_nan(), x, result)


def _in_float32(formula: Callable[..., Number]) -> Callable[..., Number]:
    """For several steps, each of which would round a narrower float."""
    return lambda *given: formula(*map(widened, given)).to(given[0].dtype)


_SAME = {
    "abs": "Abs", "ceil": "Ceil", "chlo.erf": "Erf", "cosine": "Cos", "exponential": "Exp",
    "exponential_minus_one": "Expm1", "floor": "Floor", "log": "Log", "log_plus_one": "Log1p", "logistic": "Sigmoid",
    "power": "Pow", "round_nearest_even": "Round", "sine": "Sin", "sqrt": "Sqrt", "subtract": "Sub", "tan": "Tan",
    "tanh": "Tanh",
}  # fmt: skip
FORMULAS: dict[str, Callable[..., Number]] = {
    **{name: _method(same) for name, same in _SAME.items()},
    "add": lambda a, b: a | b if a.dtype == _BOOL else a + b,
    "and": operator.and_,
    "atan2": _in_float32(atan2),
    "cbrt": _in_float32(lambda x: with_sign_of(abs(x).apply("Pow", 1 / 3), x)),
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "count_leading_zeros": _count_leading_zeros,
    "divide": _divide,
    "is_finite": lambda x: abs(x) < math.inf,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": lambda a, b: a & b if a.dtype == _BOOL else a * b,
    "negate": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "popcnt": _count_ones,
    "remainder": _remainder,
    "round_nearest_afz": _round_away,
    "rsqrt": lambda x: x.apply("Sqrt").apply("Reciprocal"),
    "select": where,
    "shift_left": functools.partial(_shift, "LEFT", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "RIGHT", "i"),
    "shift_right_logical": functools.partial(_shift, "RIGHT", "u"),
    "sign": _sign,
    "xor": operator.xor,
}
