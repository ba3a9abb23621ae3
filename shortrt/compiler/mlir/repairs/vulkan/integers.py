"""Completing IREE's emulation of the integers that a Vulkan target lacks.

It holds a short integer in 32 bits, and then compares and divides whatever has overflowed into the upper ones. It
holds an i64 as two halves, but can neither divide those nor pass them through a loop or a branch.
"""

import re

from iree.compiler import ir

from shortrt.compiler import irtools

_READS_UPPER_BITS = r"arith\.(cmpi|(div|rem|shr|min|max)[su]i)"
_WIDENED = """%{x}_low = arith.extui %{x} : {short} to i32
    %{x}_top = arith.shli %{x}_low, %spare : i32
    %{x}_wide = arith.shr{sign}i %{x}_top, %spare : i32
"""
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_PAIR = "vector<2xi32>"
_TO_PAIR = f"""%bits = arith.constant 32 : i64
    %top = arith.shrui %x, %bits : i64
    %low = arith.trunci %x : i64 to i32
    %high = arith.trunci %top : i64 to i32
    %result = vector.from_elements %low, %high : {_PAIR}"""
_FROM_PAIR = f"""%bits = arith.constant 32 : i64
    %low = vector.extract %x[0] : i32 from {_PAIR}
    %high = vector.extract %x[1] : i32 from {_PAIR}
    %wide_low = arith.extui %low : i32 to i64
    %wide_high = arith.extui %high : i32 to i64
    %top = arith.shli %wide_high, %bits : i64
    %result = arith.ori %top, %wide_low : i64"""
# Long division of the sizes. The dividend's bits leave at the top, and the quotient's enter at the bottom.
_QUOTIENT = """%zero = arith.constant 0 : i64
    %one = arith.constant 1 : i64
    %last = arith.constant 63 : i64
    %first = arith.constant 0 : index
    %step = arith.constant 1 : index
    %rounds = arith.constant 64 : index
    %a_negated = arith.subi %zero, %a : i64
    %b_negated = arith.subi %zero, %b : i64
    %a_below = arith.cmpi {sign}lt, %a, %zero : i64
    %b_below = arith.cmpi {sign}lt, %b, %zero : i64
    %dividend = arith.select %a_below, %a_negated, %a : i64
    %divisor = arith.select %b_below, %b_negated, %b : i64
    %size, %left = scf.for %round = %first to %rounds step %step
        iter_args(%bits = %dividend, %rest = %zero) -> (i64, i64) {{
      %leaving = arith.shrui %bits, %last : i64
      %doubled = arith.addi %rest, %rest : i64
      %more = arith.ori %doubled, %leaving : i64
      %fits = arith.cmpi uge, %more, %divisor : i64
      %less = arith.subi %more, %divisor : i64
      %next_rest = arith.select %fits, %less, %more : i64
      %entering = arith.select %fits, %one, %zero : i64
      %moved = arith.addi %bits, %bits : i64
      %next_bits = arith.ori %moved, %entering : i64
      scf.yield %next_bits, %next_rest : i64, i64
    }}
    %negated = arith.subi %zero, %size : i64
    %is_negative = arith.xori %a_below, %b_below : i1
    %result = arith.select %is_negative, %negated, %size : i64"""


def emulate_integers(module: ir.Operation) -> None:
    """For a module of shortrt's own kernels, whose code has yet to be generated."""
    for variant in irtools.descendants(module, skip=("hal.executable.variant", *irtools.FUNCTIONS)):
        if variant.name != "hal.executable.variant":
            continue
        (computes,) = re.findall(r"compute = +([\w|]+)", str(variant.attributes["target"]))
        lacking = {f"i{bits}" for bits in (8, 16, 64) if f"int{bits}" not in computes.split("|")}
        for op in list(irtools.descendants(variant)) if lacking else ():
            if re.fullmatch(_READS_UPPER_BITS, op.name) and (kind := str(op.operands[0].type)) in lacking:
                if kind != "i64":
                    _widen(op, kind)
                elif op.name.startswith("arith.div"):
                    _replace(op, _QUOTIENT.format(sign=op.name[-2]))
        for op in list(irtools.descendants(variant)) if "i64" in lacking else ():
            if op.name.startswith("scf."):
                _pass_pairs(op)


def _replace(op: ir.Operation, text: str) -> None:
    (a, b), (result,) = op.operands, op.results
    result.replace_all_uses_with(irtools.splice(op, text, str(result.type), a=a, b=b))
    op.erase()


def _widen(op: ir.Operation, short: str) -> None:
    """By shifts, since IREE would fold a mere extension away again."""
    if op.name == "arith.cmpi":
        predicate = _PREDICATES[op.attributes["predicate"].value]
        is_signed, text = predicate[0] == "s", f"%result = arith.cmpi {predicate}, %a_wide, %b_wide : i32"
    else:
        is_signed = op.name.endswith("si")
        text = f"%wide = {op.name} %a_wide, %b_wide : i32\n%result = arith.trunci %wide : i32 to {short}"
    operands = "".join(_WIDENED.format(x=name, short=short, sign="s" if is_signed else "u") for name in "ab")
    _replace(op, f"%spare = arith.constant {32 - int(short[1:])} : i32\n{operands}{text}")


def _pass_pairs(op: ir.Operation) -> None:
    """Make a pair of each i64 that enters or leaves an operation of control flow, or one of its blocks."""
    for at, x in enumerate(op.operands):
        if str(x.type) == "i64":
            op.operands[at] = irtools.splice(op, _TO_PAIR, _PAIR, x=x)
    for block in (block for region in op.regions for block in region.blocks):
        for x in irtools.of_type(block.arguments, "i64"):
            _receive_pair(x, block.operations[0].operation)
    for x in irtools.of_type(op.results, "i64"):
        siblings = list(irtools.children(op.parent))
        _receive_pair(x, siblings[siblings.index(op) + 1])


def _receive_pair(x: ir.Value, before: ir.Operation) -> None:
    uses = [(use.owner, use.operand_number) for use in x.uses]
    x.set_type(ir.Type.parse(_PAIR))
    whole = irtools.splice(before, _FROM_PAIR, "i64", x=x)
    for user, at in uses:
        user.operands[at] = whole
