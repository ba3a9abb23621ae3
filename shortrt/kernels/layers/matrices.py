"""The product of two tensors, neither of which is laid out for it."""

import itertools

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.language.values import Index, Value, ceil_div, product, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.panels import choose_tile, on_stack
from shortrt.kernels.layers.sums import summing
from shortrt.kernels.targets.machine import Machine


def _broadcast(k: Kernel, m: Index, n: Index) -> Index:
    if m == 1 or n == 1:
        return n if m == 1 else m
    whole = m if isinstance(m, int) else n if isinstance(n, int) else k.select(k.compare("eq", m, 1), n, m)
    for size in (m, n):
        if isinstance(size, Value):
            k.require_equal([k.select(k.compare("eq", size, 1), whole, size)], [whole])
    return whole


def matrices(machine: Machine, a: Tensor, b: Tensor, epilogue: Epilogue) -> Kernel:
    """a[..., rows, depth] times b[..., depth, columns], which have as many axes. A leading one of 1 is broadcast.

    Their elements have 4 or 8 bytes.
    """
    k = Kernel("matrices", machine._replace(lanes=machine.lanes * 4 // WIDTHS[a.element]))
    (left, (*first, rows, depth)), (right, (*second, length, columns)) = k.input(a), k.input(b)
    pairs = list(zip(first, second, strict=True))
    k.require_equal([depth], [length])
    batch = [_broadcast(k, m, n) for m, n in pairs]
    tile = choose_tile(k.machine, rows, columns if isinstance(columns, int) else 840 * k.lanes)
    width, output = tile.vectors * k.lanes, Output(k, [*batch, rows, columns], epilogue)
    grid = [product(batch), ceil_div(columns, width), ceil_div(rows, tile.rows)]
    matrix, panel, down = unravel(k.distribute(product(grid), (depth + 1) * tile.rows * tile.vectors), grid)
    top, start, starts = down * tile.rows, panel * width, [k.lift(0, "index")] * 2
    for place, pair in zip(unravel(matrix, batch), pairs, strict=True):
        starts = [at * size + k.at_most(place, size - 1) for at, size in zip(starts, pair, strict=True)]
    pointers = [left + (starts[0] * rows + k.at_most(top + r, rows - 1)) * depth for r in range(tile.rows)]
    source, sums = (
        right + (starts[1] * depth * columns + start),
        [k.lift(0, a.element, k.lanes)] * (tile.rows * tile.vectors),
    )

    def run(count: "Index | None") -> None:
        for i in summing(k, depth, 1, sums):
            places = range(0, width, k.lanes)
            factors = [(source + (i * columns + at)).load(None if count is None else count - at) for at in places]
            for at, (x, factor) in enumerate(itertools.product([(row + i).read() for row in pointers], factors)):
                sums[at] = k.fma(x, factor, sums[at]) if x.is_float else x * factor + sums[at]

    for _ in k.when(k.compare("sle", start + width, columns), sums):
        run(None)
    for _ in k.when(k.compare("sgt", start + width, columns), sums) if columns % width else ():
        run(columns - start)
    finished = on_stack(k, sums, width)
    for r in k.up_to(rows - top, tile.rows):
        for column in k.range(0, k.at_most(width, columns - start), k.lanes):
            count = columns - start - column if columns % k.lanes else None
            output.store(matrix * rows + top + r, start + column, finished(r, column), count)
    return k
