"""Attention for many queries, a block of keys at a time, so that the scores never leave the cache.

Every vector holds one value for each of several queries. The softmax therefore needs no sums across lanes, K and V are
read one float at a time wherever they lie, and only the small blocks of Q and of the result are transposed.
"""

from collections.abc import Sequence

from shortrt.kernels.attention.operands import LOWEST, Operands, View, view
from shortrt.kernels.epilogue import exp_of_negative
from shortrt.kernels.kernel import Kernel
from shortrt.kernels.language import Index, Value, ceil_div, product, static, unravel
from shortrt.kernels.panels import accumulate
from shortrt.kernels.pointers import Pointer

LARGEST_HEAD = 192  # keeps the three blocks below within half of a worker's 128 KiB stack
_KEYS = 128  # in a block
_VECTORS = 2  # of queries in a block


def for_many_queries(k: Kernel, operands: Operands) -> None:
    query, key, value, masks, scale, epilogue, stored_shape, axes, zero_if_masked, _ = operands
    *batches, queries, _ = query.shape
    keys, depth, width = value.shape[-2], static(query.shape[-1]), static(value.shape[-1])
    lanes, block, rows = k.lanes, _VECTORS * k.lanes, k.machine.registers // 4
    grid, result = [*batches, ceil_div(queries, block)], view(k.output(stored_shape), stored_shape, axes)
    item = k.distribute(product(grid), work=keys * (depth + width) * _VECTORS)

    # Each of these has one row of `block` queries for every feature or key, and room for a last, partial tile.
    query_block, weights, sums = (k.stack((n + max(lanes, rows)) * block) for n in (depth, _KEYS, width))
    *batch, top = unravel(item, grid)
    # A block that hangs over the last query repeats it, and so stores the same result more than once.
    block_rows = [
        [k.at_most(top * block + (v * lanes + i), queries - 1) for i in range(lanes)] for v in range(_VECTORS)
    ]

    def slot(memory: Pointer, row: Index, v: int) -> Pointer:
        return memory + (row * block + v * lanes)

    def load_transposed(view: View, start: Index, count: "Index | None", v: int) -> list[Value]:
        matrix = view.matrix(batch) + start
        return k.transpose([(matrix + row * view.strides[-2]).load(count) for row in block_rows[v]])

    for feature in k.range(0, depth, lanes):
        for v in range(_VECTORS):
            for i, column in enumerate(load_transposed(query, feature, depth - feature if depth % lanes else None, v)):
                slot(query_block, feature + i, v).store(column if scale == 1 else column * scale)
    for offset in k.range(0, (width + rows) * block, lanes):
        (sums + offset).store(k.lift(0))

    state = [k.lift(LOWEST)] * _VECTORS + [k.lift(0)] * _VECTORS
    for first in k.range(0, keys, _KEYS, carry=state):
        count = k.at_most(_KEYS, keys - first)
        before, totals = state[:_VECTORS], state[_VECTORS:]
        highest = list(before)
        for j in k.range(0, count, rows, carry=highest):
            tile_keys = [k.at_most(first + j + r, keys - 1) for r in range(rows)]
            scores = [k.lift(0)] * (rows * _VECTORS)
            pointers = [key.matrix(batch) + index * key.strides[-1] for index in tile_keys]
            accumulate(k, scores, pointers, query_block, depth, key.strides[-2])
            for i, score in enumerate(scores):
                r, v = divmod(i, _VECTORS)
                loaded = {name: _load_mask(k, mask, batch, block_rows[v], tile_keys[r]) for name, mask in masks.items()}
                score = epilogue.evaluate(k, score, loaded)
                highest[v] = k.at_least(highest[v], score)
                slot(weights, j + r, v).store(score)

        rescale = [exp_of_negative(k, old - new) for old, new in zip(before, highest, strict=True)]
        totals = [total * factor for total, factor in zip(totals, rescale, strict=True)]
        for j in k.range(0, count, carry=totals):
            for v in range(_VECTORS):
                weight = exp_of_negative(k, slot(weights, j, v).load() - highest[v])
                slot(weights, j, v).store(weight)
                totals[v] = totals[v] + weight

        values = value.matrix(batch) + first * value.strides[-2]
        for feature in k.range(0, width, rows):
            slots = [slot(sums, feature + r, v) for r in range(rows) for v in range(_VECTORS)]
            tile = [place.load() * rescale[i % _VECTORS] for i, place in enumerate(slots)]
            features = [k.at_most(feature + r, width - 1) if width % rows else feature + r for r in range(rows)]
            accumulate(k, tile, [values + f * value.strides[-1] for f in features], weights, count, value.strides[-2])
            for place, total in zip(slots, tile, strict=True):
                place.store(total)
        state[:] = highest + totals

    for feature in k.range(0, width, lanes):
        for v, total in enumerate(state[_VECTORS:]):
            columns = [slot(sums, feature + i, v).load() * (1 / total) for i in range(lanes)]
            if zero_if_masked:
                columns = [k.select(k.compare("ogt", total, 0), column, k.lift(0)) for column in columns]
            for row, vector in zip(block_rows[v], k.transpose(columns), strict=True):
                place = result.matrix(batch) + (row * result.strides[-2] + feature)
                place.store(vector, width - feature if width % lanes else None)


def _load_mask(k: Kernel, mask: View, batch: Sequence[Value], queries: Sequence[Value], key: Value) -> Value:
    """The mask's entries for one key and a vector of queries."""
    column = mask.matrix(batch) + key * mask.strides[-1]
    if mask.strides[-2] == 0:
        return column.read()
    return column.gather([query * mask.strides[-2] for query in queries])
