"""A nest on a GPU. Where no schedule for workgroups suits it, a thread takes each round of the loops without order."""

from shortrt.kernels.gpu import attention, products, teams, transposes
from shortrt.kernels.gpu.axes import Axis
from shortrt.kernels.primitives.expressions import Expr, Nest
from shortrt.kernels.primitives.scans import scan
from shortrt.kernels.primitives.scopes import Scope


def schedule(scope: Scope, nest: Nest) -> None:
    groups = scope.k.machine.workgroups
    if groups is None or nest.serial or nest.running:
        _by_threads(scope, nest)
    elif attention.is_attention(nest):
        attention.schedule(scope, nest)
    elif tiles := products.plan(groups, nest):
        products.schedule(scope, nest, tiles)
    elif rows := teams.plan(groups, nest):
        teams.schedule(scope, nest, rows)
    elif squares := transposes.plan(nest):
        transposes.schedule(scope, nest, squares)
    else:
        _by_threads(scope, nest)


def _by_threads(scope: Scope, nest: Nest) -> None:
    parallel = Axis(scope, [loop for loop in nest.loops if loop not in nest.serial])
    scope = parallel.at(scope, scope.k.distribute(parallel.length, work=1))
    if nest.running:
        scan(scope, nest)
    else:
        _in_order(scope, nest, nest.serial)


def _in_order(scope: Scope, nest: Nest, loops: tuple[Expr, ...]) -> None:
    if not loops:
        scope.store(nest.address, scope.value(nest.value))
        return
    for inner in scope.rounds(loops[0], 0, scope.extent(loops[0])):
        _in_order(inner, nest, loops[1:])
