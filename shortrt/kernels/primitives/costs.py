"""Rough costs of expressions, by which a schedule picks the loop for its vectors, and their width."""

from collections.abc import Sequence

from shortrt.kernels import arithmetic
from shortrt.kernels.primitives.accesses import WIDEST_STRIDE
from shortrt.kernels.primitives.expressions import Expr, is_read_from_memory, outside_reductions, parts, stride
from shortrt.kernels.targets.machine import Machine

_FOLD = 12  # instructions that combine the lanes of a vector
_LIGHT, _HEAVY = 8, 40  # instructions


def instructions(expr: Expr) -> int:
    """Of this operation alone."""
    if expr.op == "apply":
        return arithmetic.cost(expr.detail[0])
    return {"load": 2, "convert": 1, "choose": 4, "divide": 4, "modulo": 4, "select": 1, "check": 2}.get(expr.op, 0)


def weight(*roots: Expr) -> int:
    """Of some expressions, without their reductions."""
    return sum(map(instructions, outside_reductions(*roots)))


def access(machine: Machine, address: Expr, loop: Expr) -> float:
    """Of moving a vector along a loop."""
    step = stride(address, loop)
    if isinstance(step, int):
        return abs(step) + (step < 0) if -1 <= step <= WIDEST_STRIDE else 2 * machine.lanes
    if step is None:
        divides = any(part.op in ("divide", "modulo") and loop in part.loops for part in parts(address))
        return 2 * machine.lanes if divides or is_read_from_memory(address, loop) else 6
    return 3 if step.likely == 1 else 2 * machine.lanes


def per_element(machine: Machine, loop: Expr | None, *roots: Expr, stored: float = 0) -> float:
    """Of a round, if the vectors go along a loop. `stored` is what it costs to store one."""
    if loop is None:
        return weight(*roots) + 1
    loads = [expr.args[0] for expr in outside_reductions(*roots) if expr.op == "load"]
    total = weight(*roots) + 1 + stored + 2 * sum(access(machine, address, loop) for address in loads)
    return float(total / min(machine.lanes, max(loop.detail.likely, 1)))


def reduction_loop(machine: Machine, expr: Expr) -> tuple[Expr | None, float]:
    """The loop of a reduction along which its own vectors go best, and the cost of a round then."""
    rounds = 1
    for loop in expr.detail[1]:
        rounds *= max(loop.detail.likely, 1)
    options = {loop: per_element(machine, loop, expr.args[0]) + _FOLD / rounds for loop in reversed(expr.detail[1])}
    options[None] = per_element(machine, None, expr.args[0]) + 3  # each round waits for the last
    return min(options.items(), key=lambda option: option[1])


def lanes_for(machine: Machine, loop: Expr | None, roots: Sequence[Expr], most: int) -> int:
    """Up to `most` of the machine's vectors go as one, where the work on each is too little to hide its latency."""
    if loop is None:
        return 1
    moving = [expr for expr in parts(*roots) if loop in expr.loops]
    work = sum(map(instructions, moving))
    is_plain = all(access(machine, expr.args[0], loop) <= 1 for expr in moving if expr.op == "load")
    together = 1 if not is_plain else most if work <= _LIGHT else min(most, 2) if work <= _HEAVY else 1
    widest = max((expr.dtype.itemsize for expr in (*moving, *roots) if expr.dtype is not None), default=4)
    lanes = min(max(machine.lanes * together * 4 // widest, machine.lanes), 128 if is_plain else machine.lanes)
    extent = loop.detail.likely
    while lanes > machine.lanes and (lanes > extent or (extent % lanes and 4 * lanes > extent)):
        lanes //= 2
    while lanes > 2 and isinstance(loop.detail.extent, int) and lanes >= 2 * extent:
        lanes //= 2
    return lanes
