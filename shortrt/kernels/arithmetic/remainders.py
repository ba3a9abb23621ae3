"""The exact remainder of floats."""

import math

from shortrt.kernels.arithmetic.floats import is_negative, layout, like, normalized, opaque, scale, times_sign, to_bits
from shortrt.kernels.language.values import Value


def _mantissa_and_exponent(size: Value) -> tuple[Value, Value]:
    bits, fraction = normalized(size), layout(size).fraction
    return bits & (1 << fraction) - 1 | 1 << fraction, size.code.apply("arith.shrsi", bits, fraction)


def _long_division(size: Value, step: Value) -> Value:
    """What is left of a positive float after taking off a smaller one as often as it goes.

    Floats guess many digits of the quotient at once. The products wrap around, but the rest is small, and so exact.
    """
    k, form = size.code, layout(size)
    (rest, high), (divisor, low) = _mantissa_and_exponent(size), _mantissa_and_exponent(step)
    inverse = 1 / divisor.cast("sitofp", size.element)
    for _ in k.repeat(state := [k.lift(1, "i1"), rest, k.at_least(high - low, 0)]):
        _, rest, gap = state
        digits = k.at_most(gap, form.fraction - 5)
        factor = (like(digits, 1) << digits).cast("sitofp", size.element)
        quotient = (rest.cast("sitofp", size.element) * factor * inverse).cast("fptosi", rest.element)
        state[:] = k.any(k.compare("sgt", gap, digits)), (rest << digits) - quotient * divisor, gap - digits
    rest = state[1]
    for _ in range(2):  # the guesses leave it within two divisors of zero
        rest = k.select(k.compare("slt", rest, 0), rest + divisor, rest)
    rest = k.select(k.compare("slt", rest, divisor), rest, rest - divisor)
    return scale(opaque(rest.cast("sitofp", size.element) * 2.0**-form.fraction), low + form.bias)


def modulo(x: Value, y: Value, fmod: int = 0) -> Value:
    """With the sign of `y`, or with `fmod`, that of `x`."""
    k = x.code
    x, y = k.unify(x, y)
    size, step, infinity = to_bits(abs(x)), to_bits(abs(y)), to_bits(like(x, math.inf))
    rest = k.select(k.compare("ult", size, step), abs(x), _long_division(abs(x), abs(y)))
    if not fmod:
        is_turned = (is_negative(x) ^ is_negative(y)) & k.compare("ne", to_bits(rest), 0)
        rest = k.select(is_turned, abs(y) - rest, rest)
    is_defined = k.compare("ult", size, infinity) & k.compare("ult", step - 1, infinity)
    return k.select(is_defined, times_sign(rest, x if fmod else y), math.nan)
