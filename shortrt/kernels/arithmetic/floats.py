"""What float32 and float64 are made of: signs, exponents, leading bits, and whole parts."""

import math
from fractions import Fraction
from typing import NamedTuple

from shortrt.kernels.language.values import Operand, Value


class Layout(NamedTuple):
    width: int
    fraction: int  # the bits below the exponent
    bias: int

    @property
    def half(self) -> int:
        """Two numbers of this many significant bits have an exact product."""
        return (self.fraction + 1) // 2


_LAYOUTS = {"f32": Layout(32, 23, 127), "f64": Layout(64, 52, 1023)}


def layout(x: Value) -> Layout:
    return _LAYOUTS[x.element]


def like(x: Value, number: float) -> Value:
    return x.code.lift(number, x.element, x.lanes)


def to_bits(x: Value) -> Value:
    return x.cast("bitcast", f"i{x.element[1:]}")


def from_bits(bits: Value) -> Value:
    return bits.cast("bitcast", f"f{bits.element[1:]}")


def is_nan(x: Value) -> Value:
    return x.code.compare("uno", x, x)


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return x.code.compare("slt", to_bits(x), 0)


def times_sign(x: Value, signed: Value) -> Value:
    """`x`, negated where the sign bit of `signed` is set."""
    return from_bits(to_bits(x) ^ to_bits(signed) & -(1 << layout(x).width - 1))


def opaque(x: Value) -> Value:
    """`x` as it was rounded. A GPU's driver rearranges formulas, but not through an operation on their bits."""
    return from_bits(x.code.apply("arith.minui", to_bits(x), -2)) if x.code.machine.gpu else x


def sum_in_order(total: Value, *terms: Operand) -> Value:
    for term in terms:
        total = opaque(total) + term
    return total


def leading(x: Value, count: int) -> Value:
    """The first `count` significant bits."""
    return from_bits(to_bits(x) & -(1 << layout(x).fraction + 1 - count))


def pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """A number as a sum of floats, all but the last of which have only so many significant bits."""
    found = []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(number)
        found.append(math.ldexp(round(mantissa * 2**bits), exponent - bits))
        number -= Fraction(found[-1])
    return [*found, float(number)]


def nearest_multiple(x: Value, step: float, offset: int = 0) -> tuple[Value, Value]:
    """How many steps come nearest to `x`, as a float, and an integer whose lower half holds that plus `offset`."""
    k = x.code
    shift = (
        1.5 * 2 ** layout(x).fraction + offset
    )  # a sum with this has no fraction, and the whole part in its low bits
    if k.machine.gpu:  # which need not round to the nearest
        count = k.apply("math.floor", x * (1 / step) + 0.5)
        return count, to_bits(count + shift)
    shifted = k.fma(x, 1 / step, shift)
    return shifted - shift, to_bits(shifted)


def power_of_two(biased: Value) -> Value:
    """The float that has the integer's low bits as its exponent."""
    return from_bits(biased << _LAYOUTS[f"f{biased.element[1:]}"].fraction)


def scale(x: Value, twice_biased: Value) -> Value:
    """`x` times a power of two that may itself be out of range, given as its exponent plus twice the bias."""
    first = twice_biased >> 1
    return opaque(x * power_of_two(first)) * power_of_two(twice_biased - first)


def normalized(size: Value) -> Value:
    """The bits of a positive float, where a subnormal has a leading one too, and an exponent below 1.

    No arithmetic touches the subnormal, which a device may take for zero.
    """
    k, form, bits = size.code, layout(size), to_bits(size)
    raised = to_bits(bits.cast("sitofp", size.element)) - (form.bias + form.fraction - 1 << form.fraction)
    return k.select(k.compare("slt", bits, 1 << form.fraction), raised, bits)


def _rounded(x: Value, name: str) -> Value | None:
    k = x.code
    if k.machine.whole_numbers:
        return k.op(f"llvm.intr.{name}({x}) : ({x.type}) -> {x.type}", x.element, x.lanes)
    return None


def round_to_even(x: Value) -> Value:
    if rounded := _rounded(x, "roundeven"):
        return rounded
    k, size, all_whole = x.code, abs(x), 2.0 ** layout(x).fraction
    rounded = opaque(size + all_whole) - all_whole
    return k.select(k.compare("olt", size, all_whole), times_sign(rounded, x), x)


def floor(x: Value) -> Value:
    k = x.code
    if rounded := k.apply("math.floor", x) if k.machine.gpu else _rounded(x, "floor"):
        return rounded
    nearest = round_to_even(x)
    return k.select(k.compare("ogt", nearest, x), nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return from_bits(to_bits(floor(-x)) ^ -(1 << layout(x).width - 1))
