"""The inner loops of a product whose weights were laid out for it: a vector holds several columns' sums."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS, Pointer, differ
from shortrt.kernels.language.values import Code, Index, Value, ceil_div, static
from shortrt.kernels.layers.dots import Dot, Squares
from shortrt.kernels.layers.sums import summing
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packing import into_panels

_UNROLL = 4
_LINE = 64  # bytes in a cache line
# A tile's results, by row and column. On a CPU they wait on the stack, so that the epilogue is a short loop with every
# register to itself.
Sums = Callable[[Index, Index], Value]
Row = Callable[[Index], Pointer]  # where each of its pieces lies


class Tile(NamedTuple):
    """The block of results that is summed in registers."""

    rows: int
    vectors: int


class Place(NamedTuple):
    """One tile of a product. `sharers` tiles in a row meet the same panel, and this is number `down` of them.

    There are no `sharers` where all the panels stay in the cache.
    """

    rows: Sequence[Row]
    group: Value
    panel: Value
    next_panel: Value
    down: Value
    sharers: int
    top: Value  # the number of its first row
    stop: Index = 0  # the number after the last row that has these weights
    matrix: Index = 0  # if there are several


class Factor(Protocol):
    """A product's second factor, whose inner loops compute `rows` by `width` results for about that much `work`."""

    groups: int
    columns: int
    rows: int
    width: int
    work: int

    def multiply(self, place: Place) -> Sums: ...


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


def accumulate(
    k: Code,
    sums: list[Value],
    rows: Sequence[Pointer],
    panel: Pointer,
    depth: Index,
    stride: Index = 1,
    ahead: tuple[Pointer, int] | None = None,
    dot: Dot | None = None,
    pitch: int = 0,
) -> None:
    """The inner loop of a product: sums[row, vector] += rows[row][i * stride] * panel[i, vector], for each i.

    With `ahead` = (pointer, n), n * depth elements are meanwhile fetched from there into the cache. With a `dot`, each
    of the `depth` steps takes a word's terms. `pitch` is the length of the panel's rows, if that is more than is read.
    """
    vectors = len(sums) // len(rows)
    if dot and dot.has_squares(k.machine) and len(rows) > 1:
        paired = depth - depth % 2
        Squares.accumulate(dot, sums, rows, panel, paired)
        rows, panel = [row + paired * dot.terms for row in rows], panel + paired * (vectors * k.lanes * dot.terms)
        depth %= 2

    def step(i: Index) -> None:
        if dot:
            words = [dot.load(panel + (i * vectors + v) * (k.lanes * dot.terms)) for v in range(vectors)]
            for r, row in enumerate(rows):
                word = dot.spread(row + i * dot.terms)
                for at, weight in enumerate(words, r * vectors):
                    sums[at] = dot.add(word, weight, sums[at])
            return
        weights = [(panel + (i * (pitch or vectors * k.lanes) + v * k.lanes)).load() for v in range(vectors)]
        for r, row in enumerate(rows):
            factor = (row + i * stride).read()
            for v, weight in enumerate(weights):
                sums[r * vectors + v] = k.fma(factor, weight, sums[r * vectors + v])

    unrolled, is_fixed = depth - depth % _UNROLL, isinstance(depth, int)
    # A depth that is known only at run time is that of a block of keys, which is short.
    for i in summing(k, unrolled, _UNROLL, sums, _UNROLL) if is_fixed else k.range(0, unrolled, _UNROLL, carry=sums):
        if ahead is not None:
            for line in range(0, ahead[1] * _UNROLL, _LINE // WIDTHS[panel.element]):
                (ahead[0] + (i * ahead[1] + line)).prefetch()
        for j in range(_UNROLL):
            step(i + j)
            if _is_cramped(k) and not dot:
                keep_order(k)
    for i in k.range(unrolled, depth, carry=sums):
        step(i)


def keep_order(k: Code) -> None:
    """Or LLVM may load ahead for later steps, and spill what it has loaded."""
    k.lines.append('llvm.inline_asm has_side_effects "", "" : () -> ()')


def _is_cramped(k: Code) -> bool:
    return bool(k.machine.register_name) and k.machine.registers == 16


def _vacate_registers(k: Code) -> None:
    """An empty instruction that claims every vector register, for the end of a tile that needs all 16 of them.

    LLVM would keep an epilogue's constant in one throughout, and a sum in memory, which halves the inner loop's speed.
    """
    if _is_cramped(k):
        claimed = ",".join(f"~{{{k.machine.register_name}{n}}}" for n in range(16))
        k.lines.append(f'llvm.inline_asm has_side_effects "", "{claimed}" : () -> ()')


def on_stack(k: Kernel, sums: Sequence[Value], width: int) -> Sums:
    finished = k.stack(len(sums) * k.lanes * WIDTHS[sums[0].element] // 4).view(sums[0].element)
    for i, total in enumerate(sums):
        (finished + i * k.lanes).store(total)
    _vacate_registers(k)
    return lambda r, column: (finished + (r * width + column)).load()


class Repacked(NamedTuple):
    """Weights that are known only at run time, as `repack` leaves them. `shape` is theirs before: [..., columns]."""

    panels: Tensor
    shape: tuple[int, ...]
    tile: Tile


def repack(machine: Machine, weights: Tensor, tile: Tile) -> Kernel:
    """`pack` as a kernel. An item takes a few rows, so that it reads in order and writes whole lines."""
    k, width, (*outer, columns) = Kernel("repack", machine), tile.vectors * machine.lanes, map(static, weights.shape)
    source, depth, count = k.input(weights).pointer, math.prod(outer), math.ceil(columns / width)
    result, top = k.output([count, depth, width]), k.distribute(ceil_div(depth, 8), 4 * columns) * 8
    for left in k.range(0, columns, width):
        for row in k.range(top, k.at_most(top + 8, depth)):
            for at in range(0, width, k.lanes):
                x = (source + (row * columns + left + at)).load(columns - left - at if columns % width else None)
                (result + (left * depth + row * width + at)).store(x)
    return k


class Panels:
    """Weights of the program, [groups, pieces, depth, columns], packed at compile time, or else `Repacked` ones."""

    def __init__(self, k: Kernel, weights: Array | Repacked, element: str, rows: Index, dot: Dot | None = None) -> None:
        shape: tuple[int, ...] = weights.shape
        self._k, self._dot, (self.groups, self._pieces, self._depth, self.columns) = k, dot, shape
        self.zeros: Pointer | None = None  # A piece is left out if all the rows of a tile find it there.
        self._terms = terms = dot.terms if dot else 1
        registers = k.machine.registers - (dot.spare_registers(k.machine) if dot else 0)
        tile = choose_tile(k.machine._replace(registers=registers), rows, self.columns)
        self.rows, self._vectors = weights.tile if isinstance(weights, Repacked) else tile
        self.width = self._vectors * k.lanes
        self._size = self._pieces * self._depth * self.width
        self.work = self._size * self.rows // (k.lanes * terms) + 1
        self.nbytes = math.prod(shape) * WIDTHS[dot.weights if dot else element]
        if isinstance(weights, Repacked):
            self._packed = k.input(weights.panels).pointer
            return
        words = weights.reshape(self.groups, -1, terms, self.columns).swapaxes(-1, -2)
        packed = into_panels(words.reshape(self.groups, -1, self.columns * terms), self.width * terms)
        self._packed = k.constant(packed, dot.weights if dot else element)

    def multiply(self, place: Place) -> Sums:
        k, depth, width, steps = self._k, self._depth, self.width, self._depth // self._terms
        # Weights come from memory, too slowly for the first tile that meets them. So each fetches some of the next.
        least = _LINE // WIDTHS[self._packed.element] // _UNROLL
        share = math.ceil(width * self._terms / max(place.sharers, 4) / least) * least
        sums = [k.lift(0, self._dot.sums if self._dot else "f32", k.lanes)] * (len(place.rows) * self._vectors)
        for piece in summing(k, self._pieces, 1, sums, depth):
            start = self._packed + (place.panel * self._size + piece * (depth * width))
            ahead = place.next_panel * self._size + (place.down * self._pieces + piece) * (steps * share) % self._size
            found = [row(piece) for row in place.rows]
            rows = [each + place.group * depth for each in found]
            fetched = (self._packed + ahead, share) if place.sharers else None
            count = [differ(each, self.zeros) for each in found] if self.zeros else []
            for _ in k.when(functools.reduce(operator.or_, count), sums) if count else [0]:
                accumulate(k, sums, rows, start, steps, ahead=fetched, dot=self._dot)
        return on_stack(k, sums, width)
