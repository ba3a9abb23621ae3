"""Arithmetic on floats. An instruction that may be approximate is exact here."""

from standins.ptx.steps import Step, Writer, decoded, encoded
from standins.ptx.syntax import Type

# `{f}` is the suffix of C's functions for the type.
_FORMULAS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "fma": "__builtin_fma{f}(a, b, c)",
    "mad": "__builtin_fma{f}(a, b, c)",
    "div": "a / b",
    "rcp": "1 / a",
    "sqrt": "__builtin_sqrt{f}(a)",
    "rsqrt": "1 / __builtin_sqrt(a)",
    "neg": "-a",
    "abs": "__builtin_fabs{f}(a)",
    "min": "lesser(a, b)",
    "max": "greater(a, b)",
    "ex2": "__builtin_exp2{f}(a)",
    "lg2": "__builtin_log2{f}(a)",
    "sin": "__builtin_sin{f}(a)",
    "cos": "__builtin_cos{f}(a)",
    "tanh": "__builtin_tanh{f}(a)",
}
_COUNTERS = {"fma": "fma", "mad": "fma", "mul": "mul"}


def flushed(value: str, type: Type) -> str:
    least_normal = {"f16": "0x1p-14", "f64": "0x1p-1022"}.get(type.name, "0x1p-126")
    return f"flushed({value}, {least_normal})"


def limited(step: Step, value: str) -> str:
    """What `.sat` and `.relu` make of a result."""
    if step.take("sat"):
        return f"saturated({value})"
    return f"({value}) <= 0 ? 0 : ({value})" if step.take("relu") else value


def _arithmetic(step: Step) -> None:
    (type,) = step.types
    element, mode, flushes = type.element, step.take("rn", "rz", "rm", "rp", "approx", "full"), step.take("ftz")
    formula = _FORMULAS[step.name].format(f="f" * (element.c == "float"))
    if (step.name, mode) == ("div", "approx"):  # The reciprocal of a divisor beyond 2**126 is 0.
        formula = f"a * (float){flushed('1 / b', element)}"
    if step.name in ("min", "max") and step.take("NaN"):
        formula = f"a != a || b != b ? a + b : {formula}"
    formula = limited(step, formula)
    with step.block():
        sources = {name: step.bits(operand, type) for name, operand in zip("abc", step.operands[1:], strict=False)}
        step.emit("uint64_t packed = 0;" if type.bits == 64 else "uint32_t packed = 0;")
        for shift in range(0, type.bits, element.bits):
            with step.block(""):
                for name, bits in sources.items():
                    value = decoded(f"{bits} >> {shift}", element)
                    step.emit(f"{element.c} {name} = {flushed(value, element) if flushes else value};")
                step.emit(
                    f"packed |= {encoded(flushed(formula, element) if flushes else formula, element)} << {shift};"
                )
        step.write_bits(step.operands[0], "packed")
    step.round_by(mode)
    if step.name in _COUNTERS:
        step.emit(f"COUNT({_COUNTERS[step.name]}, {type.elements});")


def _copy_sign(step: Step) -> None:
    """The sign comes from the first operand."""
    bits = step.types[0]._replace(kind="u")
    with step.block():
        sign, magnitude = (step.bits(operand, step.types[0]) for operand in step.operands[1:])
        step.emit(f"{bits.c} top = ({bits.c})1 << {bits.bits - 1};")
        step.write_bits(step.operands[0], f"({sign} & top) | ({magnitude} & ~top)")


WRITERS: dict[str, Writer] = {**dict.fromkeys(_FORMULAS, _arithmetic), "copysign": _copy_sign}
