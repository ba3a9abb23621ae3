"""The logarithm, and the functions that are made of it."""

import math
from decimal import Decimal

from shortrt.kernels.arithmetic.fits import LN2, Fit, series
from shortrt.kernels.arithmetic.floats import (
    from_bits,
    layout,
    leading,
    like,
    normalized,
    opaque,
    pieces,
    sum_in_order,
    times_sign,
    to_bits,
)
from shortrt.kernels.language.values import Value

# With s = f / (2 + f), log(1 + f) is 2s + 2s³/3 + 2s⁵/5 and so on. These functions of s² multiply s³ or s⁵.
_FROM_CUBE = Fit(series(lambda n: 2 / Decimal(2 * n + 3)), 0, 0.0295, (3, 7))
_FROM_CUBE_UP_TO_TWO = _FROM_CUBE._replace(high=1 / 9, terms=(4, 10))
_FROM_FIFTH = Fit(series(lambda n: 2 / Decimal(2 * n + 5)), 0, 0.0295, (3, 7))


def _reduced(x: Value) -> tuple[Value, Value]:
    """The f and the whole n for which x = (1 + f) 2^n, where 1 + f lies between the roots of 1/2 and of 2."""
    k, form, bits = x.code, layout(x), normalized(x)
    root_of_half = (form.bias - 1 << form.fraction) + int((math.sqrt(2) - 1) * 2**form.fraction)
    exponent = k.apply("arith.shrsi", bits - root_of_half, form.fraction)
    mantissa = from_bits(bits - (exponent << form.fraction))
    short = exponent if exponent.element == "i32" else exponent.cast("trunci", "i32")
    return opaque(mantissa - 1), short.cast("sitofp", x.element)


def _shortfall(f: Value, tail: Fit) -> Value:
    """f - log(1 + f)."""
    s = f / (f + 2)
    square = s * s
    return s * f.code.fma(-square, tail(square), f)


def log(x: Value, addend: Value | None = None) -> Value:
    """`addend` is a small correction to a finite result."""
    k, (f, exponent) = x.code, _reduced(x)
    high, low = pieces(LN2, layout(x).half, 2)
    small = k.fma(exponent, low, -_shortfall(f, _FROM_CUBE))
    finite = k.fma(exponent, high, opaque(sum_in_order(small if addend is None else small + addend, f)))
    bits = to_bits(x)
    is_zero = k.compare("eq", bits << 1, 0)
    unusual = k.select(is_zero, -math.inf, k.select(k.compare("slt", bits, 0), math.nan, x))
    return k.select(k.compare("ult", bits - 1, to_bits(like(x, math.inf)) - 1), finite, unusual)


def log1p(x: Value) -> Value:
    k, rounded = x.code, opaque(x + 1)
    lost = x - opaque(rounded - 1)
    return k.select(k.compare("oeq", rounded, 1), x, log(rounded, lost / rounded))


def log1p_of_fraction(x: Value) -> Value:
    """For x from 0 to 1."""
    return x - _shortfall(x, _FROM_CUBE_UP_TO_TWO)


def long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a finite x > 0 as a sum, to more bits than a float has. The first part has half a float's bits.

    The large terms are products of numbers so short that they are exact, with or without a fused multiply-add.
    """
    k, form, (f, exponent) = x.code, layout(x), _reduced(x)
    inverse = 1 / (f + 2)
    s_high, f_high = leading(f * inverse, (form.fraction + 1) // 3), leading(f, form.half)
    s_low = opaque(sum_in_order(f, s_high * -2, -s_high * f_high, -s_high * opaque(f - f_high))) * inverse
    s = opaque(s_high + s_low)
    square, cube = s * s, s_high * s_high * s_high
    third_high = leading(cube * (2 / 3), form.half)
    rest_of_cube = k.fma(s_low, k.fma(s + s_high, s_high, square), opaque(k.fma(third_high, -1.5, cube)))
    ln2_high, ln2_low = pieces(LN2, form.half, 2)
    small = k.fma(square * square * s, _FROM_FIFTH(square), k.fma(rest_of_cube, 2 / 3, s_low + s_low))
    terms = s_high + s_high, third_high, opaque(k.fma(exponent, ln2_low, small))
    high = leading(sum_in_order(exponent * ln2_high, *terms), form.half)
    return high, sum_in_order(exponent * ln2_high - high, *terms)


def _log_of_twice_if_huge(x: Value, excess: Value) -> Value:
    """log(1 + excess), where that sum tends to 2x and may have overflowed on the way."""
    k = x.code
    is_huge = k.compare("ogt", x, 2.0 ** layout(x).fraction)
    return log1p(k.select(is_huge, x, excess)) + k.select(is_huge, like(x, math.log(2)), 0)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return times_sign(_log_of_twice_if_huge(size, size + square / (x.code.root(square + 1) + 1)), x)


def acosh(x: Value) -> Value:
    k, above = x.code, opaque(x - 1)
    result = _log_of_twice_if_huge(x, above + k.root(above * (x + 1)))
    return k.select(k.compare("oge", x, 1), result, math.nan)


def atanh(x: Value) -> Value:
    size = abs(x)
    return times_sign(log1p((size + size) / (1 - size)) * 0.5, x)
