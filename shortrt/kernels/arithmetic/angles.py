"""The trigonometric functions and their inverses."""

import math
from decimal import Decimal

from shortrt.kernels.arithmetic.fits import PI, Fit, series
from shortrt.kernels.arithmetic.floats import (
    from_bits,
    layout,
    like,
    nearest_multiple,
    opaque,
    pieces,
    times_sign,
    to_bits,
)
from shortrt.kernels.language.values import Value


def _atan_tail(square: Decimal) -> Decimal:
    """By Euler's series, since the plain one hardly converges near 1."""
    euler = series(lambda n: 4**n / Decimal((2 * n + 1) * math.comb(2 * n, n)))
    return (euler(square / (1 + square)) / (1 + square) - 1) / square


# Functions of x²: (cos x - 1) / x², and for the others (f(x) - x) / x³.
_COS_TAIL = Fit(series(lambda n: -((-1) ** n) / Decimal(math.factorial(2 * n + 2))), 0, 0.62, (4, 7))
_SIN_TAIL = Fit(series(lambda n: -((-1) ** n) / Decimal(math.factorial(2 * n + 3))), 0, 0.62, (3, 6))
_ASIN_TAIL = Fit(series(lambda n: math.comb(2 * n + 2, n + 1) / Decimal(4 ** (n + 1) * (2 * n + 3))), 0, 0.25, (5, 13))
_ATAN_TAIL = Fit(_atan_tail, 0, 1, (9, 20))


def _odd(tail: Fit, x: Value, square: Value) -> Value:
    return x.code.fma(x * square, tail(square), x)


def _upper_product(a: Value, b: Value, width: int) -> Value:
    """The upper word of the product of two unsigned words."""
    half = width // 2
    mask = (1 << half) - 1
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    first = a_high * b_low + (a_low * b_low >> half)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)


def _turns_per_unit(exponent: Value, width: int, largest: int) -> list[Value]:
    """The first three words after the point of 2^exponent / 2π. They are picked from constants, without any memory."""
    k, start = exponent.code, exponent + width  # a word of zeros comes first, for negative exponents
    count = (largest + width) // width + 1
    words = [int(2 ** (width * n) / (2 * PI)) % 2**width for n in range(count + 3)]
    index, shift = start >> width.bit_length() - 1, start & width - 1
    window = [like(exponent, word) for word in words[:4]]
    for n in range(1, count):
        is_here = k.compare("eq", index, n)
        window = [k.select(is_here, word, other) for word, other in zip(words[n:], window, strict=False)]
    return [window[n] << shift | window[n + 1] >> 1 >> (width - 1 - shift) for n in range(3)]


def _reduced_exactly(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: a product of integers, in which the whole turns overflow."""
    k, (width, fraction, bias), bits = size.code, layout(size), to_bits(size)
    mantissa = bits & (1 << fraction) - 1 | 1 << fraction
    first, second, third = _turns_per_unit((bits >> fraction) - (bias + fraction), width, bias - fraction)
    partial = mantissa * second
    low = partial + _upper_product(mantissa, third, width)
    carry = k.select(k.compare("ult", low, partial), like(low, 1), 0)
    # The lower word is read with a sign, so that the two do not cancel just below a quarter turn.
    high = mantissa * first + _upper_product(mantissa, second, width) + carry + (low >> width - 1)
    quarters = high + (1 << width - 3) >> width - 2
    rest = high - (quarters << width - 2)
    turns = k.fma(low.cast("sitofp", size.element), 2.0**-width, rest.cast("sitofp", size.element))
    return turns * (math.tau / 2**width), quarters


def _reduced(x: Value) -> tuple[Value, Value]:
    """What is left of |x| after the nearest number of quarter turns, and an integer that ends as that number does."""
    k, size, half = x.code, abs(x), layout(x).half
    (count, quarters), rest = nearest_multiple(size, math.pi / 2), size
    for piece in pieces(PI / 2, half, 4):
        rest = opaque(k.fma(count, -piece, rest))
    is_large = k.compare("ogt", size, 2.0**half) & k.compare("olt", size, math.inf)

    def exactly() -> list[Value]:
        return [k.select(is_large, *pair) for pair in zip(_reduced_exactly(size), (rest, quarters), strict=True)]

    angle, turned = k.branch(k.any(is_large), exactly, lambda: [rest, quarters])
    return angle, turned


def _sine_and_cosine(angle: Value, quarters: Value) -> tuple[Value, Value]:
    """Their sizes after the quarter turns, with the signs that they have before."""
    k, square = angle.code, angle * angle
    sine, cosine = _odd(_SIN_TAIL, angle, square), k.fma(square, _COS_TAIL(square), 1)
    is_swapped = k.compare("ne", quarters & 1, 0)
    return k.select(is_swapped, cosine, sine), k.select(is_swapped, sine, cosine)


def _negated_by_bit(x: Value, quarters: Value, bit: int) -> Value:
    return times_sign(x, from_bits(quarters << layout(x).width - 1 - bit))


def sin(x: Value) -> Value:
    angle, quarters = _reduced(x)
    return times_sign(_negated_by_bit(_sine_and_cosine(angle, quarters)[0], quarters, 1), x)


def cos(x: Value) -> Value:
    angle, quarters = _reduced(x)
    return _negated_by_bit(_sine_and_cosine(angle, quarters)[1], quarters + 1, 1)


def tan(x: Value) -> Value:
    angle, quarters = _reduced(x)
    sine, cosine = _sine_and_cosine(angle, quarters)
    return times_sign(_negated_by_bit(sine / cosine, quarters, 0), x)


def atan(x: Value) -> Value:
    k, size = x.code, abs(x)
    is_steep = k.compare("ogt", size, 1)
    slope = k.select(is_steep, 1 / size, size)
    angle = _odd(_ATAN_TAIL, slope, slope * slope)
    return times_sign(k.select(is_steep, math.pi / 2 - angle, angle), x)


def _small_arc(x: Value) -> tuple[Value, Value]:
    """Whether |x| is above 1/2, and then half of acos |x|, or else asin |x|."""
    k, size = x.code, abs(x)
    is_steep = k.compare("ogt", size, 0.5)
    square = k.select(is_steep, (1 - size) * 0.5, x * x)
    return is_steep, _odd(_ASIN_TAIL, k.select(is_steep, k.root(square), size), square)


def asin(x: Value) -> Value:
    is_steep, arc = _small_arc(x)
    return times_sign(x.code.select(is_steep, math.pi / 2 - (arc + arc), arc), x)


def acos(x: Value) -> Value:
    k, (is_steep, arc) = x.code, _small_arc(x)
    steep = k.select(k.compare("olt", x, 0), math.pi - (arc + arc), arc + arc)
    return k.select(is_steep, steep, math.pi / 2 - times_sign(arc, x))
