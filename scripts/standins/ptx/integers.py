"""Arithmetic and logic on integers, bits and predicates."""

from standins.ptx.steps import Step, Writer
from standins.ptx.syntax import TYPES, U32, Register

_CARRY = Register("the carry", 32)

# All operands have the instruction's type.
_UNIFORM = {
    "neg": "-a",
    "abs": "a < 0 ? -a : a",
    "min": "MIN(a, b)",
    "max": "MAX(a, b)",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "cnot": "!a",
    "sad": "c + (a < b ? b - a : a - b)",
    "prmt": "permuted(a, b, c)",
    "lop3": "by_truth_table(a, b, c, d)",
}


def _uniform(step: Step) -> None:
    (type,) = step.types
    step.compute(type, _UNIFORM[step.name], *[type] * (len(step.operands) - 1))


def _divide(step: Step) -> None:
    """A GPU does not trap. What it gives for a divisor of 0 is unspecified."""
    (type,) = step.types
    formula, by_minus_one = ("a / b", "-a") if step.name == "div" else ("a % b", "0")
    if type.kind == "s":
        formula = f"b == -1 ? {by_minus_one} : {formula}"
    step.compute(type, f"b == 0 ? -1 : {formula}", type, type)


def _product(step: Step) -> tuple[str, bool]:
    """A formula, and whether its value has twice the width."""
    (type,) = step.types
    half, whole = step.need("lo", "hi", "wide"), f"({type.doubled.c})a * b"
    return {"lo": "a * b", "hi": f"({whole} >> {type.bits})", "wide": whole}[half], half == "wide"


def _multiply(step: Step) -> None:
    (type,) = step.types
    product, is_wide = _product(step)
    step.compute(type.doubled if is_wide else type, product, type, type)


def _add(step: Step) -> None:
    """Sums, differences and multiply-adds, which may take and leave a carry."""
    (type,) = step.types
    sign = "-" if step.name.startswith("sub") else "+"
    first, is_wide = _product(step) if step.name.startswith("mad") else ("a", False)
    result = type.doubled if is_wide else type
    second, sources = ("c", (type, type, result)) if step.name.startswith("mad") else ("b", (type, type))
    takes_carry, leaves_carry = step.name.endswith("c"), step.take("cc")
    if not takes_carry and not leaves_carry:
        step.compute(result, f"{first} {sign} {second}", *sources)
        return
    word = type._replace(kind="u")
    with step.block():
        for name, operand in zip("abc", step.operands[1:], strict=False):
            step.read(name, operand, type)
        step.read("carry", _CARRY if takes_carry else "0", U32)
        step.emit(
            f"{word.doubled.c} total = ({word.doubled.c})({word.c})({first}) {sign} ({word.c}){second} {sign} carry;"
        )
        step.write(step.operands[0], type, "total")
        if leaves_carry:
            step.write(_CARRY, U32, f"total >> {type.bits} & 1")


def _shift(step: Step) -> None:
    """A count beyond the width counts as the width."""
    (type,) = step.types
    if step.name == "shr" and type.kind == "s":
        step.compute(type, f"a >> MIN(b, {type.bits - 1})", type, U32)
    else:
        step.compute(type, f"b < {type.bits} ? a {'<<' if step.name == 'shl' else '>>'} b : 0", type, U32)


def _funnel(step: Step) -> None:
    count = "MIN(c, 32)" if step.need("clamp", "wrap") == "clamp" else "(c & 31)"
    both = "((uint64_t)b << 32 | a)"
    step.compute(U32, f"{both} << {count} >> 32" if step.need("l", "r") == "l" else f"{both} >> {count}", U32, U32, U32)


def _count_bits(step: Step) -> None:
    (type,) = step.types
    step.compute(U32, "__builtin_popcountll(a)" if step.name == "popc" else f"{type.bits} - bit_length(a)", type)


def _find_bit(step: Step) -> None:
    (type,) = step.types
    length = "bit_length(a < 0 ? ~a : a)"
    step.compute(U32, f"{length} ? {type.bits} - {length} : -1" if step.take("shiftamt") else f"{length} - 1", type)


def _reverse(step: Step) -> None:
    (type,) = step.types
    step.compute(type, f"reversed(a, {type.bits})", type)


def _extract(step: Step) -> None:
    (type,) = step.types
    step.compute(type, f"bit_field(a, b & 255, c & 255, {type.bits}, {int(type.kind == 's')})", type, U32, U32)


def _insert(step: Step) -> None:
    (type,) = step.types
    step.compute(type, "with_bit_field(a, b, c & 255, d & 255)", type, type, U32, U32)


def _extend(step: Step) -> None:
    (type,) = step.types
    length = "MIN(b, 32)" if step.need("clamp", "wrap") == "clamp" else "b & 31"
    step.compute(type, f"bit_field(a, 0, {length}, 32, {int(type.kind == 's')})", type, U32)


def _dot(step: Step) -> None:
    first, second = (TYPES[f"{type.kind}8"].c for type in step.types)
    terms = (f"({first})(a >> {shift}) * ({second})(b >> {shift})" for shift in range(0, 32, 8))
    step.compute(U32, f"c + {' + '.join(terms)}", U32, U32, U32)


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(_UNIFORM, _uniform),
    **dict.fromkeys(("add", "addc", "sub", "subc", "mad", "madc"), _add),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz"), _count_bits),
    "mul": _multiply,
    "shf": _funnel,
    "bfind": _find_bit,
    "brev": _reverse,
    "bfe": _extract,
    "bfi": _insert,
    "szext": _extend,
    "dp4a": _dot,
}
