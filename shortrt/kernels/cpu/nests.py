"""A nest on a CPU. An item of work takes a run of each of the two innermost loops that are shared out."""

import math
from typing import TypeAlias

import numpy as np

from shortrt.kernels.cpu.plans import Plan, plan
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.language.values import Index, ceil_div, product, unravel
from shortrt.kernels.primitives import costs
from shortrt.kernels.primitives.accesses import interleave
from shortrt.kernels.primitives.expressions import TARGET, Expr, Nest, parts
from shortrt.kernels.primitives.scans import scan
from shortrt.kernels.primitives.scopes import Scope

_ITEM = 4096  # elements, enough to hide the divisions that find an item's place
_BYTES = 12  # that come from the last cache in the time of a unit of work
_SQUARE = 64  # the side of a transposed item

Runs: TypeAlias = dict[Expr, tuple[Index, Index]]  # the start and the stop of each loop that is still to be opened


def schedule(scope: Scope, nest: Nest) -> None:
    k, chosen = scope.k, plan(scope.k.machine, nest)
    lengths = _run_lengths(nest, chosen)
    grid = [
        ceil_div(scope.extent(loop), lengths[loop]) if loop in lengths else scope.extent(loop) for loop in chosen.shared
    ]
    items = product(grid)
    work = _work(scope, nest, min(chosen.lanes * 4, k.lanes)) // k.at_least(items, 1) + 1
    runs: Runs = {}
    for loop, place in zip(chosen.shared, unravel(k.distribute(items, work), grid), strict=True):
        if loop in lengths:
            runs[loop] = place * lengths[loop], k.at_most((place + 1) * lengths[loop], scope.extent(loop))
        else:
            scope = scope.at(loop, place)
    if chosen.across is not None:
        _squares(scope, nest, chosen, runs)
        return
    runs = dict(sorted(runs.items(), key=lambda run: run[0] is chosen.along))
    runs |= {loop: (0, scope.extent(loop)) for loop in chosen.own if not nest.running}
    if chosen.along in runs and (chosen.along in chosen.own or nest.serial):
        runs[chosen.along] = runs.pop(chosen.along)
    _open(scope, nest, chosen, runs)


def _work(scope: Scope, nest: Nest, lanes: int) -> Index:
    """That of the arithmetic or that of the memory's traffic, whichever takes longer."""

    def rounds(loops: set[Expr]) -> Index:
        return product([scope.extent(loop) for loop in sorted(loops, key=lambda loop: loop.detail.number)])

    instructions = rounds(set(nest.loops)) * (costs.weight(nest.value) + 2)
    moved = rounds(set(nest.loops)) * nest.value.dtype.itemsize
    for expr in parts(nest.value):
        if expr.op == "reduce":
            instructions += rounds(expr.loops | set(expr.detail[1])) * (costs.weight(expr.args[0]) + 1)
        elif expr.op == "load":
            moved += rounds(set(expr.loops)) * expr.dtype.itemsize
    return scope.k.at_least(instructions // lanes, moved // _BYTES)


def _run_lengths(nest: Nest, chosen: Plan) -> dict[Expr, int]:
    if chosen.along is not None and chosen.across is not None:
        return {chosen.across: _SQUARE, chosen.along: _SQUARE}
    reduced = [math.prod(n.detail.likely for n in e.detail[1]) for e in parts(nest.value) if e.op == "reduce"]
    inside = max(math.prod(loop.detail.likely for loop in chosen.own), *reduced, 1)
    lengths = {}
    if chosen.along is not None and chosen.along in chosen.shared:
        is_scatter = nest.serial and not nest.running  # whose serial loops are outside the vectors
        lengths[chosen.along] = max(_ITEM // (1 if is_scatter else inside) // chosen.lanes, 1) * chosen.lanes
        inside *= max(min(lengths[chosen.along], chosen.along.detail.likely), 1)
    others = [loop for loop in chosen.shared if loop is not chosen.along]
    if others and inside <= _ITEM // 2:
        lengths[others[-1]] = _ITEM // inside
    return lengths


def _open(scope: Scope, nest: Nest, chosen: Plan, runs: Runs) -> None:
    if runs:
        (loop, (start, stop)), *rest = runs.items()
        scope.prepare(nest.address, nest.value)
        for inner in scope.rounds(loop, start, stop, chosen.lanes if loop is chosen.along else 1):
            _open(inner, nest, chosen, dict(rest))
    elif nest.running:
        scan(scope, nest, chosen.lanes if chosen.along in nest.serial else 1)
    elif chosen.unrolled is not None:
        _store_interleaved(scope, nest, chosen.unrolled)
    else:
        scope.store(nest.address, scope.value(nest.value))


def _store_interleaved(scope: Scope, nest: Nest, loop: Expr) -> None:
    scope.prepare(nest.value)
    rounds = [scope.at(loop, at) for at in range(loop.detail.extent)]
    whole = interleave([each.as_stored(each.value(nest.value)) for each in rounds])
    mask = scope.mask and interleave([scope.mask] * len(rounds))
    (scope.operands.buffers[TARGET] + rounds[0].first(nest.address)).put(whole, mask)


def _squares(scope: Scope, nest: Nest, chosen: Plan, runs: Runs) -> None:
    """The transposed loads of a square wait on the stack, so that the rest of the expression is written once."""
    k, side, along, across = scope.k, chosen.lanes, chosen.along, chosen.across
    assert along is not None and across is not None
    elements = {load: scope.operands.buffers[load.detail].element for load in chosen.transposed}
    stages = {load: k.stack(side * side * WIDTHS[element] // 4).view(element) for load, element in elements.items()}
    scope.prepare(nest.value)
    for band in scope.rounds(across, *runs[across], side):
        top = band.starts[across]
        for left in k.range(*runs[along], side):
            for load, stage in stages.items():
                # A square that hangs over the edge repeats the last row, and drops the repeats when it is stored.
                rows = [band.at(along, k.at_most(left + row, runs[along][1] - 1)).read(load) for row in range(side)]
                for at, column in enumerate(k.transpose(rows)):
                    (stage + at * side).put(column)
            is_ragged = not isinstance(along.detail.extent, int) or along.detail.extent % side
            for row in scope.rounds(across, top, k.at_most(top + side, runs[across][1])):
                inner = row.at(along, left, side, runs[along][1] - left if is_ragged else None)
                for load, stage in stages.items():
                    stored = (stage + (row.starts[across] - top) * side).get(side)
                    inner.known[load] = k.compare("ne", stored, 0) if load.dtype == np.bool_ else stored
                inner.store(nest.address, inner.value(nest.value))
