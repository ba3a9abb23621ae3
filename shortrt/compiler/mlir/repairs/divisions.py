"""An x86 CPU ends the process on an integer division by zero, and IREE divides the unused lanes of a vector by zero.

So inside a kernel a divisor of 0 counts as 1. The lowest integer over -1 would trap as well, and wraps around.
"""

from iree.compiler import ir

from shortrt.compiler import irtools

_DIVISIONS = {f"arith.{name}" for name in ("ceildivsi", "ceildivui", "divsi", "divui", "floordivsi", "remsi", "remui")}
_UNSIGNED = """%one = arith.constant 1 : INT
    %divisor = arith.maxui %b, %one : INT
    %result = OP %a, %divisor : INT"""
_SIGNED = """%zero = arith.constant 0 : INT
    %one = arith.constant 1 : INT
    %next = arith.addi %b, %one : INT
    %traps = arith.cmpi ule, %next, %one : INT
    %divisor = arith.select %traps, %one, %b : INT
    %plain = OP %a, %divisor : INT
    %negated = arith.subi %zero, %plain : INT
    %minus_one = arith.cmpi eq, %next, %zero : INT
    %result = arith.select %minus_one, %negated, %plain : INT"""


def repair_divisions(module: ir.Operation) -> None:
    """Rewrite each division of elements by one that is not a constant, in a module after input conversion."""
    for op in list(irtools.descendants(module)):
        if op.name in _DIVISIONS and op.parent.name.startswith("linalg."):
            (a, b), kind = op.operands, op.results[0].type
            if isinstance(kind, ir.IntegerType) and irtools.constant(b) is None:
                text = (_UNSIGNED if op.name.endswith("ui") else _SIGNED).replace("OP", op.name)
                safe = irtools.splice(op, text.replace("INT", str(kind)), str(kind), a=a, b=b)
                op.results[0].replace_all_uses_with(safe)
                op.erase()
