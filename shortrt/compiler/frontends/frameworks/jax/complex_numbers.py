"""Complex tensors, each as its real and its imaginary part."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shortrt.compiler.frontends.frameworks.jax.formulas import Number, atan2, where
from shortrt.compiler.frontends.frameworks.jax.operations import name_of, word
from shortrt.compiler.frontends.frameworks.jax.writer import Tensor, Term, Untranslatable


@dataclass(frozen=True)
class _Complex:
    real: Number
    imag: Number

    def __mul__(self, other: "_Complex") -> "_Complex":
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return _Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: "_Complex") -> "_Complex":
        """By Smith's method, which squares no part, since that may overflow."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        is_steep = abs(d) > abs(c)
        large, small = where(is_steep, d, c), where(is_steep, c, d)
        ratio = where(small.equals(0), 0, small / large)
        scale = large + small * ratio
        real = where(is_steep, a * ratio + b, a + b * ratio)
        imag = where(is_steep, b * ratio - a, b - a * ratio)
        return _Complex(real / scale, imag / scale)

    def __abs__(self) -> Number:
        a, b = abs(self.real), abs(self.imag)
        large, small = a.apply("Max", b), a.apply("Min", b)
        ratio = where(a.equals(b), 1, small / large)
        return large * (ratio * ratio + 1).apply("Sqrt")


def _equal(z: _Complex, other: _Complex) -> Number:
    return z.real.equals(other.real) & z.imag.equals(other.imag)


def _exp(z: _Complex) -> _Complex:
    size = z.real.apply("Exp")
    return _Complex(size * z.imag.apply("Cos"), where(z.imag.equals(0), z.imag, size * z.imag.apply("Sin")))


def _expm1(z: _Complex) -> _Complex:
    half_sine = (z.imag * 0.5).apply("Sin")
    return _Complex(z.real.apply("Expm1") * z.imag.apply("Cos") - 2 * half_sine * half_sine, _exp(z).imag)


def _log(z: _Complex) -> _Complex:
    return _Complex(abs(z).apply("Log"), atan2(z.imag, z.real))


def _log1p(z: _Complex) -> _Complex:
    far = _log(_Complex(z.real + 1, z.imag))
    near = (z.real * (z.real + 2) + z.imag * z.imag).apply("Log1p") * 0.5
    return _Complex(where(abs(z) < 0.5, near, far.real), far.imag)


def _sqrt(z: _Complex) -> _Complex:
    large = (abs(z) * 0.5 + abs(z.real) * 0.5).apply("Sqrt")
    small = where(large.equals(0), 0, abs(z.imag) / (2 * large))
    is_left = z.real < 0
    imag = where(is_left, large, small)
    return _Complex(where(is_left, small, large), where(z.imag < 0, -imag, imag))


def _power(z: _Complex, exponent: _Complex) -> _Complex:
    general = _exp(exponent * _log(z))
    is_real = exponent.imag.equals(0)
    is_one = is_real & exponent.real.equals(0)
    is_zero = abs(z).equals(0) & is_real & (exponent.real > 0)
    return _Complex(where(is_one, 1, where(is_zero, 0, general.real)), where(is_one | is_zero, 0, general.imag))


def _sign(z: _Complex) -> _Complex:
    size = where(abs(z).equals(0), 1, abs(z))
    return _Complex(z.real / size, z.imag / size)


def _sine(z: _Complex) -> _Complex:
    return _Complex(z.real.apply("Sin") * z.imag.apply("Cosh"), z.real.apply("Cos") * z.imag.apply("Sinh"))


def _cosine(z: _Complex) -> _Complex:
    return _Complex(z.real.apply("Cos") * z.imag.apply("Cosh"), -z.real.apply("Sin") * z.imag.apply("Sinh"))


def _tanh(z: _Complex) -> _Complex:
    along, across = z.real.apply("Tanh"), z.imag.apply("Tan")
    return _Complex(along, across) / _Complex(along.lift(1), along * across)


def _tan(z: _Complex) -> _Complex:
    turned = _tanh(_Complex(z.imag, z.real))
    return _Complex(turned.imag, turned.real)


_FORMULAS: dict[str, Callable[..., _Complex | Number]] = {
    "abs": abs,
    "cosine": _cosine,
    "divide": operator.truediv,
    "exponential": _exp,
    "exponential_minus_one": _expm1,
    "log": _log,
    "log_plus_one": _log1p,
    "multiply": operator.mul,
    "power": _power,
    "rsqrt": lambda z: _Complex(z.real.lift(1), z.real.lift(0)) / _sqrt(z),
    "sign": _sign,
    "sine": _sine,
    "sqrt": _sqrt,
    "tan": _tan,
    "tanh": _tanh,
}


def complex_elementwise(op: Any, operands: Sequence[Sequence[Tensor]]) -> Sequence[Term | Tensor]:
    """The parts of the result of a function that mixes the parts of its operands, or takes them apart."""
    name = name_of(op)
    if name == "complex":
        return [parts[0] for parts in operands]
    if name in ("real", "imag"):
        return [both_parts(operands[0])[name == "imag"]]
    given = [_Complex(*(Number(x.whole, x.dtype) for x in both_parts(parts))) for parts in operands]
    if name == "compare" and (direction := word(op, "comparison_direction")) in ("EQ", "NE"):
        return [(_equal(*given) if direction == "EQ" else ~_equal(*given)).term]
    if name not in _FORMULAS:
        raise Untranslatable(f"{name} of complex numbers")
    result = _FORMULAS[name](*given)
    return [result.term] if isinstance(result, Number) else [result.real.term, result.imag.term]


def both_parts(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """A real tensor gets zeros for its imaginary part."""
    if len(parts) == 2:
        return parts
    (x,), w = parts, parts[0].term.writer
    return x, x.like(w.add("Expand", x.dtype.type(0), w.add("Shape", x)))
