"""The loop of a running sum, product or extreme."""

from functools import partial

from shortrt.kernels import arithmetic
from shortrt.kernels.primitives.expressions import Nest
from shortrt.kernels.primitives.reductions import combine, identity, total_type
from shortrt.kernels.primitives.scopes import Scope


def scan(scope: Scope, nest: Nest, lanes: int = 1) -> None:
    """Walk the serial loop. With several `lanes`, the vectors go along that loop itself."""
    k, (loop,), dtype = scope.k, nest.serial, nest.value.dtype
    wide = total_type(k, nest.running, dtype)
    pair = partial(combine, nest.running, wide)
    scope.prepare(nest.value)
    scope = scope.inner(down=loop if lanes == 1 else None)
    total = [identity(k, nest.running, wide, scope.lanes)]
    for inner in scope.rounds(loop, 0, scope.extent(loop), lanes, total):
        x = arithmetic.convert(k, inner.vector(nest.value), dtype, wide)
        # Each step doubles the run of lanes that a lane has taken in. None takes in a later one.
        for shift in (2**step for step in range(lanes.bit_length() - 1)):
            order = [lanes if lane < shift else lane - shift for lane in range(lanes)]
            x = pair(k.shuffle(x, identity(k, nest.running, wide, lanes), order), x)
        inner.store(nest.address, arithmetic.convert(k, pair(total[0], x), wide, dtype))
        total[0] = pair(total[0], x[lanes - 1] if lanes > 1 else x)
