"""Winograd's convolution: along one or two axes, m results of r taps for m + r - 1 multiplications instead of m r.

It is one kernel, `in_blocks`, or for a small image with many channels three in a row: `to_tiles`, a grouped product
with `tile_weights`, and `from_tiles`. The taps along other axes, and a long window's chunks, count as channels.

Integers of 16 bits take the tiling `WHOLE`. Their sums are exact.
"""

import math

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import Value, ceil_div, product
from shortrt.kernels.layers.dots import Dot
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.image import Joined, Window
from shortrt.kernels.layers.panels import accumulate, choose_tile
from shortrt.kernels.layers.winograd.choosing import FEW_WEIGHTS, LONG_BLOCK, SHORT_BLOCK
from shortrt.kernels.layers.winograd.tiles import Result, Tiled
from shortrt.kernels.layers.winograd.transforms import COUNTS, Tiling, points, tile_weights
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packing import into_panels


def to_tiles(machine: Machine, x: Tensor | Joined, window: Window, tiling: Tiling) -> Kernel:
    """From [batch, *spatial, channels] to [batch, *tiles, points * chunks * channels]."""
    k = Kernel("to_tiles", machine)
    tiled = Tiled(k, x, window, tiling)
    size = points(tiling) * tiled.depth
    pointer, tile = k.output([*tiled.grid, size]), k.distribute(product(tiled.grid), work=size)
    tiled.spread(tile, pointer + tile * size, tiled.depth)
    return k


def from_tiles(
    machine: Machine,
    products: Tensor,
    x: Tensor | Joined,
    window: Window,
    weights: Array,
    tiling: Tiling,
    epilogue: Epilogue,
) -> Kernel:
    """From [batch, *tiles, points * columns] to [batch, *spatial, columns]."""
    k = Kernel("from_tiles", machine)
    pointer, (*tiles, size) = k.input(products)
    result = Result(k, Tiled(k, x, window, tiling), weights, epilogue)
    tile = k.distribute(product(tiles), work=size)
    result.gather(tile, pointer + tile * size, weights.shape[-1])
    return k


def in_blocks(
    machine: Machine,
    x: Tensor | Joined,
    window: Window,
    weights: Array,
    tiling: Tiling,
    epilogue: Epilogue,
    fill: Tensor | float = 0.0,
) -> Kernel:
    """All three steps for a few tiles at a time, in a second result that is small enough to stay in the cache.

    The weights may have only one group's channels.
    """
    k, count_points, columns = Kernel("winograd", machine), points(tiling), weights.shape[-1]
    tiled = Tiled(k, x, window, tiling, fill)
    channels, groups = tiled.depth, tiled.image.channels // weights.shape[-2]
    depth, per_group = channels // groups, columns // groups
    dot, terms, kind = (Dot("i16", "i16"), 2, "i32") if x.element == "i16" else (None, 1, "f32")
    rows, vectors = choose_tile(machine._replace(registers=machine.registers - bool(dot)), LONG_BLOCK, per_group)
    vectors = vectors if groups == 1 else math.gcd(vectors, per_group // k.lanes)  # a panel lies in one group
    width = vectors * k.lanes
    result, factors = Result(k, tiled, weights, epilogue), tile_weights(weights, tiling)
    words = (4 * factors).astype(np.int16) if dot else factors
    words = words.reshape(count_points, columns, -1, terms).swapaxes(1, 2).reshape(count_points, -1, columns * terms)
    panels, padded = k.constant(into_panels(words, width * terms), x.element), columns + -columns % width
    is_short = depth * columns <= FEW_WEIGHTS and count_points > max(COUNTS)
    sharers = math.ceil((SHORT_BLOCK if is_short else LONG_BLOCK) / rows)
    # A point's products take the place of the point before it. The extra line keeps the points in different cache sets.
    slot, tiles = (sharers * rows * max(channels, padded) + 15) // 16 * 16 + 16, product(tiled.grid)
    runs, share = ceil_div(tiles, rows), math.ceil(width / sharers / 4) * 4
    rounds = k.at_most(k.at_least(runs // (k.workers * sharers), 1), machine.tasks_per_worker)
    parts = k.at_most(runs, k.workers * rounds)
    rooms, part = k.output([parts, (count_points + 1) * slot]), k.distribute(parts, work=1 << 20)
    room, end = rooms + part * ((count_points + 1) * slot), k.at_most((part + 1) * runs // parts * rows, tiles)

    def multiply(point: Value, count: Value) -> None:
        source, target = (room + (point + 1) * slot).view(x.element), (room + point * slot).view(kind)
        for left in k.range(0, padded, width):
            panel, start = panels + (point * padded + left) * depth, source + left // per_group * depth
            for top in k.range(0, count, rows):
                # Rows past the last tile repeat it, since leftover memory may hold numbers that are slow to multiply.
                given = [start + k.at_most(top + r, count - 1) * channels for r in range(rows)]
                sums, ahead = (
                    [k.lift(0, kind, k.lanes)] * (rows * vectors),
                    panel + (top // rows * share + width) * depth,
                )
                accumulate(k, sums, given, panel, depth // terms, ahead=(ahead, share * terms), dot=dot)
                for i, total in enumerate(sums):
                    (target + (top * padded + left) + (i // vectors * padded + i % vectors * k.lanes)).store(total)

    for first in k.range(part * runs // parts * rows, end, sharers * rows):
        count = k.at_most(sharers * rows, end - first)
        for at in k.range(0, count):
            tiled.spread(first + at, (room + slot).view(x.element) + at * channels, slot * terms, groups)
        for point in k.range(0, count_points):
            multiply(point, count)
        for at in k.range(0, count):
            result.gather(first + at, room.view(kind) + at * padded, slot)
    return k
