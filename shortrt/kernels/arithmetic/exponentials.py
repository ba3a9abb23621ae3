"""The exponential, and the functions that are made of it."""

import functools
import math
from decimal import Decimal

from shortrt.kernels.arithmetic.fits import LN2, PI, Fit, series
from shortrt.kernels.arithmetic.floats import (
    layout,
    nearest_multiple,
    opaque,
    pieces,
    power_of_two,
    scale,
    sum_in_order,
    times_sign,
)
from shortrt.kernels.language.values import Value

_LN2 = float(LN2)
_EXP_TAIL = Fit(series(lambda n: 1 / Decimal(math.factorial(n + 2))), -0.347, 0.347, (5, 10))  # (e^r - 1 - r) / r²
_SINH_TAIL = Fit(series(lambda n: 1 / Decimal(math.factorial(2 * n + 3))), 0, 1, (3, 7))  # (sinh x - x) / x³, of x²
_ERF_OVER_SLOPE = series(lambda n: (-1) ** n / Decimal(math.factorial(n) * (2 * n + 1)))  # erf x / (x erf' 0), of x²


def _reduced(x: Value, offset: int) -> tuple[Value, Value]:
    """The r near zero and the n for which x = r + n ln 2. `offset` is added to the integer n."""
    k, (count, exponent) = x.code, nearest_multiple(x, _LN2, offset)
    high, low = pieces(LN2, layout(x).half, 2)
    return k.fma(count, -low, opaque(k.fma(count, -high, x))), exponent


def _near_one(r: Value) -> Value:
    k = r.code
    return k.fma(k.fma(_EXP_TAIL(r), r, 1), r, 1)


def _reach(x: Value) -> float:
    """A little beyond where e^x overflows, and e^-x leaves the subnormals."""
    return (layout(x).bias + layout(x).fraction + 2) * _LN2


def exp(x: Value, doublings: int = 0) -> Value:
    """e^x times 2^doublings."""
    k = x.code
    r, exponent = _reduced(k.at_most(k.at_least(x, -_reach(x)), _reach(x)), 2 * layout(x).bias + doublings)
    return scale(_near_one(r), exponent)


def exp_of_negative(x: Value) -> Value:
    """e^x for x <= 0, and 0 below the normal floats, in two thirds of the time of `exp`."""
    bias = layout(x).bias
    r, exponent = _reduced(x.code.at_least(x, -bias * _LN2), bias)
    return _near_one(r) * power_of_two(exponent)


def exp_of_sum(high: Value, low: Value) -> Value:
    """e^(high + low) for a `low` much the smaller. It is exact where a float can hold the result."""
    k, total = high.code, high + low
    near = k.at_most(k.at_least(total, -_reach(high)), _reach(high))
    is_near = k.compare("oeq", near, total)
    count, exponent = nearest_multiple(near, _LN2, 2 * layout(high).bias)
    ln2_high, ln2_low = pieces(LN2, layout(high).half, 2)
    r_high = opaque(k.fma(count, -ln2_high, k.select(is_near, high, near)))
    r_low = opaque(k.fma(count, -ln2_low, k.select(is_near, low, 0)))
    r = r_high + r_low
    return scale(sum_in_order(k.fma(r * r, _EXP_TAIL(r), r_low), r_high, 1), exponent)


def _moderate_expm1(x: Value, factor: float = 1) -> Value:
    """(e^x - 1) times a power of two, where e^x times that is a normal float."""
    k = x.code
    r, exponent = _reduced(x, layout(x).bias + int(math.log2(factor)))
    power = power_of_two(exponent)
    return k.fma(opaque(k.fma(r * r, _EXP_TAIL(r), r)), power, opaque(power - factor))


def expm1(x: Value) -> Value:
    k, form = x.code, layout(x)
    near = k.at_most(k.at_least(x, -form.width), (form.bias + 1.25) * _LN2)
    halved = opaque(_moderate_expm1(near, 0.5))  # the power of two would overflow just before the result does
    return k.select(k.compare("olt", abs(x), 2.0**-form.width), x, halved + halved)


def tanh(x: Value) -> Value:
    k = x.code
    size = k.at_most(abs(x), 20)
    grown = opaque(_moderate_expm1(size + size))
    ratio = grown / (grown + 2)
    return times_sign(k.at_most(ratio, 1) if k.machine.gpu else ratio, x)  # a GPU's quotient may be a little out


def cosh(x: Value) -> Value:
    rising = exp(abs(x), doublings=-1)
    return rising + 0.25 / rising


def sinh(x: Value) -> Value:
    k, size, square = x.code, abs(x), x * x
    rising = exp(size, doublings=-1)
    small = k.fma(size * square, _SINH_TAIL(square), size)
    return times_sign(k.select(k.compare("olt", size, 1), small, rising - 0.25 / rising), x)


@functools.cache
def _erf_exponent(radius: int) -> Fit:
    """The q for which erf x = 1 - exp(-x (erf' 0 + x q)), as a function of x - radius."""

    def exact(offset: Decimal) -> Decimal:
        x, slope = offset + radius, 2 / (Decimal(PI.numerator) / PI.denominator).sqrt()
        return (-(1 - slope * x * _ERF_OVER_SLOPE(x * x)).ln() / x - slope) / x

    return Fit(exact, -radius, radius, (10, 31))


def erf(x: Value) -> Value:
    k, radius = x.code, 3 if x.element == "f64" else 2
    size = k.at_most(abs(x), 2 * radius)  # from there on it rounds to 1
    rate = k.fma(_erf_exponent(radius)(opaque(size - radius)), size, 2 / math.sqrt(math.pi))
    return times_sign(abs(_moderate_expm1(-size * rate)), x)
