"""Arithmetic on positions, which keeps each a sum of multiples for as long as it can.

A kernel reads a whole vector at once only where it can see that a position moves evenly with a loop. So a division that
would hide this has the loop split instead.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.primitives.expressions import MOST_ALIGNED, Expr, make

BOOL = np.dtype(bool)
Term = tuple[Expr, Size]


class Dynamic(NamedTuple):
    """A size that is not fixed, as an expression holds it."""

    formula: Size
    likely: int
    unit: int


class Split(Exception):
    """A division would be exact if a loop were two, of which the inner has this extent."""

    def __init__(self, loop: Expr, inner: Size) -> None:
        self.loop, self.inner = loop, inner


@cache
def wrap(size: Size) -> int | Dynamic:
    if isinstance(size, int):
        return size
    whole, _ = size.as_content_primitive()
    return Dynamic(size, sizes.likely(size), math.gcd(int(whole), MOST_ALIGNED))


def unwrap(size: int | Dynamic) -> Size:
    return size.formula if isinstance(size, Dynamic) else size


def extent(loop: Expr) -> Size:
    return unwrap(loop.detail.extent)


def terms(position: Expr) -> list[Term]:
    return list(zip(position.args, map(unwrap, position.detail[0]), strict=True))


def offset(position: Expr) -> Size:
    return unwrap(position.detail[1])


def total(given: Iterable[Term], start: Size = 0) -> Expr:
    factors: dict[Expr, Size] = {}
    for term, factor in given:
        factors[term] = sizes.plus(factors[term], factor) if term in factors else factor
    kept = {term: wrap(factor) for term, factor in factors.items() if factor != 0}
    return make("sum", None, kept, (tuple(kept.values()), wrap(start)))


def fixed(size: Size) -> Expr:
    return total([], size)


def alone(term: Expr) -> Expr:
    return total([(term, 1)])


def weighted(pairs: Iterable[tuple[Expr, Size]], start: Size = 0) -> Expr:
    """A sum of multiples of positions."""
    found: list[Term] = []
    for position, factor in pairs:
        found += [(term, sizes.times(own, factor)) for term, own in terms(position)]
        start = sizes.plus(start, sizes.times(offset(position), factor))
    return total(found, start)


def shifted(position: Expr, by: Size) -> Expr:
    return weighted([(position, 1)], by)


def highest(position: Expr) -> Size | None:
    """What a position cannot exceed, if it is known not to be negative either."""
    most = offset(position)
    for term, factor in terms(position):
        if (own := _highest_of_term(term)) is None or not sizes.never_negative(factor):
            return None
        most = sizes.plus(most, sizes.times(own, factor))
    return most if sizes.never_negative(offset(position)) else None


def _highest_of_term(term: Expr) -> Size | None:
    if term.op == "loop":
        return sizes.plus(extent(term), -1)
    if term.op == "position":
        return sizes.plus(unwrap(term.detail), -1)
    if term.op == "modulo" and not term.detail and not term.args[1].args:
        return sizes.plus(offset(term.args[1]), -1)
    if term.op == "divide" and not term.detail and not term.args[1].args:
        return None if (most := highest(term.args[0])) is None else sizes.quotient(most, offset(term.args[1]))
    return None


def is_below(position: Expr, limit: Size) -> bool:
    most = highest(position)
    return most is not None and sizes.never_negative(sizes.plus(limit, sizes.times(sizes.plus(most, 1), -1)))


def divide(position: Expr, divisor: Size) -> tuple[Expr, Expr]:
    """The quotient and the remainder of a position that is not negative."""
    if divisor in (0, 1):
        return position, fixed(0)
    shares = [(term, factor, sizes.exactly(factor, divisor)) for term, factor in terms(position)]
    start = offset(position)
    if isinstance(start, int) and isinstance(divisor, int):
        whole_start, rest_start = divmod(start, divisor)
    else:
        whole_start, rest_start = (0, start) if (share := sizes.exactly(start, divisor)) is None else (share, 0)
    whole = total([(term, share) for term, _, share in shares if share is not None], whole_start)
    rest = total([(term, factor) for term, factor, share in shares if share is None], rest_start)
    if is_below(rest, divisor):
        return whole, rest
    if highest(rest) is None:
        whole, rest = fixed(0), position
    elif rest_start == 0:
        _ask_for_split(rest, divisor)
    operands = rest, fixed(sizes.greatest(divisor, 1))
    quotient, remainder = (alone(make(op, None, operands, False)) for op in ("divide", "modulo"))
    return weighted([(whole, 1), (quotient, 1)]), remainder


def _ask_for_split(position: Expr, divisor: Size) -> None:
    for term, factor in terms(position):
        inner = sizes.exactly(divisor, factor) if term.op == "loop" and term.detail.may_split else None
        if inner is not None and sizes.exactly(extent(term), inner) not in (None, 0, 1):
            raise Split(term, inner)


def less(a: Expr, b: Expr) -> Expr:
    return make("less", BOOL, [a, b])


def of_formula(formula: Size, known: Mapping[Size, Expr]) -> Expr:
    """A formula in which some symbols stand for positions."""
    if isinstance(formula, int) or known.keys().isdisjoint(formula.free_symbols):
        return fixed(sizes.normal(formula))
    if formula.is_Symbol:
        return known[formula]
    given = [
        of_formula(part, known) for part in ([formula.base] * int(formula.exp) if formula.is_Pow else formula.args)
    ]
    if formula.is_Add:
        return weighted((part, 1) for part in given)
    if formula.is_Mul or formula.is_Pow:
        first, *others = sorted(given, key=lambda part: not part.args)
        for part in others:
            first = alone(make("times", None, [first, part])) if part.args else weighted([(first, offset(part))])
        return first
    if isinstance(formula, sizes.Least | sizes.Greatest):
        return alone(make(type(formula).__name__.lower(), None, given))
    if isinstance(formula, sizes.Less | sizes.Equal):
        return _select(make(type(formula).__name__.lower(), BOOL, given), fixed(1), fixed(0))
    if isinstance(formula, sizes.Select):
        return _select(make("equal", BOOL, [given[0], fixed(0)]), given[2], given[1])
    return _division(formula, given[0], known)


def _select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """A choice that the whole kernel shares is a branch, which saves it the other's work."""
    return alone(make("select" if condition.loops else "choose", None, [condition, then, otherwise]))


def _division(formula: Size, dividend: Expr, known: Mapping[Size, Expr]) -> Expr:
    is_remainder, divisor = isinstance(formula, sizes.Remainder), sizes.normal(formula.args[1])
    if all(map(sizes.never_negative, formula.args)) and not of_formula(divisor, known).args:
        return divide(dividend, divisor)[is_remainder]
    safe = of_formula(sizes.select(sizes.equal(divisor, 0), 1, divisor), known)
    return alone(make("modulo" if is_remainder else "divide", None, [dividend, safe], True))
