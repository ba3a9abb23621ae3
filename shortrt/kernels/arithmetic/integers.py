"""Operations on integers. None traps or is undefined, whatever its operands."""

from shortrt.dtypes import BITS, DType, kind
from shortrt.kernels.arithmetic.floats import like
from shortrt.kernels.language.values import Value


class Integers:
    """The operations of one type, whose values do not tell whether they have a sign."""

    def __init__(self, dtype: DType) -> None:
        self._is_signed, self._width = kind(dtype) == "i", BITS[dtype]
        self._letter = "s" if self._is_signed else "u"

    def is_less(self, a: Value, b: Value) -> Value:
        return a.code.compare(f"{self._letter}lt", a, b)

    def _is_negative(self, x: Value) -> Value:
        return self.is_less(x, like(x, 0))

    def maximum(self, a: Value, b: Value) -> Value:
        return a.code.apply(f"arith.max{self._letter}i", a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return a.code.apply(f"arith.min{self._letter}i", a, b)

    def clip(self, x: Value, low: Value | float | None = None, high: Value | float | None = None) -> Value:
        for name, bound in (("max", low), ("min", high)):
            x = x if bound is None else x.code.apply(f"arith.{name}{self._letter}i", x, bound)
        return x

    def relu(self, x: Value) -> Value:
        return self.clip(x, 0)

    def leaky_relu(self, x: Value, slope: Value) -> Value:
        return x.code.select(self._is_negative(x), x * slope, x)

    def absolute(self, x: Value) -> Value:
        return self.maximum(x, -x) if self._is_signed else x

    def sign(self, x: Value) -> Value:
        return self.clip(x, -1 if self._is_signed else None, 1)

    def quotient(self, a: Value, b: Value) -> Value:
        """Rounded towards zero. A divisor of 0 gives 0, and the least number over -1 wraps around."""
        k = a.code
        is_special = k.compare("ule", b + 1, 1) if self._is_signed else k.compare("eq", b, 0)  # -1 or 0
        return k.select(is_special, a * b, k.apply(f"arith.div{self._letter}i", a, k.select(is_special, 1, b)))

    def modulo(self, a: Value, b: Value, fmod: int = 0) -> Value:
        """With the sign of `b`, or with `fmod`, that of `a`. A divisor of 0 gives 0."""
        k = a.code
        rest = k.select(k.compare("eq", b, 0), 0, a - self.quotient(a, b) * b)
        if fmod or not self._is_signed:
            return rest
        return k.select(k.compare("ne", rest, 0) & self._is_negative(rest ^ b), rest + b, rest)

    def shift(self, x: Value, amount: Value, direction: str) -> Value:
        k, most = x.code, self._width - 1
        within = k.apply("arith.minui", amount, most)
        if direction == "RIGHT" and self._is_signed:
            return k.apply("arith.shrsi", x, within)
        return k.select(k.compare("ule", amount, most), x << within if direction == "LEFT" else x >> within, 0)

    def power(self, x: Value, exponent: Value, exponents: "Integers") -> Value:
        """By squaring, so it is exact, or else wraps around. A negative power is rounded towards zero."""
        k, lanes = x.code, max(x.lanes, exponent.lanes)
        x, exponent = k.lift(x, lanes=lanes), k.lift(exponent, lanes=lanes)
        is_inverse = exponents._is_negative(exponent)
        for _ in k.repeat(state := [k.lift(1, "i1"), like(x, 1), x, k.select(is_inverse, exponent & 1, exponent)]):
            _, result, square, bits = state
            result = k.select(k.compare("ne", bits & 1, 0), result * square, result)
            state[:] = k.any(k.compare("ugt", bits, 1)), result, square * square, bits >> 1
        return k.select(is_inverse & k.compare("ne", self.absolute(x), 1), 0, state[1])
