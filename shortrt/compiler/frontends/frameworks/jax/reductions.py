"""Reductions and sorts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shortrt.compiler.frontends.frameworks.jax.formulas import Number, order_key
from shortrt.compiler.frontends.frameworks.jax.operations import is_complex, name_of, numbers, only_step, type_of, word
from shortrt.compiler.frontends.frameworks.jax.writer import (
    Function,
    NeedsFixedShapes,
    Tensor,
    Term,
    Untranslatable,
    Writer,
    working_type,
)

NEUTRAL = {"Sum": 0, "Prod": 1, "Max": -math.inf, "Min": math.inf}
_ON_NUMBERS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
_ON_BOOLS = {"add": "Max", "maximum": "Max", "or": "Max", "and": "Min", "minimum": "Min", "multiply": "Min"}


def known_reduction(op: Any, given: Sequence[Tensor]) -> str | None:
    """What ONNX calls the reducer of one real operand and its start, if it has it."""
    table = _ON_BOOLS if given[0].dtype == np.bool_ else _ON_NUMBERS
    return table.get(only_step(op)) if len(given) == 2 else None


def reduce_by(w: Writer, how: str, x: Term | Tensor, start: Tensor, axes: list[int]) -> Term:
    wide = np.int32 if start.dtype == np.bool_ else working_type(start.dtype)
    term = w.add(f"Reduce{how}", w.cast(start.like(w.lift(x)), wide), axes, keepdims=0, noop_with_empty_axes=1)
    if start.number != NEUTRAL[how]:
        term = w.add({"Sum": "Add", "Prod": "Mul"}.get(how, how), term, w.cast(start, wide))
    return w.cast(term, start.dtype)


def fold(w: Writer, combine: Function, terms: Sequence[Term], starts: Sequence[Tensor], count: int) -> list[Term]:
    """Reduce the first axis, of `count` elements, by combining neighbours. That keeps their order."""
    widths = [1, 0]  # the start goes first
    terms, count = [w.add("Pad", x, widths, start, [0]) for x, start in zip(terms, starts, strict=True)], count + 1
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
        made = (how, x, axes) if given[1].number == NEUTRAL[how] else ()
        return Tensor(reduce_by(w, how, x, given[1], axes), *type_of(op.results[0]), made=made)
    if len(given) == 4 and given[1].made == ("iota", *axes) and (how := _sought_extreme(op)):
        return _place_of_extreme(w, op, how, x, *axes)
    lengths = [x.shape[axis] for axis in axes]
    if None in lengths:
        raise NeedsFixedShapes("a reduction by a function of its own")
    kept, count = [axis for axis in range(x.rank) if axis not in axes], math.prod(map(x.size, axes))
    operands, starts = given[: len(given) // 2], given[len(given) // 2 :]
    shape = [count, *map(x.size, kept)]
    rows = [w.add("Reshape", w.transpose(each, sorted(axes) + kept), shape, allowzero=1) for each in operands]
    return fold(w, w.function(op), rows, starts, count)


def _sought_extreme(op: Any) -> str | None:
    """For the reducers of argmax and argmin, which prefer NaN and then the first of equals."""
    steps = [each.operation for each in op.regions[0].blocks[0].operations]
    tests = [word(each, "comparison_direction") for each in steps if name_of(each) == "compare"]
    return {"GT": "Max", "LT": "Min"}.get(tests[0]) if tests[1:] == ["NE", "EQ", "LT"] else None


def _place_of_extreme(w: Writer, op: Any, how: str, x: Tensor, axis: int) -> list[Term]:
    values = w.cast(x, np.int32 if x.dtype == np.bool_ else working_type(x.dtype))
    best = w.add(f"Reduce{how}", values, [axis])
    wins = w.add("Or", w.add("Equal", values, best), w.add("Not", w.add("Equal", values, values)))
    places = w.add("Where", wins, w.cast(w.iota(x.size(axis), x.rank - 1 - axis), np.int32), np.int32(2**31 - 1))
    first = w.cast(w.add("ReduceMin", places, [axis], keepdims=0), type_of(op.results[1])[1])
    return [w.cast(w.add("Squeeze", best, [axis]), x.dtype), first]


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


def _top_k(w: Writer, op: Any, x: Tensor) -> list[Term]:
    places = _places_in_order(w, Number(x.whole, x.dtype), op.results[0].type.shape[-1], -1, largest=True)
    return [w.add("GatherElements", x, places, axis=-1), w.cast(places, np.int32)]


REDUCTIONS: dict[str, Callable[..., Any]] = {"chlo.top_k": _top_k, "reduce": _reduce, "sort": _sort}
