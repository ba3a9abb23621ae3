"""Maps that read along one loop and store along another. A square passes through shared memory, so both are whole."""

from typing import NamedTuple

from shortrt.kernels.arithmetic import register_type
from shortrt.kernels.gpu.axes import Axis, is_always_computed
from shortrt.kernels.language.subgroups import from_words, to_words
from shortrt.kernels.language.values import ceil_div, unravel
from shortrt.kernels.primitives.expressions import TARGET, Expr, Nest, parts, stride
from shortrt.kernels.primitives.scopes import Scope

_SIDE, _SHORTEST = 32, 16
_MOST_LOADS = 3  # whose squares fit the shared memory of any GPU


class Plan(NamedTuple):
    loads: list[Expr]
    down: Expr  # along which those read


def plan(nest: Nest) -> Plan | None:
    if len(nest.loops) < 2 or (across := nest.loops[-1]).detail.likely < _SHORTEST:
        return None
    everything = list(parts(nest.value, enters=is_always_computed))
    if any(expr.op == "reduce" for expr in everything):
        return None
    loads = [x for x in everything if x.op == "load" and x.dtype.itemsize <= 4 and x.detail != TARGET]
    jumping = [load for load in loads if _jumps(load, across)]
    for down in reversed(nest.loops[:-1]):
        turned = [load for load in jumping if stride(load.args[0], down) == 1]
        if turned and down.detail.likely >= _SHORTEST:
            return Plan(turned[:_MOST_LOADS], down)
    return None


def _jumps(load: Expr, loop: Expr) -> bool:
    step = stride(load.args[0], loop)
    return step is not None and abs(step if isinstance(step, int) else step.likely) >= _SHORTEST


def schedule(scope: Scope, nest: Nest, chosen: Plan) -> None:
    k, down, across = scope.k, chosen.down, nest.loops[-1]
    assert k.machine.workgroups
    others, height, width = (
        Axis(scope, [x for x in nest.loops[:-1] if x is not down]),
        *map(scope.extent, (down, across)),
    )
    counts = [others.length, ceil_div(height, _SIDE), ceil_div(width, _SIDE)]
    item = k.distribute_to_workgroups(counts[0] * counts[1] * counts[2], k.machine.workgroups.threads)
    number, top, left = unravel(item, counts)
    scope, top, left, pitch = others.at(scope, number), top * _SIDE, left * _SIDE, _SIDE + 1
    squares = [k.shared(_SIDE * pitch) for _ in chosen.loads]

    row = k.thread % _SIDE
    for column in k.range(k.thread // _SIDE, _SIDE, k.threads // _SIDE):
        inner = scope.at(down, k.at_most(top + row, height - 1)).at(across, k.at_most(left + column, width - 1))
        for load, square in zip(chosen.loads, squares, strict=True):
            (square + row * pitch + column).put(*to_words(inner.value(load)))
    k.barrier()
    column = k.thread % _SIDE
    for row in k.range(k.thread // _SIDE, _SIDE, k.threads // _SIDE):
        for _ in k.only_if(k.compare("slt", top + row, height) & k.compare("slt", left + column, width)):
            inner = scope.at(down, top + row).at(across, left + column)
            for load, square in zip(chosen.loads, squares, strict=True):
                inner.known[load] = from_words([(square + row * pitch + column).get()], register_type(load.dtype))
            inner.store(nest.address, inner.value(nest.value))
    k.barrier()
