"""Reductions and sorts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from shortrt.compiler import contracts
from shortrt.compiler.frontends.frameworks.jax.formulas import Number, order_key
from shortrt.compiler.frontends.frameworks.jax.operations import is_complex, name_of, numbers, only_step, type_of, word
from shortrt.compiler.frontends.frameworks.jax.writer import (
    Function,
    Tensor,
    Term,
    Untranslatable,
    Writer,
    working_type,
)
from shortrt.dtypes import kind

_NEUTRAL = {"Sum": 0, "Prod": 1, "Max": -math.inf, "Min": math.inf}
_ON_NUMBERS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
_ON_BOOLS = {"add": "Max", "maximum": "Max", "or": "Max", "and": "Min", "minimum": "Min", "multiply": "Min"}
_LOG_ADD_EXP = (  # as JAX writes it
    "select(NE(subtract(0, 1), subtract(0, 1)), add(0, 1), "
    "add(maximum(0, 1), log_plus_one(exponential(negate(abs(subtract(0, 1)))))))"
)


def known_reduction(op: Any, given: Sequence[Tensor]) -> str | None:
    """What ONNX calls the reducer of one real operand and its start, if it has it."""
    table = _ON_BOOLS if given[0].dtype == np.bool_ else _ON_NUMBERS
    return table.get(only_step(op)) if len(given) == 2 else None


def is_neutral(how: str, start: Tensor) -> bool:
    if how in ("Max", "Min") and kind(start.dtype) in "iu":
        limits = ml_dtypes.iinfo(start.dtype)
        return start.number == (limits.min if how == "Max" else limits.max)
    return start.number == _NEUTRAL[how]


def reduce_by(w: Writer, how: str, x: Term | Tensor, start: Tensor, axes: list[int]) -> Term:
    wide = np.int32 if start.dtype == np.bool_ else working_type(start.dtype)
    term = w.add(f"Reduce{how}", w.cast(start.like(w.lift(x)), wide), axes, keepdims=0, noop_with_empty_axes=1)
    if not is_neutral(how, start):
        term = w.add({"Sum": "Add", "Prod": "Mul"}.get(how, how), term, w.cast(start, wide))
    return w.cast(term, start.dtype)


def _spelled(value: Any) -> str:
    """A value of a reducer as a formula of its two arguments, which are 0 and 1."""
    step: Any = getattr(value.owner, "operation", None)
    if step is None:
        return str(value.arg_number if hasattr(value, "arg_number") else "?")
    name = word(step, "comparison_direction") if name_of(step) == "compare" else name_of(step)
    return f"{name}({', '.join(map(_spelled, step.operands))})"


def _is_log_add_exp(reducer: Any) -> bool:
    *steps, end = reducer.regions[0].blocks[0].operations
    return len(steps) <= _LOG_ADD_EXP.count("(") and list(map(_spelled, end.operands)) == [_LOG_ADD_EXP]


def running(w: Writer, reducer: Any, given: Sequence[Tensor], axis: int, is_backwards: bool) -> list[Term]:
    """Each element with all before it along an axis, or all after it. The operands are followed by their starts."""
    operands, flipped = given[: len(given) // 2], [axis] * is_backwards
    how = "LogAddExp" if len(given) == 2 and _is_log_add_exp(reducer) else known_reduction(reducer, given)
    if how is None:
        forwards = w.function(reducer)

        def combine(*terms: Term, wanted: Sequence[Any] = ()) -> list[Term]:
            first, second = terms[: len(operands)], terms[len(operands) :]
            return forwards(*second, *first) if is_backwards else forwards(*terms)

        terms = _running_by(w, combine, [x.like(w.flip(x, flipped)) for x in operands], axis)
        return [w.flip(term, flipped) for term in terms]
    (x,) = operands
    term = w.cast(x, np.int32 if x.dtype == np.bool_ else working_type(x.dtype))
    if how == "Sum":
        return [w.cast(w.add("CumSum", term, axis, reverse=int(is_backwards)), x.dtype)]
    options = {"operator": {"Prod": "Mul"}.get(how, how), "axis": axis}
    term = w.add("Running", w.flip(term, flipped), domain=contracts.DOMAIN, **options)
    return [w.cast(w.flip(term, flipped), x.dtype)]


def _running_by(w: Writer, combine: Function, operands: Sequence[Tensor], axis: int) -> list[Term]:
    """Each element combined with all before it. Each round doubles the number that every result covers."""
    length, reaches = operands[0].size(axis), 2 ** np.arange(31)
    rounds = w.add("ReduceSum", w.cast(w.add("Less", reaches, length)), keepdims=0)

    def step(number: Term, *terms: Term) -> list[Term]:
        places = w.iota(length) - w.add("Gather", reaches, number)
        earlier = [w.add("Gather", x, w.add("Max", places, 0), axis=axis) for x in terms]
        is_complete = w.add("Reshape", w.add("Less", places, 0), [length] + [1] * (operands[0].rank - 1 - axis))
        return [w.add("Where", is_complete, *both) for both in zip(terms, combine(*earlier, *terms), strict=True)]

    return w.repeat_many(rounds, operands, step)


def fold(
    w: Writer, combine: Function, terms: Sequence[Term], starts: Sequence[Tensor], count: Any, rank: int
) -> list[Term]:
    """Reduce the first of `rank` axes, of `count` elements, by combining neighbours. That keeps their order."""
    widths = [1, 0]  # the start goes first
    terms, count = [w.add("Pad", x, widths, start, [0]) for x, start in zip(terms, starts, strict=True)], count + 1
    if isinstance(count, Term):
        operands = [Tensor(x, (None,) * rank, start.dtype) for x, start in zip(terms, starts, strict=True)]
        return [w.add("Gather", x, -1) for x in _running_by(w, combine, operands, 0)]
    while count > 1:
        pairs = count // 2
        left, right = ([w.add("Slice", x, [first], [2 * pairs], [0], [2]) for x in terms] for first in (0, 1))
        odd = [w.add("Slice", x, [2 * pairs], [count], [0]) for x in terms]
        terms = [w.add("Concat", *both, axis=0) for both in zip(combine(*left, *right), odd, strict=True)]
        count -= pairs
    return [w.add("Squeeze", x, [0]) for x in terms]


def _reduce(w: Writer, op: Any, *given: Tensor) -> Any:
    axes, x = numbers(op, "dimensions"), given[0]
    if how := known_reduction(op, given):
        made = (how, x, axes) if is_neutral(how, given[1]) else ()
        return Tensor(reduce_by(w, how, x, given[1], axes), *type_of(op.results[0]), made=made)
    if len(given) == 4 and given[1].made == ("iota", *axes) and (how := _sought_extreme(op)):
        return _place_of_extreme(w, op, how, x, *axes)
    kept, count = [axis for axis in range(x.rank) if axis not in axes], math.prod(map(x.size, axes))
    operands, starts = given[: len(given) // 2], given[len(given) // 2 :]
    shape = [count, *map(x.size, kept)]
    rows = [w.add("Reshape", w.transpose(each, sorted(axes) + kept), shape, allowzero=1) for each in operands]
    return fold(w, w.function(op), rows, starts, count, len(shape))


def _sought_extreme(op: Any) -> str | None:
    """For the reducers of argmax and argmin, which prefer NaN and then the first of equals."""
    steps = [each.operation for each in op.regions[0].blocks[0].operations]
    tests = [word(each, "comparison_direction") for each in steps if name_of(each) == "compare"]
    return {"GT": "Max", "LT": "Min"}.get(tests[0]) if tests[1:] == ["NE", "EQ", "LT"] else None


def _place_of_extreme(w: Writer, op: Any, how: str, x: Tensor, axis: int) -> list[Term]:
    values = w.cast(x, np.int32 if x.dtype == np.bool_ else working_type(x.dtype))
    first = w.add(f"Arg{how}", values, axis=axis, keepdims=0)
    best = w.add(f"Reduce{how}", values, [axis], keepdims=0)
    return [w.cast(best, x.dtype), w.cast(first, type_of(op.results[1])[1])]


def _sort_keys(verdict: Any) -> list[Any]:
    """What a comparator compares, the first key first. JAX writes `a < b or (a == b and ...)` for several."""
    step: Any = getattr(verdict.owner, "operation", None)
    name = "" if step is None else name_of(step)
    if name == "compare" and word(step, "comparison_direction") == "LT":
        return [step.operands[0]]
    if name == "or" and name_of(tie := step.operands[1].owner.operation) == "and":
        return _sort_keys(step.operands[0]) + _sort_keys(tie.operands[1])
    raise Untranslatable("a sort by a function of its own")


def _places_in_order(w: Writer, key: Number, count: Any, axis: int, largest: bool) -> Term:
    """Equal keys keep their order."""
    return w.add_many(2, "TopK", order_key(key).term, [count], axis=axis, largest=int(largest))[1]


def _sort(w: Writer, op: Any, *given: Tensor) -> list[Term]:
    """A stable sort by each key, from the last, leaves them in order."""
    axis, block = op.attributes["dimension"].value % given[0].rank, op.regions[0].blocks[0]
    wanted = _sort_keys(list(block.operations)[-1].operands[0])
    parts, twice = iter(given), []
    for operand in op.operands:  # the comparator takes two elements of each in turn
        twice += [next(parts).whole for _ in range(1 + is_complex(operand))] * 2
    order = None
    for value, key in reversed(list(zip(wanted, w.function(op)(*twice, wanted=wanted), strict=True))):
        key = key if order is None else w.add("GatherElements", key, order, axis=axis)
        places = _places_in_order(w, Number(key, type_of(value)[1]), given[0].size(axis), axis, largest=False)
        order = places if order is None else w.add("GatherElements", order, places, axis=axis)
    return [w.add("GatherElements", x, order, axis=axis) for x in given]


def top_k(w: Writer, x: Tensor, count: Any) -> list[Term]:
    places = _places_in_order(w, Number(x.whole, x.dtype), count, -1, largest=True)
    return [w.add("GatherElements", x, places, axis=-1), w.cast(places, np.int32)]


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "chlo.top_k": lambda w, op, x: top_k(w, x, op.results[0].type.shape[-1]),
    "reduce": _reduce,
    "sort": _sort,
}
