"""Products with constant weights: dense layers, and convolutions as products whose rows are gathered on the fly."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortrt.compiler.kernels.code import Code, Index, Value, ceil_div, product, unravel
from shortrt.compiler.kernels.epilogue import Epilogue, Output
from shortrt.compiler.kernels.kernel import Kernel, Tensor
from shortrt.compiler.kernels.window import Image, Window
from shortrt.compiler.recipes import Machine

_UNROLL = 4
_LINE = 16  # floats in a cache line


class Tile(NamedTuple):
    """The block of results that is summed in registers."""

    rows: int
    vectors: int


def choose_tile(machine: Machine, rows: Index, columns: int) -> Tile:
    """The tile that fits the registers and wastes the least time on padding and on loads."""

    def cost(tile: Tile) -> float:
        tiles = ceil_div(rows if isinstance(rows, int) else 840, tile.rows)  # 840 is a multiple of 1 to 8
        assert isinstance(tiles, int)
        # A sum is ready for its next term after as long as 8 multiplications take. Loads nearly hide behind them.
        step = max(tile.rows * tile.vectors, 8) + 0.3 * (tile.rows + 2 * tile.vectors)
        return tiles * math.ceil(columns / (tile.vectors * machine.lanes)) * step

    # With more than 8 rows, their pointers no longer fit x86's general registers.
    tiles = [Tile(r, v) for r in range(1, 9) for v in range(1, 5) if (r + 1) * v + 1 <= machine.registers]
    return min(tiles, key=cost)


def pack(weights: NDArray[Any], width: int) -> NDArray[Any]:
    """Cut [..., depth, columns] into panels of `width` columns, each contiguous: [..., panels, depth, width]."""
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % width)])
    return padded.reshape(*weights.shape[:-1], -1, width).swapaxes(-2, -3)


def accumulate(
    k: Code,
    sums: list[Value],
    rows: Sequence[Value],
    panel: Value,
    depth: Index,
    stride: Index = 1,
    ahead: tuple[Value, int] | None = None,
) -> None:
    """The inner loop of every product: sums[row, vector] += rows[row][i * stride] * panel[i, vector], for each i.

    With `ahead` = (pointer, n), n * depth floats are meanwhile fetched from there into the cache.
    """
    vectors = len(sums) // len(rows)

    def step(i: Index) -> None:
        weights = [k.load(panel + (i * vectors + v) * k.lanes) for v in range(vectors)]
        for r, row in enumerate(rows):
            factor = k.broadcast(row + i * stride)
            for v, weight in enumerate(weights):
                sums[r * vectors + v] = k.fma(factor, weight, sums[r * vectors + v])

    unrolled = depth - depth % _UNROLL
    for i in k.range(0, unrolled, _UNROLL, carry=sums):
        if ahead is not None:
            for line in range(0, ahead[1] * _UNROLL, _LINE):
                k.prefetch(ahead[0] + (i * ahead[1] + line))
        for j in range(_UNROLL):
            step(i + j)
    for i in k.range(unrolled, depth, carry=sums):
        step(i)


def _multiply(
    k: Kernel,
    positions: Sequence[Index],
    weights: NDArray[Any],
    locate: Callable[[Value], Callable[[Value], Value]],
    epilogue: Epilogue,
) -> Kernel:
    """Multiply rows by weights[groups, pieces, depth, columns], giving `groups * columns` results for each.

    `locate(row)(piece)` points at `groups * depth` floats.
    """
    groups, pieces, depth, columns = weights.shape
    rows = product(positions)
    tile = choose_tile(k.machine, rows, columns)
    width = tile.vectors * k.lanes
    per_group, panel_size = math.ceil(columns / width), pieces * depth * width
    panels = groups * per_group
    packed = k.constant(pack(weights.reshape(groups, -1, columns), width))
    # An item is one tile. They run down a block of rows, then across the panels, so that both stay in the cache.
    tiles, per_block = ceil_div(rows, tile.rows), math.ceil(k.machine.rows_per_block / tile.rows)
    blocks = ceil_div(tiles, per_block + per_block // 4)
    height = ceil_div(tiles, blocks if isinstance(blocks, int) else k.larger(blocks, 1))
    output = Output(
        k, [*positions, groups * columns], epilogue, blocks * panels * height, panel_size * tile.rows // k.lanes
    )
    block, panel, down = unravel(output.item, [blocks, panels, height])
    group, left = panel // per_group, panel % per_group * width

    # Weights come from memory, too slowly for the first tile that meets them. So each fetches some of the next panel.
    sharers = height if isinstance(height, int) else per_block
    share = math.ceil(width / max(sharers, 4) / (_LINE // _UNROLL)) * (_LINE // _UNROLL)
    next_panel = packed + k.upcoming(height - down) // height % panels * panel_size
    # Sums wait on the stack, so that the epilogue is a short loop with every register to itself.
    finished = k.stack(tile.rows * width)
    first = (block * height + down) * tile.rows
    for top in k.range(first, k.smaller(first + 1, rows)):  # once, unless the last block is short
        # A tile that hangs over the last row repeats that row, and drops the repeats below.
        located = [locate(k.smaller(top + r, rows - 1)) for r in range(tile.rows)]
        sums = [k.lift(0)] * (tile.rows * tile.vectors)
        for piece in k.range(0, pieces, carry=sums):
            start = packed + (panel * panel_size + piece * (depth * width))
            ahead = next_panel + (down * pieces + piece) * (depth * share) % panel_size
            accumulate(k, sums, [row(piece) + group * depth for row in located], start, depth, ahead=(ahead, share))
        for i, total in enumerate(sums):
            k.store(finished + i * k.lanes, total)
        for r in k.range(0, k.smaller(tile.rows, rows - top)):
            for column in range(0, width, k.lanes):
                total = k.load(finished + (r * width + column))
                count = columns - column - left if columns % width else None
                output.store(top + r, group * columns + left + column, total, count)
    return k


def dense(machine: Machine, x: Tensor, weights: NDArray[Any], epilogue: Epilogue) -> Kernel:
    """x[..., groups * depth] times weights[groups, depth, columns], each group on its own."""
    k = Kernel("dense", machine)
    pointer, shape = k.input(x)
    length = weights.shape[0] * weights.shape[1]
    k.require_equal(shape[-1:], [length])
    return _multiply(k, shape[:-1], weights[:, None], lambda row: lambda _: pointer + row * length, epilogue)


def convolution(machine: Machine, x: Tensor, window: Window, weights: NDArray[Any], epilogue: Epilogue) -> Kernel:
    """x[batch, *spatial, channels] convolved with weights[*window, channels of a group, columns]."""
    k = Kernel("convolution", machine)
    image = Image(k, x, window)
    taps, groups = window.sizes, image.channels // weights.shape[-2]
    if groups == 1 and window.dilations[-1] == 1 and not any(window.before + window.after):
        taps = (*taps[:-1], 1)  # the taps along the last axis are one run of memory

    def locate(row: Value) -> Callable[[Value], Value]:
        corner = image.corner(row)
        return lambda piece: image.pixel(corner, unravel(piece, taps))

    grouped = np.moveaxis(weights.reshape(math.prod(taps), -1, groups, weights.shape[-1] // groups), 2, 0)
    return _multiply(k, image.positions, grouped, locate, epilogue)
