"""Powers of floats, with the special values of C's `pow`."""

import math

from shortrt.kernels.arithmetic.exponentials import exp_of_sum
from shortrt.kernels.arithmetic.floats import floor, is_nan, layout, leading, like, opaque, times_sign, to_bits
from shortrt.kernels.arithmetic.logarithms import long_log
from shortrt.kernels.language.values import Value


def power(x: Value, y: Value, is_odd: Value | None = None) -> Value:
    """`is_odd` is for an exponent that was an integer, whose last bit a float may have lost."""
    k, form = x.code, layout(x)
    x, y = k.unify(x, y)
    size, decisive = abs(x), 2.0 ** (form.fraction + 13)  # an exponent that takes every base but 1 out of range
    near = k.at_most(k.at_least(y, -decisive), decisive)
    y_high, (log_high, log_low) = leading(near, form.half), long_log(size)
    result = exp_of_sum(
        opaque(y_high * log_high), opaque(k.fma(opaque(near - y_high), log_high, near * opaque(log_low)))
    )

    is_zero, is_infinite = k.compare("eq", to_bits(size), 0), k.compare("oeq", size, math.inf)
    extreme = k.select(is_zero ^ k.compare("olt", y, 0), like(x, 0), math.inf)
    result = k.select(is_zero | is_infinite, extreme, result)

    is_fraction = k.compare("one", floor(y), y)
    if is_odd is None:
        is_odd = k.compare("oeq", y - floor(y * 0.5) * 2, 1)
    result = k.select(is_odd, times_sign(result, x), result)
    has_no_root = is_fraction & k.compare("olt", x, 0) & ~is_infinite
    result = k.select(has_no_root | is_nan(x) | is_nan(y), math.nan, result)
    return k.select(k.compare("oeq", x, 1) | k.compare("oeq", y, 0), 1, result)


def fixed_power(x: Value, y: float) -> Value | None:
    """A short formula, for the exponents that have one."""
    k = x.code
    if y in (0.5, -0.5):
        root = k.select(k.compare("oeq", x, -math.inf), math.inf, abs(k.root(x)))
        return root if y > 0 else 1 / root
    if y not in (-2, -1, 1, 2, 3, 4):
        return None
    result = base = x if y > 0 else 1 / x
    for _ in range(int(abs(y)) - 1):
        result = result * base
    return result
