"""Checks at the start of a function that its sizes and slice positions fit, which IREE takes on trust.

They are computed from scalar arguments and the shapes of the inputs alone, before any work is queued, so a call
that fails one has done nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir

from shortrt.compiler import irtools

_INVALID_ARGUMENT = 3  # IREE's status code.


@dataclass(frozen=True, eq=False)
class Formula:
    """An integer that is known when a call starts: an argument, one of its axes, or an operation on such.

    Without an origin, it is the product of its two operands.
    """

    origin: "ir.Value | ir.Operation | None"
    axis: int | None = None
    operands: "tuple[Formula | int, ...]" = ()


Known = Formula | int


class Equal(NamedTuple):
    """Two sizes that an operation needs equal."""

    op: ir.Operation
    first: Known
    second: Known


class Within(NamedTuple):
    """A run of elements that an operation takes from an axis."""

    op: ir.Operation
    start: Known
    length: Known
    extent: Known


class Asserted(NamedTuple):
    """The condition of one of the source's own `cf.assert`s, which thus keeps its turn among the checks."""

    op: ir.Operation
    condition: Known


Need = Equal | Within | Asserted

# As unsigned numbers, negative ones are too large.
_EQUAL = "%holds = arith.cmpi eq, %first, %second : index"
_WITHIN = """%zero = arith.constant 0 : index
    %room = arith.subi %extent, %start : index
    %starts = arith.cmpi ule, %start, %extent : index
    %ends = arith.cmpi ule, %length, %room : index
    %empty = arith.cmpi eq, %length, %zero : index
    %inside = arith.andi %starts, %ends : i1
    %holds = arith.ori %inside, %empty : i1"""


def insert(function: ir.Operation, needs: list[Need]) -> None:
    """Make a function fail at once unless each need is met."""
    first = next(irtools.children(function))
    values: dict[Known, ir.Value] = {}

    def compute(known: Known, kind: ir.Type) -> ir.Value:
        if known not in values:
            if isinstance(known, int):
                values[known] = irtools.splice(first, f"%result = arith.constant {known} : index", "index")
            elif known.origin is None:
                a, b = (compute(factor, ir.IndexType.get()) for factor in known.operands)
                values[known] = irtools.splice(first, "%result = arith.muli %a, %b : index", "index", a=a, b=b)
            elif isinstance(known.origin, ir.Operation):
                operands = [compute(k, v.type) for k, v in zip(known.operands, known.origin.operands, strict=True)]
                clone = known.origin.clone(ir.InsertionPoint(first)).operation
                for position, operand in enumerate(operands):
                    clone.operands[position] = operand
                values[known] = clone.results[0]
            else:
                values[known] = known.origin if known.axis is None else _dimension(first, known.origin, known.axis)
        return _convert(first, values[known], kind)

    distinct: dict[object, Need] = {}
    for need in needs:
        distinct.setdefault((type(need), *need[1:]), need)
    for need in distinct.values():
        if isinstance(need, Asserted):
            condition = compute(need.condition, need.op.operands[0].type)
            need.op.clone(ir.InsertionPoint(first)).operation.operands[0] = condition
            continue
        test, fault = (_EQUAL, "sizes do not agree") if isinstance(need, Equal) else (_WITHIN, "slice is out of range")
        message = ir.StringAttr.get(f"with these arguments, the {fault} in {need.op.name}{_place(need.op.location)}")
        # Unlike cf.assert, this survives every optimisation level. IREE rejects it if the status folds to zero.
        text = f"""{test}
            %ok = arith.constant 0 : i32
            %invalid = arith.constant {_INVALID_ARGUMENT} : i32
            %opaque = util.optimization_barrier %holds : i1
            %status = arith.select %opaque, %ok, %invalid : i32
            util.status.check_ok %status, {message}"""
        numbers = {name: compute(getattr(need, name), ir.IndexType.get()) for name in need._fields[1:]}
        irtools.splice(first, text, **numbers)
    # IREE submits the work on each side of an assertion apart, and can fail on what the two sides share.
    for op in {need.op for need in needs if isinstance(need, Asserted) and need.op.parent == function}:
        op.erase()


def _dimension(before: ir.Operation, argument: ir.Value, axis: int) -> ir.Value:
    text = f"%axis = arith.constant {axis} : index\n%result = tensor.dim %of, %axis : {argument.type}"
    if str(argument.type) == "!hal.buffer_view":
        text = f"%result = hal.buffer_view.dim<%of : !hal.buffer_view>[{axis}] : index"
    return irtools.splice(before, text, "index", of=argument)


def _convert(before: ir.Operation, value: ir.Value, kind: ir.Type) -> ir.Value:
    for step in (ir.IndexType.get(), kind):
        if value.type not in (step, kind):
            value = ir.Operation.create("arith.index_cast", [step], [value], ip=ir.InsertionPoint(before)).result
    return value


def _place(location: ir.Location) -> str:
    """Only the line of a file: the cache serves one program to every file with the same text."""
    if isinstance(location, ir.NameLoc):
        return f" ({location.name_str})"
    return f" at line {location.start_line}" if isinstance(location, ir.FileLineColLoc) else ""
