"""Choosing the kernel for a plan, and writing the table that tells it where to go."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from shortrt.layout.plan import Plan

WIDTHS = (1, 2, 4, 8, 16)  # the bytes that a kernel moves at a time
# On a CPU, long runs move a cache line at a time, and transposes go through square blocks of registers.
LINE = 64
TRANSPOSE_BLOCKS = {1: 16, 2: 16, 4: 16, 8: 8}
# Kernels by (width, step), for elements so close together that shuffling a few lines of the source fills one line.
PICKS = {(width, step): f"pick{width}_{step}".replace("-", "back") for width in (1, 2, 4) for step in (-1, 2, 3, 4)}
# A table starts with its length, and a CPU's with all of these. Then come three words for each other axis, from the
# innermost out: its size, and its strides in the source and in the target.
CPU_FIELDS = (
    *("end", "tiles", "rows", "columns", "tile_rows", "tile_columns"),
    *("source_row", "source_column", "target_row", "target_column"),
)
_TILE_BYTES = 16384  # a tile's source and target share the first-level cache
_GROUP_BYTES = 65536


class Launch(NamedTuple):
    kernel: str
    table: tuple[int, ...]
    items: int  # on a GPU the elements, and on a CPU the shares of the tiles
    # Where the kernel starts, in bytes from where the plan does.
    to: int = 0
    start: int = 0


class _Axis(NamedTuple):
    size: int
    source: int
    target: int


def widest(*byte_counts: int) -> int:
    """The widest element that a kernel can move and that divides all of these."""
    bits = max(WIDTHS)
    for count in byte_counts:
        bits |= count
    return bits & -bits


def _axes(plan: Plan, width: int) -> list[_Axis]:
    """The axes of the plan, from the outermost in, with its runs cut into elements of `width` bytes."""
    axes = [*map(_Axis, plan.shape, plan.source, plan.target), _Axis(plan.run // width, width, width)]
    return [axis for axis in axes if axis.size > 1]


@lru_cache(maxsize=256)
def gpu_launch(plan: Plan, width: int) -> Launch:
    """For elements of `width` bytes, which must divide the run, the strides and both starts."""
    axes = _axes(plan, width)
    count = prod(axis.size for axis in axes)
    words = [w for n, source, target in reversed(axes) for w in (n, source // width, target // width)]
    return Launch(f"copy{width}", (len(words) + 1, *words), count)


def _pick_for(columns: _Axis, width: int) -> str | None:
    """The kernel that fills whole lines of the target from elements a few apart, if these columns suit one."""
    step, rest = divmod(columns.source, width)
    return None if rest or columns.target != width or columns.size * width < LINE else PICKS.get((width, step))


@lru_cache(maxsize=256)
def cpu_launch(plan: Plan) -> Launch:
    width = 1 if plan.run >= LINE else widest(plan.run)
    axes = _axes(plan, width)
    while len(axes) < 2:
        axes.insert(0, _Axis(1, 0, 0))
    kernel, block, to, start = f"copy{width}", 1, 0, 0
    tile_columns = _TILE_BYTES // width

    # Columns run along the target's memory. Where another axis runs along the source's, that one gives the rows.
    columns = axes.pop()
    along_source = min(axes, key=lambda axis: abs(axis.source) or float("inf"))
    crossed = plan.run < LINE and 0 < abs(along_source.source) < abs(columns.source)
    rows = axes.pop(axes.index(along_source) if crossed else -1)
    if plan.run >= LINE:
        kernel = "lines"
    elif pick := _pick_for(columns, width):
        kernel, tile_columns = pick, _TILE_BYTES // 4 // width  # a tile's source is up to four times as wide
    elif crossed:
        tile_columns = max(64, 128 // width)
        side = TRANSPOSE_BLOCKS.get(width)
        if side and abs(rows.source) == columns.target == width and min(rows.size, columns.size) >= side:
            kernel, block = f"transpose{width}", side
            if rows.source < 0:
                to, start = (rows.size - 1) * rows.target, (rows.size - 1) * rows.source
                rows = _Axis(rows.size, -rows.source, -rows.target)
    if block == 1 and kernel != "lines" and columns.size < min(8, rows.size):
        # A loop of a few turns is all overhead. Within a tile the order does not matter to the cache.
        rows, columns, tile_columns = columns, rows, _TILE_BYTES // 8 // width

    tile_columns = min(tile_columns, columns.size)
    tile_rows = max(_TILE_BYTES // (tile_columns * width) // block, 1) * block
    tiles = prod(axis.size for axis in axes) * -(-rows.size // tile_rows) * -(-columns.size // tile_columns)
    table = (
        *(len(CPU_FIELDS) + 3 * len(axes), tiles, rows.size, columns.size, tile_rows, tile_columns),
        *(rows.source, columns.source, rows.target, columns.target),
        *(word for axis in reversed(axes) for word in axis),
    )
    return Launch(kernel, table, max(1, min(tiles, plan.runs * plan.run // _GROUP_BYTES, 256)), to, start)
