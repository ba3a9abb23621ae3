"""Which tiles make a convolution fastest, if any."""

import itertools
import math
from collections.abc import Iterator, Sequence

from shortrt.kernels.layers.dots import MOST_TERMS
from shortrt.kernels.layers.image import WORTH_SKIPPING, Window
from shortrt.kernels.layers.pairs import suits_pairs
from shortrt.kernels.layers.winograd.transforms import COUNTS, Axis, Tiling, chunks, points
from shortrt.kernels.targets.machine import Machine

# The tiles in a block. It is short where the weights for one point are few enough for all to stay near the core.
SHORT_BLOCK, LONG_BLOCK, FEW_WEIGHTS = 12, 48, 128 * 128
WHOLE = (Axis(2, 3), Axis(2, 3))  # for which four times the transformed weights are whole numbers
_MOST_POINTS_SQUARED = 6  # on each of two axes, whose errors multiply
_MOST_CHUNKS = 4  # on one axis


def _ways(machine: Machine, window: Window, axis: int) -> Iterator[Axis]:
    size, pad = window.sizes[axis], max(window.before[axis], window.after[axis])
    yield Axis(1, 1, size)
    if window.strides[axis] > 1 or pad > (size - 1) * window.dilations[axis]:  # a window has to reach the image
        return
    for count, parts in itertools.product(COUNTS, range(1, _MOST_CHUNKS + 1)):
        taps = math.ceil(size / parts)
        if taps > 1 and 1 < count - taps + 1 <= machine.winograd:
            yield Axis(count - taps + 1, taps, parts)


def count_tiles(window: Window, tiling: Tiling, result: Sequence[int]) -> int:
    batch, *image, _ = result
    return batch * math.prod(
        math.ceil(size / (axis.results * step)) * step if axis.results > 1 else size
        for axis, size, step in zip(tiling, image, window.dilations, strict=True)
    )


def choose_tiling(
    machine: Machine, window: Window, result: Sequence[int], channels: int, groups: int = 1
) -> Tiling | None:
    """The fastest for a result [batch, *spatial, columns], unless a direct convolution is. `channels` are a group's."""
    lanes, columns = machine.lanes, result[-1] + -result[-1] % machine.lanes
    if groups > 1 and (channels % lanes or result[-1] % (groups * lanes)):
        return None
    pixels, depth = math.prod(result[:-1]), math.prod(window.sizes) * channels

    def uses(rows: int) -> float:
        """What a weight costs. Memory gives a float in the time of a vector's multiplication, mostly meanwhile."""
        return max(rows, 1.1 * lanes) + lanes / 4

    def cost(tiling: Tiling) -> float:
        """In multiplications of floats, as measured."""
        tiles, count = count_tiles(window, tiling, result), points(tiling)
        products = chunks(tiling) * channels * columns * uses(tiles)
        moved = chunks(tiling) * groups * (channels + -channels % lanes) + columns
        transforming = 11 if count > max(COUNTS) else 6
        return count * (products + tiles * moved * transforming) + tiles * chunks(tiling) * 30 * lanes

    def is_allowed(tiling: Tiling) -> bool:
        counts = [axis.points for axis in tiling if axis.points > 1]
        is_exact_enough = len(counts) == 1 or (len(counts) == 2 and max(counts) <= _MOST_POINTS_SQUARED)
        return is_exact_enough and (groups == 1 or chunks(tiling) == 1)

    share = window.share_inside(result[1:-1])
    share = share if share < WORTH_SKIPPING else 1
    if machine.rounds and machine.instructions.dot_bf16:
        share /= 2
    elif groups == 1 and suits_pairs(machine, pixels, depth, columns):
        share = min(share, 0.85)
    direct = depth * columns * uses(pixels) * share * 0.95  # the rounding is better, too
    ways = itertools.product(*(_ways(machine, window, axis) for axis in range(len(window.sizes))))
    best = min(filter(is_allowed, ways), key=cost, default=None)
    return best if best and cost(best) < direct else None


def suits_blocks(window: Window, tiling: Tiling, result: Sequence[int], channels: int) -> bool:
    """Every block reads all the weights, which costs too much where they are many and the tiles are few."""
    are_few = points(tiling) * chunks(tiling) * channels * result[-1] <= 36 * FEW_WEIGHTS
    return are_few or count_tiles(window, tiling, result) >= 2 * LONG_BLOCK


def suits_integers(machine: Machine, window: Window, result: Sequence[int], channels: int) -> bool:
    """Whether `in_blocks` with `WHOLE` is faster than a direct convolution of i16, and cannot overflow."""
    small = machine._replace(winograd=min(machine.winograd, 2), adders=False, rounds=False)
    pays = channels % machine.lanes == 0 and choose_tiling(small, window, result, channels) == WHOLE
    return pays and count_tiles(window, WHOLE, result) >= LONG_BLOCK and 4 * 9 * channels <= MOST_TERMS
