"""Polynomials that stand in for functions. Each is fitted when it is first needed, in decimals of many digits."""

import functools
import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from typing import NamedTuple

from shortrt.kernels.language.values import Value

_DIGITS = 70
Function = Callable[[Decimal], Decimal]


def _inverse_tangent(denominator: int, sign: int) -> Fraction:
    """atan(1 / denominator), or with a positive sign atanh, to more bits than the largest float64 has."""
    one = 1 << 1400
    total, power, n = 0, one // denominator, 0
    while power:
        total += sign**n * (power // (2 * n + 1))
        power, n = power // denominator**2, n + 1
    return Fraction(total, one)


PI = 16 * _inverse_tangent(5, -1) - 4 * _inverse_tangent(239, -1)
LN2 = 2 * _inverse_tangent(3, 1)


def series(coefficient: Callable[[int], Decimal]) -> Function:
    """The function with these coefficients in its power series."""

    def total(x: Decimal) -> Decimal:
        result, power, n = Decimal(0), Decimal(1), 0
        while abs(term := coefficient(n) * power) > Decimal("1e-45"):
            result, power, n = result + term, power * x, n + 1
        return result

    return total


class Fit(NamedTuple):
    """A function between two ends, and the number of terms that it takes in float32 and in float64."""

    function: Function
    low: float
    high: float
    terms: tuple[int, int]

    def __call__(self, x: Value) -> Value:
        return x.code.polynomial(x, _coefficients(self, self.terms[x.element == "f64"]))


@functools.cache
def _coefficients(fit: Fit, count: int) -> list[float]:
    """Of the polynomial that meets the function at Chebyshev's points, which is nearly the best one."""
    middle, radius = (fit.low + fit.high) / 2, (fit.high - fit.low) / 2
    with localcontext(Context(prec=_DIGITS)):
        # Rounded, so that every machine writes the same kernel.
        points = [Decimal(f"{middle + radius * math.cos(math.pi * (n + 0.5) / count):.7f}") for n in range(count)]
        values = [fit.function(point) for point in points]
        for order in range(1, count):  # Newton's divided differences
            for n in reversed(range(order, count)):
                values[n] = (values[n] - values[n - 1]) / (points[n] - points[n - order])
        for start in reversed(range(count - 1)):  # from his form to powers of x
            for n in range(start, count - 1):
                values[n] -= points[start] * values[n + 1]
    return [float(value) for value in values]
