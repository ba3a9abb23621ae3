"""Loads, stores and atomic updates. machine/memory.c checks and counts them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from standins.ptx.steps import Step, Writer, decoded, encoded, listed
from standins.ptx.syntax import SINK, U64, Address, Instruction, Label, Operand, Register, Variable

_SPACES = {"global": "GLOBAL", "const": "GLOBAL", "shared": "SHARED", "shared::cta": "SHARED", "local": "LOCAL"}
_WINDOWS = {"GLOBAL": "0", "SHARED": "SHARED_WINDOW", "LOCAL": "LOCAL_WINDOW"}
# One warp runs at a time, and nothing is cached.
_WITHOUT_EFFECT = (
    *("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "gl", "gpu", "sys"),
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"),
)
_UPDATES = {
    "add": "old + b",
    "min": "MIN(old, b)",
    "max": "MAX(old, b)",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "exch": "b",
    "cas": "old == b ? c : old",
}


def _skip_hints(step: Step) -> None:
    step.modifiers = [x for x in step.modifiers if x not in _WITHOUT_EFFECT and not x.startswith(("L1::", "L2::"))]


def locate(step: Step, address: Operand, access: str, size: int, unused: int = 0, lanes: str = "warp->mask") -> None:
    """Emit what makes `found[lane]` point to each lane's bytes."""
    if not isinstance(address, Address) or size > 16:
        raise step.unknown()
    _skip_hints(step)
    base, step.offset = address
    space = _SPACES.get(step.take(*_SPACES) or "", "GENERIC")
    step.emit("char *found[LANES];")
    if isinstance(base, Variable):
        step.take("param", "param::func", "param::entry")
        step.base, space, base = base, base.space.upper(), "0"
    if space == "PARAM":
        step.emit("EACH_LANE found[lane] = (char *)warp->launch->request.parameters + instruction->offset;")
        return
    wrapped = "(uint32_t)" if isinstance(base, Register) and base.bits == 32 else ""
    step.emit(
        "uint64_t addresses[LANES];",
        f"EACH_LANE addresses[lane] = {wrapped}({step.bits(base, U64)} + instruction->offset);",
        f"standin_locate(warp, {lanes}, {space}, {access}, {size}, {size - unused}, addresses, found);",
    )


def without_unread_results(body: Sequence[Instruction | Label]) -> Iterator[Instruction | Label]:
    """In a vector load, a register that appears nowhere else becomes the sink."""
    instructions = (each for each in body if isinstance(each, Instruction))
    uses = Counter(register for each in instructions for register in _registers(each.operands))
    for each in body:
        if isinstance(each, Instruction) and each.opcode.startswith("ld.") and isinstance(each.operands[0], list):
            results: list[Operand] = [x if isinstance(x, Register) and uses[x] > 1 else SINK for x in each.operands[0]]
            each = each._replace(operands=[results, *each.operands[1:]])
        yield each


def _registers(operand: Operand) -> Iterator[Register]:
    if isinstance(operand, Register):
        yield operand
    elif isinstance(operand, Address):
        yield from _registers(operand.base)
    elif isinstance(operand, list):
        for part in operand:
            yield from _registers(part)


def _load(step: Step) -> None:
    (type,), results = step.types, listed(step.operands[0])
    step.take("v2", "v4")
    used = max((at for at, result in enumerate(results) if result != SINK), default=0) + 1
    width = type.bits // 8
    locate(step, step.operands[1], "LOAD", len(results) * width, unused=(len(results) - used) * width)
    stored = type if type.kind == "s" else type._replace(kind="u")
    with step.block():
        for at, result in enumerate(results):
            step.write_bits(result, f"(({stored.c} *)found[lane])[{at}]")


def _store(step: Step) -> None:
    (type,), sources = step.types, listed(step.operands[1])
    step.take("v2", "v4")
    locate(step, step.operands[0], "STORE", len(sources) * type.bits // 8)
    with step.block("EACH_LANE"):
        for at, source in enumerate(sources):
            step.emit(f"(({type._replace(kind='u').c} *)found[lane])[{at}] = {step.bits(source, type)};")


def _update(step: Step) -> None:
    """`red` is `atom` without a result."""
    (type,), formula = step.types, _UPDATES[step.need(*_UPDATES)]
    result, address, *sources = step.operands if step.name == "atom" else [SINK, *step.operands]
    if type.elements > 1:
        raise step.unknown()
    step.take("noftz")
    locate(step, address, "ATOMIC", type.bits // 8)
    with step.block("EACH_OF(warp->mask)"):
        for name, source in zip("bc", sources, strict=False):
            step.read(name, source, type)
        step.emit(f"{type._replace(kind='u').c} *place = (void *)found[lane], before = *place;")
        step.emit(f"{type.c} old = {decoded('before', type)};", f"*place = {encoded(formula, type)};")
        step.write_bits(result, "before")


def _convert_address(step: Step) -> None:
    sign = "-" if step.take("to") else "+"
    step.compute(U64, f"a {sign} {_WINDOWS[_SPACES[step.need(*_SPACES)]]}", U64)


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(("ld", "ldu"), _load),
    **dict.fromkeys(("atom", "red"), _update),
    **dict.fromkeys(("fence", "membar"), _skip_hints),
    "st": _store,
    "cvta": _convert_address,
}
