"""Where a kernel's registers and variables lie."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from standins.ptx.steps import Constant, Held, Step
from standins.ptx.syntax import SPECIAL_SLOTS, Register, Variable

PARAMETER_BYTES = 8


def lay_out(variables: Iterable[Variable]) -> tuple[dict[Variable, int], int]:
    """An offset for each variable of one space, and the size of all. Those without a size begin at the end."""
    offsets, end = {}, 0
    for variable in sorted(set(variables), key=lambda each: (not each.size, -each.alignment, each.name)):
        offsets[variable] = end + -end % variable.alignment
        end = offsets[variable] + variable.size
    return offsets, end


def mentions(step: Step) -> Iterator[tuple[Held, bool]]:
    """All that a step reads, and then all that it writes, with whether it replaces the whole value."""
    guard = step.instruction.guard
    read = [guard, step.members, *(held for at, held in enumerate(step.held) if at not in step.written)]
    yield from ((_plain(held), False) for held in read if held is not None)
    yield from ((step.held[at], guard is None) for at in step.written)


def _plain(held: Held) -> Held:
    return held._replace(is_negated=False) if isinstance(held, Register) and held.is_negated else held


class Slots:
    """LLVM gives each value a register of its own. Those that live within one block take turns in a slot.

    Otherwise the registers of a tiled kernel would not fit in the CPU's cache.
    """

    def __init__(self, steps: Sequence[Step], targets: Collection[int]) -> None:
        self.count = 0
        self._slots: dict[Held, int] = {}
        ends = _ends_of_short_lives(steps, targets)
        free: dict[int, list[int]] = defaultdict(list)
        for at, step in enumerate(steps):
            mentioned = dict(mentions(step))
            for held in mentioned:
                if held not in self._slots:
                    spare = free[_width(held)] if held in ends else []
                    self._slots[held] = spare.pop() if spare else self._new(_width(held))
            for held in mentioned:
                if ends.get(held) == at:
                    free[_width(held)].append(self._slots[held])

    def _new(self, width: int) -> int:
        self.count += width
        return self.count - width

    def __getitem__(self, held: Held | None) -> str:
        if held is None:
            return "NO_SLOT"
        if isinstance(held, Register) and held.name in SPECIAL_SLOTS:
            return SPECIAL_SLOTS[held.name]
        return f"FIRST_FREE_SLOT + {self._slots[_plain(held)]}"

    def constants(self) -> list[Constant]:
        return [held for held in self._slots if isinstance(held, Constant)]


def _width(held: Held) -> int:
    return max(held.bits // 32, 1)


def _ends_of_short_lives(steps: Sequence[Step], targets: Collection[int]) -> dict[Held, int]:
    """The last step of each register that is first written and then read, with no way into the code between."""
    blocks: dict[Held, int | None] = {}
    ends, block = {}, 0
    for at, step in enumerate(steps):
        block += at in targets
        for held, is_replaced in mentions(step):
            if blocks.setdefault(held, block if is_replaced else None) != block:
                blocks[held] = None
            ends[held] = at
    return {held: end for held, end in ends.items() if blocks[held] is not None}
