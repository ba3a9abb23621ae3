"""What a fused group of primitives computes, as one expression for each element of its result.

| `op` | `args` | `detail` | Meaning |
|---|---|---|---|
| loop | | `Span` | The variable of a loop |
| sum | terms | factors, offset | A position. Every operand that is a position is a sum, and no term is |
| parameter | | name | A position that the host passes, so that kernels which differ only in it are one |
| divide, modulo, times, least, greatest | two positions | whether signed | |
| less, equal | two positions | | A condition |
| select | condition, two operands | | Computes both |
| choose | condition, two operands | | Computes only the one that is chosen, since the other may lie out of bounds |
| position | an int64 | its limit | That number as a position |
| number | position | | That position as an int64 |
| scalar | | size | An int64 that the host passes |
| constant | | bytes | |
| load | position | name | An element of a buffer. Further `args` only tie it to loops that write the buffer |
| apply | operands | operator, attributes | An element-wise operator |
| convert, bitcast | operand | | |
| check | condition, operand | name | The operand. Unless the condition holds, the call has the fault of that name |
| park | operand, position | | The operand, which is also stored there in the target for a later load |
| weigh | score, value | | A term of attention, whose reduction has a softmax for its operator |
| reduce | operand, then each loop's start and stop | operator, loops | |
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from shortrt.dtypes import DType

Size: TypeAlias = Any  # an int, or anything else that stands for a number which the host passes
TARGET, STATUS = "target", "status"  # the names of the buffer that is written, and of the call's first fault
MOST_ALIGNED = 8  # elements. A size that is not an int has a `unit`: a power of two up to this that divides it.


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    """Made by `make`, so two that compute the same are one object. A position has no `dtype`."""

    op: str
    dtype: Any
    args: tuple["Expr", ...]
    detail: Any
    loops: set["Expr"]  # whose variables it depends on

    def __repr__(self) -> str:
        return f"{self.op}[{self.detail}]{self.args}"


class Span(NamedTuple):
    number: int  # within its kernel
    extent: Size  # the variable stays below it
    likely: int  # a guess at the extent, which only steers the schedule
    is_whole: bool = True  # it runs from 0 to the extent
    may_split: bool = False  # into two loops, while the nest is being made


class Nest(NamedTuple):
    """For each round of the loops, `value` is stored at `address` of the target."""

    loops: tuple[Expr, ...]  # the outermost first
    address: Expr
    value: Expr
    serial: tuple[Expr, ...] = ()  # the loops whose rounds must follow one another
    running: str = ""  # an operator that combines each value with all before it along the one serial loop


_made: dict[Hashable, Expr] = {}


def make(op: str, dtype: DType | None, args: Iterable[Expr] = (), detail: Hashable = None) -> Expr:
    args = tuple(args)
    key = op, dtype and dtype.name, args, detail
    if (expr := _made.get(key)) is None:
        loops = {loop for arg in args for loop in arg.loops}
        expr = _made[key] = Expr(op, dtype, args, detail, loops)
        if op == "loop":
            loops.add(expr)
        elif op == "reduce":
            loops.difference_update(expr.detail[1])
    return expr


def parts(*roots: Expr, enters: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each expression within some once, but none that lies only within one which it never `enters`."""
    seen, waiting = set[Expr](), list(reversed(roots))
    while waiting:
        if (expr := waiting.pop()) not in seen:
            seen.add(expr)
            yield expr
            if enters(expr):
                waiting += reversed(expr.args)


def outside_reductions(*roots: Expr) -> list[Expr]:
    """The parts of some expressions, with their reductions but not the parts of those."""
    return list(parts(*roots, enters=lambda expr: expr.op != "reduce"))


def stride(address: Expr, loop: Expr) -> "Size | None":
    """How far a position moves in a round of a loop, or None if that varies."""
    if any(loop in term.loops and term is not loop for term in address.args):
        return None
    return address.detail[0][address.args.index(loop)] if loop in address.args else 0


def is_read_from_memory(address: Expr, loop: Expr) -> bool:
    """Whether a position follows a loop by way of the elements of a tensor."""
    return any(part.op == "load" and loop in part.loops for part in parts(address))
