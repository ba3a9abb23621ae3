"""How the loops of a nest are ordered on a CPU, and along which of them the vectors go."""

import math
from typing import NamedTuple

from shortrt.kernels.primitives import costs
from shortrt.kernels.primitives.accesses import WIDEST_STRIDE
from shortrt.kernels.primitives.expressions import Expr, Nest, outside_reductions, parts, stride
from shortrt.kernels.targets.machine import Machine

_STEP = 4  # instructions for each vector of a transposed square


class Plan(NamedTuple):
    shared: list[Expr]  # the loops whose rounds are shared out among the threads
    own: list[Expr]  # those that an item runs whole, within the others
    along: Expr | None
    lanes: int
    unrolled: Expr | None = None  # a short loop whose results lie between those of the lanes
    across: Expr | None = None  # the second loop of a square of elements that is transposed in registers
    transposed: tuple[Expr, ...] = ()  # the loads that are


def plan(machine: Machine, nest: Nest) -> Plan:
    """A reduction that some loops only repeat is computed outside those, so they are not shared out."""
    reductions = [expr for expr in outside_reductions(nest.value) if expr.op == "reduce"]
    needed = {loop for expr in reductions for loop in expr.loops}
    own = [loop for loop in nest.loops if loop in nest.serial or (reductions and loop not in needed)]
    shared = [loop for loop in nest.loops if loop not in own]
    candidates = [loop for loop in reversed(nest.loops) if loop not in nest.serial or nest.running]
    options = [(_cost(machine, nest, loop, needed), loop) for loop in (*candidates, None)]
    cost, along = min(options, key=lambda option: option[0])

    last = next((loop for loop in candidates if stride(nest.address, loop) == 1), None)
    if last is not None and not own and not reductions and (square := _square(machine, nest, last, cost)):
        return Plan(shared, own, last, machine.lanes, None, *square)
    unrolled = _interleaved(nest, along, needed)
    # Each vector of a walk down columns is a cache line from another page, so it pays to take many at once.
    walks_down = along in needed or (bool(nest.running) and along in shared)
    most = 1 if unrolled or along in nest.serial else 8 if walks_down else 2
    only_reduces = along in needed and not own and all(expr.op != "load" for expr in outside_reductions(nest.value))
    busiest = [expr.args[0] for expr in reductions] if only_reduces else [nest.value]
    lanes = costs.lanes_for(machine, along, busiest, most // (2 if nest.running and most > 1 else 1))
    shared, own = ([loop for loop in loops if loop is not unrolled] for loops in (shared, own))
    return Plan(shared, own, along, lanes, unrolled)


def _interleaved(nest: Nest, along: Expr | None, needed: set[Expr]) -> Expr | None:
    """It becomes the innermost loop, so no reduction that another loop repeats may depend on it."""
    step = along and stride(nest.address, along)
    if nest.serial or not isinstance(step, int) or not 1 < step <= WIDEST_STRIDE:
        return None
    found = next((n for n in nest.loops if n.detail.extent == step and stride(nest.address, n) == 1), None)
    return None if found in needed and not needed.issuperset(nest.loops) else found


def _cost(machine: Machine, nest: Nest, along: Expr | None, needed: set[Expr]) -> float:
    def rounds(loops: set[Expr]) -> int:
        return math.prod(max(loop.detail.likely, 1) for loop in loops)

    stored = 0.0
    if along is not None:
        is_whole = stride(nest.address, along) == 1
        stored = 2 if is_whole else 6 if _interleaved(nest, along, needed) else 6 * machine.lanes
        stored += 12 * (along in nest.serial)
    total = rounds(set(nest.loops)) * costs.per_element(machine, along, nest.value, stored=stored)
    for expr in parts(nest.value):
        if expr.op == "reduce":
            across = along in needed and along in expr.loops
            each = costs.per_element(machine, along, expr.args[0]) if across else costs.reduction_loop(machine, expr)[1]
            total += rounds(expr.loops | set(expr.detail[1])) * each
    return total / rounds(set(nest.loops))


def _square(machine: Machine, nest: Nest, last: Expr, to_beat: float) -> tuple[Expr, tuple[Expr, ...]] | None:
    """Another loop along which some loads are consecutive, if turning squares of them is the cheapest way."""
    loads = [expr for expr in parts(nest.value, enters=lambda expr: expr.op != "choose") if expr.op == "load"]
    apart = [load for load in loads if stride(load.args[0], last) not in (None, 0, 1)]
    for across in reversed(nest.loops):
        if found := tuple(load for load in apart if stride(load.args[0], across) == 1):
            saved = sum(2 * costs.access(machine, load.args[0], last) for load in found)
            filled = min(across.detail.likely / machine.lanes, 1)
            turning = len(found) * (2 + _STEP) / max(filled, 0.01)
            if costs.per_element(machine, last, nest.value, stored=2 + turning - saved) < to_beat:
                return across, found
    return None
