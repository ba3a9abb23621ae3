"""Comparing and choosing."""

from standins.ptx.floats import flushed
from standins.ptx.steps import Step, Writer, decoded, listed
from standins.ptx.syntax import PRED, Type

_ORDERED = {"eq": "a == b", "ne": "a < b || a > b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
_RELATIONS = {
    **_ORDERED,
    **{f"{name}u": f"a != a || b != b || {formula}" for name, formula in _ORDERED.items()},
    **{"lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b"},
    **{"num": "a == a && b == b", "nan": "a != a || b != b"},
}
_JOINTS = {"and": "&", "or": "|", "xor": "^"}
_CLASSES = {
    "finite": "__builtin_isfinite(a)",
    "infinite": "__builtin_isinf(a)",
    "number": "a == a",
    "notanumber": "a != a",
    "normal": "__builtin_isnormal(a) || a == 0",
    "subnormal": "__builtin_isfinite(a) && !__builtin_isnormal(a) && a != 0",
}


def _outcomes(step: Step, type: Type) -> list[str]:
    """The comparison and its opposite, or one comparison for each half of a packed type. A predicate may join in."""
    relation, joint, flushes = _RELATIONS[step.need(*_RELATIONS)], step.take(*_JOINTS), step.take("ftz")
    sources = {name: step.bits(operand, type) for name, operand in zip("ab", step.operands[1:], strict=False)}
    step.emit("uint32_t first, second;")
    for at, outcome in enumerate(["first", "second"][: type.elements]):
        with step.block(""):
            for name, bits in sources.items():
                value = decoded(f"{bits} >> {16 * at}", type.element)
                step.emit(f"{type.element.c} {name} = {flushed(value, type.element) if flushes else value};")
            step.emit(f"{outcome} = {relation};")
    outcomes = ["first", "second" if type.elements == 2 else "!first"]
    if not joint:
        return outcomes
    step.read("c", step.operands[3], PRED)
    return [f"({outcome} {_JOINTS[joint]} c)" for outcome in outcomes]


def _set_predicates(step: Step) -> None:
    with step.block():
        for result, outcome in zip(listed(step.operands[0]), _outcomes(step, *step.types), strict=False):
            step.write(result, PRED, outcome)


def _set(step: Step) -> None:
    result, source = step.types
    if result.elements > 1 or source.elements > 1:
        raise step.unknown()
    with step.block():
        outcome, _ = _outcomes(step, source)
        step.write(step.operands[0], result, f"{outcome} ? {1 if result.kind == 'f' else -1} : 0")


def _select(step: Step) -> None:
    (type,), (result, first, second, condition) = step.types, step.operands
    with step.block():
        step.emit(f"{type._replace(kind='u').c} a = {step.bits(first, type)}, b = {step.bits(second, type)};")
        step.write_bits(result, f"{step.bits(condition, PRED)} ? a : b")


def _classify(step: Step) -> None:
    step.compute(PRED, f"!!({_CLASSES[step.need(*_CLASSES)]})", *step.types)


WRITERS: dict[str, Writer] = {"setp": _set_predicates, "set": _set, "selp": _select, "testp": _classify}
