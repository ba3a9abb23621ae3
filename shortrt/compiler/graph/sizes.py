"""Sizes that are known only at run time, as formulas over the axes of a model's inputs.

A size is an int or an expanded SymPy polynomial, so two that are written differently still compare equal. The functions
here are the ones that a polynomial cannot express. Each simplifies itself where the signs of its arguments allow, and
is otherwise computed on the host when the program is called. A condition is a size that is 0 or 1.
"""

import functools
import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeAlias

import onnx_ir as ir
import sympy

Size: TypeAlias = Any  # an int or a sympy.Expr, which has no types
Dims: TypeAlias = tuple[Size, ...]

_LIKELY = 128  # the size of a dynamic axis, where a schedule needs a guess
_numbers = itertools.count()
_by_name: dict[str, Size] = {}


def symbol(signed: bool = False) -> Size:
    """A new unknown. Only the element of a tensor is `signed`; an axis or a position is never negative."""
    return sympy.Symbol(f"s{next(_numbers)}", integer=True, nonnegative=None if signed else True)


@cache
def normal(size: Size) -> Size:
    """The one spelling of a size."""
    if isinstance(size, sympy.Expr):
        size = sympy.expand(size, deep=False)
        size = sympy.expand_mul(size) if size.is_Add else size
    return size if isinstance(size, sympy.Expr) and not size.is_Integer else int(size)


def is_fixed(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def where_fixed(shape: Dims) -> tuple[int | None, ...]:
    """With None for each size that is known only at run time."""
    return tuple(size if isinstance(size, int) else None for size in shape)


@cache
def never_negative(size: Size) -> bool:
    return bool(sympy.sympify(size).is_nonnegative)


def symbols_in(sizes: Iterable[Size]) -> list[Size]:
    found = {each for size in sizes if isinstance(size, sympy.Expr) for each in size.free_symbols}
    return sorted(found, key=lambda each: int(each.name[1:]))


@cache
def to_dim(size: Size) -> int | ir.SymbolicDim:
    """A size as an axis of an `onnx-ir` shape."""
    if isinstance(size := normal(size), int):
        return size
    dim = ir.SymbolicDim(size)
    _by_name[str(dim.value)] = size
    return dim


def from_dim(dim: int | ir.SymbolicDim) -> Size | None:
    """The size that `to_dim` was given. None for an axis that came from elsewhere."""
    return dim if isinstance(dim, int) else _by_name.get(str(dim.value))


class Operation(sympy.Function):  # type: ignore[misc]
    is_integer = True

    def _eval_is_nonnegative(self) -> bool | None:
        return all(argument.is_nonnegative for argument in self.args) or None


class Quotient(Operation):
    """Division that rounds towards zero. By 0, it is as by 1."""

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        if b in (0, 1):
            return a
        if a.is_Integer and b.is_Integer:
            return abs(a) // abs(b) * sympy.sign(a * b)
        if b.is_Integer and isinstance(a, Quotient) and a.args[1].is_Integer:
            return Quotient(a.args[0], a.args[1] * b)
        whole, rest = (sympy.expand_mul(a / b), 0) if b.is_Integer else sympy.div(a, b)
        return whole if rest == 0 and all(c.is_Integer for c in whole.as_coefficients_dict().values()) else None


class Remainder(Operation):
    """What `Quotient` leaves."""

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        whole = Quotient(a, b)
        return None if isinstance(whole, Quotient) else normal(a - whole * b) + sympy.S.Zero


class Least(Operation):
    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        if (a - b).is_nonnegative or (isinstance(b, Least) and a in b.args):
            return b
        return a if (b - a).is_nonnegative or (isinstance(a, Least) and b in a.args) else None


class Greatest(Operation):
    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        return a if (a - b).is_nonnegative else b if (b - a).is_nonnegative else None

    def _eval_is_nonnegative(self) -> bool | None:
        return any(argument.is_nonnegative for argument in self.args) or None


class Less(Operation):
    is_nonnegative = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        return sympy.S.One if (b - a).is_positive else sympy.S.Zero if (a - b).is_nonnegative else None


class Equal(Operation):
    is_nonnegative = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        return sympy.S.One if a == b else sympy.S.Zero if (a - b).is_positive or (b - a).is_positive else None


class Select(Operation):
    @classmethod
    def eval(cls, condition: Size, then: Size, otherwise: Size) -> Size:
        return otherwise if condition == 0 else then if condition.is_positive or then == otherwise else None

    def _eval_is_nonnegative(self) -> bool | None:
        return all(argument.is_nonnegative for argument in self.args[1:]) or None


class Broadcast(Operation):
    """Of sizes that are equal or 1, one that is not 1 if there is any."""

    @classmethod
    def eval(cls, *given: Size) -> Size:
        members = {
            each for size in given for each in (size.args if isinstance(size, Broadcast) else [size]) if each != 1
        }
        ordered = tuple(sorted(members, key=sympy.default_sort_key))
        certain = (size for size in ordered if size.is_Integer or size.is_even or (size - 1).is_positive)
        if (found := next(certain, None)) is not None or len(ordered) < 2:
            return found if found is not None else ordered[0] if ordered else sympy.S.One
        return None if ordered == given else cls(*ordered)


def _on_sizes(operation: type[Operation]) -> Any:
    return cache(lambda *sizes: normal(operation(*map(normal, sizes))))


quotient, remainder, least, greatest, less, equal, select, broadcast = map(
    _on_sizes, (Quotient, Remainder, Least, Greatest, Less, Equal, Select, Broadcast)
)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(times, sizes, 1)


@cache
def times(a: Size, b: Size) -> Size:
    return normal(a * b)


@cache
def plus(a: Size, b: Size) -> Size:
    return normal(a + b)


@cache
def exactly(a: Size, b: Size) -> Size | None:
    """The quotient, if the division is sure to leave nothing."""
    whole = quotient(a, b)
    return whole if b != 0 and times(whole, b) == a else None


@cache
def likely(size: Size) -> int:
    return int(substitute(size, dict.fromkeys(symbols_in([size]), sympy.Integer(_LIKELY))))


def either(conditions: Iterable[Size]) -> Size:
    return less(0, sum(conditions))


def clamp(size: Size, low: Size, high: Size) -> Size:
    return least(greatest(size, low), high)


def modulo(a: Size, b: Size) -> Size:
    """The remainder with the sign of `b`, as in Python."""
    rest = remainder(a, b)
    return rest if never_negative(a) and never_negative(b) else remainder(rest + b, b)


def steps(span: Size, step: Size) -> Size:
    """How many multiples of `step`, from 0 on, come before `span`. Either may be negative."""
    sign = select(less(step, 0), -1, 1)
    return quotient(greatest(span * sign, 0) + step * sign - 1, step * sign)


def substitute(size: Size, values: dict[Size, Size]) -> Size:
    return size if isinstance(size, int) else normal(size.xreplace(values))
