"""Instructions in which the lanes of a warp work together."""

import re

from standins.ptx.memory import locate
from standins.ptx.steps import Step, Writer, listed
from standins.ptx.syntax import PRED, U32

# The lane that a lane reads from, and whether that one is within its segment.
_SHUFFLES = {
    "up": ("lane - (int)(b & 31)", "source >= bound"),
    "down": ("lane + (b & 31)", "source <= bound"),
    "bfly": ("lane ^ (b & 31)", "source <= bound"),
    "idx": ("(lane & segment) | (b & 31 & ~segment)", "source <= bound"),
}
_VOTES = {"all": "ayes == members", "any": "ayes != 0", "uni": "ayes == members || !ayes", "ballot": "ayes"}
_REDUCTIONS = {"add": "a + b", "min": "MIN(a, b)", "max": "MAX(a, b)", "and": "a & b", "or": "a | b", "xor": "a ^ b"}


def _among_members(step: Step) -> None:
    """The last operand names the lanes that take part."""
    step.need("sync")
    step.kind, step.members = "COLLECTIVE", step.hold(step.operands[-1], U32)
    with step.block("EACH_OF(warp->mask)"):
        step.emit(f"if (!({step.bits(step.operands[-1], U32)} >> lane & 1))")
        step.emit('standin_fail(warp, lane, "a thread is not in the mask of its own instruction");')


def _among_all(step: Step) -> None:
    step.need("sync")
    step.need("aligned")
    step.kind = "COLLECTIVE"


def _shuffle(step: Step) -> None:
    """A lane that takes no part gives an undefined value."""
    _among_members(step)
    results, value, offset, limits, mask = step.operands
    source, is_within = _SHUFFLES[step.need(*_SHUFFLES)]
    step.emit("Slot given;", f"EACH_LANE given[lane] = warp->active[lane] ? {step.bits(value, U32)} : POISON;")
    with step.block():
        for name, operand in (("b", offset), ("c", limits), ("members", mask)):
            step.read(name, operand, U32)
        step.emit(
            "int segment = c >> 8 & 31, bound = (lane & segment) | (c & 31 & ~segment);",
            f"int source = {source}, is_within = {is_within};",
            "source = is_within ? source : lane;",
        )
        values = ("members >> source & 1 ? given[source] : POISON", "is_within")
        for result, bits in zip(listed(results), values, strict=False):
            step.write_bits(result, bits)


def _vote(step: Step) -> None:
    _among_members(step)
    result, predicate, mask = step.operands
    step.emit("uint32_t votes = 0;", f"EACH_LANE votes |= {step.bits(predicate, PRED)} << lane;")
    with step.block():
        step.emit(f"uint32_t members = {step.bits(mask, U32)} & warp->mask, ayes = votes & members;")
        step.write_bits(result, _VOTES[step.need(*_VOTES)])


def _reduce(step: Step) -> None:
    _among_members(step)
    (type,), (result, value, mask) = step.types, step.operands
    step.emit(f"{type.c} given[LANES];", f"EACH_LANE given[lane] = {step.bits(value, type)};")
    with step.block("EACH_OF(warp->mask)"):
        step.emit(
            f"uint32_t others = {step.bits(mask, U32)} & warp->mask & ~(1u << lane);", f"{type.c} a = given[lane];"
        )
        step.emit(f"EACH_OF(others) {{ {type.c} b = given[lane]; a = {_REDUCTIONS[step.need(*_REDUCTIONS)]}; }}")
        step.write(result, type, "a")


def _load_matrices(step: Step) -> None:
    """Lanes 8i to 8i + 7 point to the rows of matrix i, of which each lane gets two neighbours in a row or column."""
    _among_all(step)
    step.need("m8n8")
    step.need("x1", "x2", "x4")
    results, is_transposed = listed(step.operands[0]), step.take("trans")
    locate(step, step.operands[1], "LOAD_FOR_WARP", 16, lanes=hex((1 << 8 * len(results)) - 1))
    with step.block():
        step.emit("uint16_t **rows = (void *)found;", "int group = lane / 4, pair = lane % 4 * 2;")
        for at, result in enumerate(results):
            places = [(f"pair + {half}", "group") if is_transposed else ("group", f"pair + {half}") for half in (0, 1)]
            low, high = (f"rows[{8 * at} + {row}][{column}]" for row, column in places)
            step.write_bits(result, f"{low} | (uint32_t){high} << 16")


def _multiply_matrices(step: Step) -> None:
    """D = A B + C, of 16 rows and 8 columns.

    Four lanes make a group, which holds rows `group` and `group + 8` of A, C and D, and column `group` of B.
    """
    _among_all(step)
    shape = re.fullmatch(r"m16n8k(\d+)", step.modifiers[0])
    if (
        not shape
        or step.modifiers[1:] != ["row", "col"]
        or any(type.kind != "f" or type.bits > 32 for type in step.types)
    ):
        raise step.unknown()
    step.modifiers.clear()
    depth, (d_type, a_type, b_type, c_type) = int(shape[1]), step.types
    d, a, b, c = map(listed, step.operands)
    packed = 32 // a_type.bits
    if (len(a), len(b)) != (depth // packed // 2, depth // packed // 4):
        raise step.unknown()

    def sum_at(element: int) -> str:
        return f"sums[group + {element // 2 * 8}][member * 2 + {element % 2}]"

    step.emit(f"float a[16][{depth}], b[{depth}][8], sums[16][8];")
    with step.block("EACH_LANE"):
        step.emit("int group = lane / 4, member = lane % 4;")
        for matrix, type, registers in (("a", a_type, a), ("b", b_type, b), ("sums", c_type, c)):
            count = 32 // type.bits
            for at, register in enumerate(registers):
                bits = step.bits(register, U32 if type.bits == 16 else type)
                for part in range(count):
                    place = {
                        "a": f"a[group + {at % 2 * 8}][member * {count} + {at // 2 * 4 * count + part}]",
                        "b": f"b[member * {count} + {at * 4 * count + part}][group]",
                        "sums": sum_at(at * count + part),
                    }[matrix]
                    step.emit(f"{place} = from_{type.name}({bits} >> {part * type.bits});")
    step.emit(f"add_product({depth}, a, b, sums);")
    with step.block():
        step.emit("int group = lane / 4, member = lane % 4;")
        count = 32 // d_type.bits
        for at, register in enumerate(d):
            parts = (f"to_{d_type.name}({sum_at(at * count + part)}) << {part * d_type.bits}" for part in range(count))
            step.write_bits(register, " | ".join(parts))
    step.emit(f"warp->launch->counts.mma += {16 * 8 * depth};")


WRITERS: dict[str, Writer] = {
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "ldmatrix": _load_matrices,
    "mma": _multiply_matrices,
}
