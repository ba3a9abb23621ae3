"""A nest on a GPU: a thread for each round of the loops that need no order."""

from shortrt.kernels.language.values import product, unravel
from shortrt.kernels.primitives.expressions import Expr, Nest
from shortrt.kernels.primitives.scans import scan
from shortrt.kernels.primitives.scopes import Scope


def schedule(scope: Scope, nest: Nest) -> None:
    parallel = [loop for loop in nest.loops if loop not in nest.serial]
    extents = list(map(scope.extent, parallel))
    item = scope.k.distribute(product(extents), work=1)
    for loop, place in zip(parallel, unravel(item, extents), strict=True):
        scope = scope.at(loop, place)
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
