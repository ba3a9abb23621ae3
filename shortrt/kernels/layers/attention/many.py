"""Attention for many queries, a block of keys at a time, so that the scores never leave the cache.

Every vector holds one value for each of several queries. The softmax therefore needs no sums across lanes, K and V are
read one float at a time wherever they lie, and only the small blocks of Q and of the result are transposed.
"""

from collections.abc import Iterator, Sequence

from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, static, unravel
from shortrt.kernels.layers.attention.masks import Relevance, along_keys, can_rule_out, greatest
from shortrt.kernels.layers.attention.operands import LOWEST, Operands, View, view
from shortrt.kernels.layers.panels import accumulate

LARGEST_HEAD = 192  # keeps the three blocks below within half of a worker's 128 KiB stack
_KEYS = 128  # in a block
_VECTORS = 2  # of queries in a block


def for_many_queries(k: Kernel, operands: Operands) -> None:
    query, key, value, masks, scale, epilogue, stored_shape, axes, zeros = operands
    *batches, queries, _ = query.shape
    keys, depth, width = value.shape[-2], static(query.shape[-1]), static(value.shape[-1])
    lanes, block = k.lanes, _VECTORS * k.lanes
    rows = min((k.machine.registers - 4) // _VECTORS, 8)  # two multipliers need 10 or more sums to be kept busy
    grid, result = [*batches, ceil_div(queries, block)], view(k.output(stored_shape), stored_shape, axes)
    item = k.distribute(product(grid), work=keys * (depth + width) * _VECTORS)

    # Each of these has one row of `block` queries for every feature or key, and room for a last, partial tile.
    step = static(ceil_div(_KEYS, rows)) * rows
    query_block, weights, sums = (k.stack((n + max(lanes, rows)) * block) for n in (depth, step, width))
    *batch, top = unravel(item, grid)
    first_key, first_value = key.matrix(batch), value.matrix(batch)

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
    relevance = None
    if can_rule_out(operands):
        for feature in k.range(0, depth, carry=(magnitudes := [k.lift(0)] * _VECTORS)):
            magnitudes[:] = [each + abs(slot(query_block, feature, v).load()) for v, each in enumerate(magnitudes)]
        relevance = Relevance(k, operands, batch, top * block, k.at_most(block, queries - top * block))
        is_new_head = k.compare("eq", top, 0) | k.compare("eq", item, k.first_item)
        relevance.bound(greatest(k, sum(magnitudes[1:], magnitudes[0])), is_new_head)
    # The first mask that differs from query to query is transposed, a block at a time, into the place of the scores.
    staged = next((name for name, mask in masks.items() if mask.strides[-2] != 0), "")

    for first, count in _blocks(k, keys, step, relevance, state):
        for j in k.range(0, count, lanes) if staged else ():
            for v in range(_VECTORS):
                lines = [along_keys(k, masks[staged], batch, row, first + j, count - j) for row in block_rows[v]]
                for i, column in enumerate(k.transpose(lines)):
                    slot(weights, j + i, v).store(column)
        before, totals = state[:_VECTORS], state[_VECTORS:]
        highest = list(before)
        for j in k.range(0, count, rows, carry=highest):
            tile_keys = [k.at_most(first + j + r, keys - 1) for r in range(rows)]
            scores = [k.lift(0)] * (rows * _VECTORS)
            pointers = [first_key + index * key.strides[-1] for index in tile_keys]
            accumulate(k, scores, pointers, query_block, depth, key.strides[-2])
            for i, score in enumerate(scores):
                r, v = divmod(i, _VECTORS)
                loaded = {
                    name: slot(weights, j + r, v).load()
                    if name == staged
                    else _load_mask(k, mask, batch, block_rows[v], tile_keys[r])
                    for name, mask in masks.items()
                }
                score = epilogue.evaluate(k, score, loaded)
                if staged and r:  # Past the block's end the mask is not there.
                    score = k.select(k.compare("slt", j + r, count), score, float("-inf"))
                highest[v] = k.at_least(highest[v], score)
                slot(weights, j + r, v).store(score)

        rescale = [exp_of_negative(old - new) for old, new in zip(before, highest, strict=True)]
        # A block's sums start from zero, since its terms would lose their digits beside those of all earlier blocks.
        for j in k.range(0, count, carry=(added := [k.lift(0)] * _VECTORS)):
            for v in range(_VECTORS):
                weight = exp_of_negative(slot(weights, j, v).load() - highest[v])
                slot(weights, j, v).store(weight)
                added[v] += weight

        values, value_stride = first_value + first * value.strides[-2], value.strides[-2]
        for feature in k.range(0, width, rows):
            slots = [slot(sums, feature + r, v) for r in range(rows) for v in range(_VECTORS)]
            tile = [k.lift(0)] * len(slots)
            features = [k.at_most(feature + r, width - 1) if width % rows else feature + r for r in range(rows)]
            accumulate(k, tile, [values + f * value.strides[-1] for f in features], weights, count, value_stride)
            for i, place in enumerate(slots):
                place.store(k.fma(place.load(), rescale[i % _VECTORS], tile[i]))
        state[:] = [*highest, *map(k.fma, totals, rescale, added)]

    for feature in k.range(0, width, lanes):
        for v, total in enumerate(state[_VECTORS:]):
            inverse = 1 / zeros.divisor(k, total)
            columns = [zeros.result(k, slot(sums, feature + i, v).load() * inverse, total) for i in range(lanes)]
            for row, vector in zip(block_rows[v], k.transpose(columns), strict=True):
                place = result.matrix(batch) + (row * result.strides[-2] + feature)
                place.store(vector, width - feature if width % lanes else None)


def _blocks(
    k: Kernel, stop: Index, step: int, relevance: Relevance | None, state: list[Value]
) -> Iterator[tuple[Value, Value]]:
    """A loop over the blocks of keys that matter, as their first and their count. It carries `state`."""
    if relevance is None:
        for first in k.range(0, stop, step, carry=state):
            yield first, k.at_most(step, stop - first)
        return
    for _ in k.repeat(carry := [k.lift(1, "i1"), k.lift(0, "index"), *state]):
        first, count = relevance.next_block(carry[1], step)
        state[:] = carry[2:]
        for _ in k.when(k.compare("sgt", count, 0), state):
            yield first, count
        carry[:] = [k.compare("slt", first + count, stop), first + count, *state]
    state[:] = carry[2:]


def _load_mask(k: Kernel, mask: View, batch: Sequence[Value], queries: Sequence[Value], key: Value) -> Value:
    """The mask's entries for one key and a vector of queries."""
    column = mask.matrix(batch) + key * mask.strides[-1]
    if mask.strides[-2] == 0:
        return column.read()
    return column.gather([query * mask.strides[-2] for query in queries])
