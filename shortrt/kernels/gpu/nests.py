"""A nest on a GPU: a thread for each round of the loops that need no order, or for each tile of them."""

from shortrt.kernels.gpu import tiles
from shortrt.kernels.language.values import product, unravel
from shortrt.kernels.primitives.expressions import Expr, Nest
from shortrt.kernels.primitives.scans import scan
from shortrt.kernels.primitives.scopes import Scope


def schedule(scope: Scope, nest: Nest) -> None:
    parallel = [loop for loop in nest.loops if loop not in nest.serial]
    tile = tiles.find_tile(nest)
    extents = [tile.extent(scope, loop) if tile else scope.extent(loop) for loop in parallel]
    item = scope.k.distribute(product(extents), work=1)
    places = dict(zip(parallel, unravel(item, extents), strict=True))
    corner = {loop: places.pop(loop) for loop in ((tile.rows, tile.columns) if tile else ())}
    for loop, place in places.items():
        scope = scope.at(loop, place)
    if tile:
        for inner in tiles.results(scope, tile, corner):
            inner.store(nest.address, inner.value(nest.value))
    elif nest.running:
        scan(scope, nest)
    else:
        _in_order(scope, nest, nest.serial)


def _in_order(scope: Scope, nest: Nest, loops: tuple[Expr, ...]) -> None:
    if not loops:
        scope.store(nest.address, scope.value(nest.value))
        return
    for inner in scope.rounds(loops[0], 0, scope.extent(loops[0])):
        _in_order(inner, nest, loops[1:])
