"""The copy kernels. Each takes a table that describes its walk, as `tables` writes it, and where that starts."""

from collections.abc import Callable
from functools import partial

from shortrt.arrays.kernels.tables import CPU_FIELDS, LINE, PICKS, TRANSPOSE_BLOCKS, WIDTHS
from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Value, ceil_div, unravel, vector_type
from shortrt.kernels.targets.machine import Machine

# Copies one block, given where it is read and written, the source's step between columns and the target's between rows.
_Move = Callable[[Pointer, Pointer, Value, Value], None]
_WHOLE_TASK = 1 << 20  # as the work of an item, enough to get a workgroup of its own


def module(machine: Machine) -> str:
    host = Host(machine)
    if machine.gpu:
        for width in WIDTHS:
            _by_threads(host, f"copy{width}", width)
        return host.text()
    _by_tiles(host, "lines", 1, LINE, partial(_move, LINE))
    for width in WIDTHS:
        _by_tiles(host, f"copy{width}", 1, 1, partial(_move, width))
    for width, side in TRANSPOSE_BLOCKS.items():
        _by_tiles(host, f"transpose{width}", side, side, partial(_transpose, width, side))
    for (width, step), name in PICKS.items():
        _by_tiles(host, name, 1, LINE // width, partial(_pick, width, step))
    return host.text()


class _Copy:
    """A kernel's operands, and the function that launches it. The bytes that it skips are never touched."""

    def __init__(self, host: Host, name: str, word: str, unit: str = "") -> None:
        tensors = [host.tensor((None,), element) for element in (word, "i8", "i8")]
        numbers = [host.fresh("index") for _ in range(3)]
        host.begin(f"public @{name}", [*tensors, *numbers], tensors[2:])
        self.k = k = Kernel(name, host.machine, typed=True)
        self.table = k.input(tensors[0]).pointer
        self.source = k.input(tensors[1], unit).pointer
        self.target = k.update(tensors[2], unit).pointer
        self.items, self.start, self.to = (k.index(number.name) for number in numbers)

    def word(self, at: int) -> Value:
        return (self.table + at).get().cast("index_cast", "index")

    def places(self, number: Value, first: int) -> tuple[Pointer, Pointer]:
        """Where to read and write at a number along the axes that the table lists from the word `first` on."""
        # In the table's own type: a GPU is slow to divide 64 bits.
        state = [x.cast("index_cast", self.table.element) for x in (number, self.start, self.to)]
        for axis in self.k.range(first, self.word(0), 3, carry=state):
            size, source_stride, target_stride = ((self.table + (axis + at)).get() for at in range(3))
            rest, read, write = state
            outer = rest // size
            coordinate = rest - outer * size
            state[:] = outer, read + coordinate * source_stride, write + coordinate * target_stride
        read, write = (x.cast("index_cast", "index") for x in state[1:])
        return self.source + read, self.target + write


def _by_threads(host: Host, name: str, width: int) -> None:
    """An item is an element. Where a GPU has no 8- or 16-bit stores, IREE uses atomics that spare the neighbours."""
    unit = f"i{8 * width}" if width < 4 else vector_type("i32", width // 4)  # not every GPU has 64-bit integers
    copy = _Copy(host, name, "i32", unit)
    source, target = copy.places(copy.k.distribute(copy.items, work=1), first=1)
    target.put(source.get())
    host.end(*host.call(copy.k))


def _by_tiles(host: Host, name: str, block_rows: int, block_columns: int, move: _Move) -> None:
    """Rows and columns are cut into tiles that fit the cache, and an item is a share of those. Offsets count bytes."""
    copy = _Copy(host, name, "i64")
    k, item = copy.k, copy.k.distribute(copy.items, work=_WHOLE_TASK)
    _, tiles, rows, columns, tile_rows, tile_columns, *strides = map(copy.word, range(len(CPU_FIELDS)))
    source_row, source_column, target_row, target_column = strides
    grid = [1, ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)]
    for tile in k.range(item * tiles // copy.items, (item + 1) * tiles // copy.items):
        plane, row_tile, column_tile = unravel(tile, grid)
        source, target = copy.places(plane, first=len(CPU_FIELDS))
        top, left = row_tile * tile_rows, column_tile * tile_columns
        for r in k.range(top, k.at_most(top + tile_rows, rows), block_rows):
            # A block that would cross the edge is moved back inside, and writes some of the same values again.
            row = k.at_most(r, rows - block_rows) if block_rows > 1 else r
            read, write = source + row * source_row, target + row * target_row
            for c in k.range(left, k.at_most(left + tile_columns, columns), block_columns):
                column = k.at_most(c, columns - block_columns) if block_columns > 1 else c
                move(read + column * source_column, write + column * target_column, source_column, target_row)
    host.end(*host.call(k))


def _elements(source: Pointer, width: int, count: int) -> Value:
    """They are loaded as bytes, since nothing needs to be aligned."""
    return source.get(width * count).reinterpret(f"i{8 * width}", count)


def _move(width: int, source: Pointer, target: Pointer, *_: Value) -> None:
    target.put(source.get(width))


def _transpose(width: int, side: int, source: Pointer, target: Pointer, source_step: Value, target_step: Value) -> None:
    columns = [_elements(source + at * source_step, width, side) for at in range(side)]
    for at, row in enumerate(source.code.transpose(columns)):
        (target + at * target_step).put(row)


def _pick(width: int, step: int, source: Pointer, target: Pointer, *_: Value) -> None:
    """Fill a line with every `step`th element. Each whole line that is loaded gives the lanes that lie in it."""
    k, count = source.code, LINE // width
    wanted = [lane * step for lane in range(count)]
    line = k.lift(0, f"i{8 * width}", count)
    for number in range(abs(step)):
        # The last load is moved back to end at the highest element, since the allocation may end there too.
        start = min(min(wanted) + number * count, max(wanted) + 1 - count)
        lanes = [count + at - start if start <= at < start + count else lane for lane, at in enumerate(wanted)]
        line = k.shuffle(line, _elements(source + start * width, width, count), lanes)
    target.put(line)
