"""Which file gives an instruction its meaning, and those instructions that machine/threads.c performs itself."""

from standins.ptx import comparisons, conversions, floats, integers, memory, warps
from standins.ptx.steps import Step, Writer
from standins.ptx.syntax import Instruction


def _branch(step: Step) -> None:
    step.take("uni")
    step.kind, step.target = "BRANCH", str(step.operands[0])


def _exit(step: Step) -> None:
    step.kind = "EXIT"


def _barrier(step: Step) -> None:
    """Only the barrier of a whole block is known."""
    step.take("cta")
    step.need("sync")
    step.take("aligned")
    if len(step.operands) != 1:
        raise step.unknown()
    step.kind = "BARRIER"


def _trap(step: Step) -> None:
    step.emit('standin_fail(warp, __builtin_ctz(warp->mask), "it traps");')


_CONTROL: dict[str, Writer] = {"bra": _branch, "exit": _exit, "bar": _barrier, "barrier": _barrier, "trap": _trap}
_OF_ANY_TYPE = _CONTROL | comparisons.WRITERS | conversions.WRITERS | memory.WRITERS | warps.WRITERS


def step_for(instruction: Instruction) -> Step:
    step = Step(instruction)
    writer = _OF_ANY_TYPE.get(step.name)
    if writer is None and step.types:
        writer = (floats if step.types[0].kind == "f" else integers).WRITERS.get(step.name)
    if writer is None:
        raise step.unknown()
    try:
        writer(step)
    except (ValueError, KeyError, IndexError) as error:  # It has other types or operands than its writer expects.
        raise step.unknown() from error
    if step.modifiers:
        raise step.unknown()
    return step
