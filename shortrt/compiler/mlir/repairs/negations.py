"""IREE takes any concatenation of a negated slice and another slice for the halves of a rotary embedding.

It looks only at their sizes, and so reads the wrong columns. A product with -1 has the same value, and is left alone.
"""

from iree.compiler import ir

from shortrt.compiler import irtools

_JOINS = ("tensor.concat", "tensor.insert_slice")
_PRODUCT = """%minus_one = arith.constant -1.0 : REAL
    %result = arith.mulf %x, %minus_one : REAL"""


def repair_negations(module: ir.Operation) -> None:
    """Rewrite each negation of a tensor, in a module after input conversion that joins any tensors."""
    operations = list(irtools.descendants(module))
    for op in operations if any(op.name in _JOINS for op in operations) else ():
        if op.name == "arith.negf" and op.parent.name.startswith("linalg."):
            kind = str(op.results[0].type)
            op.results[0].replace_all_uses_with(
                irtools.splice(op, _PRODUCT.replace("REAL", kind), kind, x=op.operands[0])
            )
            op.erase()
