"""softmax(epilogue(Q K^T)) V in one kernel, a block of keys at a time, so that the scores never leave the cache.

Every vector holds one value for each of several queries. The softmax therefore needs no sums across lanes, K and V are
read one float at a time wherever they lie, and only the small blocks of Q and of the result are transposed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortrt.compiler.kernels.code import Index, Value, ceil_div, product, unravel
from shortrt.compiler.kernels.epilogue import Epilogue, exp_of_negative
from shortrt.compiler.kernels.kernel import Kernel, Tensor
from shortrt.compiler.kernels.product import accumulate
from shortrt.compiler.recipes import Machine

LARGEST_HEAD = 192  # keeps the three blocks below within half of a worker's 128 KiB stack
_KEYS = 128  # in a block
_VECTORS = 2  # of queries in a block


class Transposed(NamedTuple):
    """A tensor with its axes in another order, as NumPy's transpose would give it."""

    tensor: Tensor
    axes: tuple[int, ...]


class _View(NamedTuple):
    """A stack of matrices in memory."""

    pointer: Value
    shape: list[Index]
    strides: list[Index]

    def matrix(self, batch: Sequence[Value]) -> Value:
        return self.pointer + sum(i * stride for i, stride in zip(batch, self.strides, strict=False))


def _view(pointer: Value, shape: Sequence[Index], axes: Sequence[int]) -> _View:
    return _View(pointer, [shape[axis] for axis in axes], [product(shape[axis + 1 :]) for axis in axes])


def _broadcast(k: Kernel, tensor: Tensor, shape: Sequence[Index]) -> _View:
    """A mask or bias, broadcast to the shape of the scores. A size that is only known at run time may prove to be 1."""
    pointer, own = k.input(tensor)
    view = _view(pointer, (1,) * (len(shape) - len(own)) + own, range(len(shape)))
    for axis, (size, wanted) in enumerate(zip(view.shape, shape, strict=True)):
        if size == 1:
            view.strides[axis] = 0
        elif size != wanted:
            single = k.test("eq", size, 1)
            k.require_equal([k.select(single, k.lift(wanted, "index"), k.lift(size, "index"))], [wanted])
            view.strides[axis] = k.select(single, k.lift(0, "index"), k.lift(view.strides[axis], "index"))
    return view


def attention(
    machine: Machine,
    operands: Sequence[Transposed],
    scale: float,
    epilogue: Epilogue,
    result_axes: Sequence[int],
    zero_if_masked: bool,
) -> Kernel:
    """Attention over scale * Q[..., queries, depth], K^T[..., depth, keys] and V[..., keys, width].

    The result is transposed by `result_axes`. Its last axis must stay last, and so must that of Q.
    `zero_if_masked` gives 0 where the softmax would give NaN.
    """
    k = Kernel("attention", machine)
    query, key, value = (_view(*k.input(operand.tensor), operand.axes) for operand in operands)
    *batches, queries, depth = query.shape
    keys, width = value.shape[-2:]
    assert isinstance(depth, int) and isinstance(width, int)
    k.require_equal([*key.shape, *value.shape[:-2]], [*batches, depth, keys, *batches])
    masks = {name: _broadcast(k, tensor, [*batches, queries, keys]) for name, tensor in epilogue.tensors.items()}
    lanes, block, rows = k.lanes, _VECTORS * k.lanes, machine.registers // 4
    stored_shape = [[*batches, queries, width][axis] for axis in result_axes]
    grid = [*batches, ceil_div(queries, block)]
    pointer, item = k.distribute(stored_shape, product(grid), work=keys * (depth + width) * _VECTORS)
    result = _view(pointer, stored_shape, np.argsort(result_axes).tolist())

    # Each of these has one row of `block` queries for every feature or key, and room for a last, partial tile.
    query_block, weights, sums = (k.stack((n + max(lanes, rows)) * block) for n in (depth, _KEYS, width))
    *batch, top = unravel(item, grid)
    # A block that hangs over the last query repeats it, and so stores the same result more than once.
    block_rows = [
        [k.smaller(top * block + (v * lanes + i), queries - 1) for i in range(lanes)] for v in range(_VECTORS)
    ]

    def slot(memory: Value, row: Index, v: int) -> Value:
        return memory + (row * block + v * lanes)

    def load_transposed(view: _View, start: Index, count: Index | None, v: int) -> list[Value]:
        matrix = view.matrix(batch) + start
        return k.transpose([k.load(matrix + row * view.strides[-2], count) for row in block_rows[v]])

    for feature in k.range(0, depth, lanes):
        for v in range(_VECTORS):
            for i, column in enumerate(load_transposed(query, feature, depth - feature if depth % lanes else None, v)):
                k.store(slot(query_block, feature + i, v), column if scale == 1 else column * scale)
    for offset in k.range(0, (width + rows) * block, lanes):
        k.store(sums + offset, k.lift(0))

    # The running maximum starts finite, so that a block of keys that are all masked with -inf weighs 0 and not NaN.
    state = [k.lift(float(np.finfo(np.float32).min))] * _VECTORS + [k.lift(0)] * _VECTORS
    for first in k.range(0, keys, _KEYS, carry=state):
        count = k.smaller(_KEYS, keys - first)
        before, totals = state[:_VECTORS], state[_VECTORS:]
        highest = list(before)
        for j in k.range(0, count, rows, carry=highest):
            tile_keys = [k.smaller(first + j + r, keys - 1) for r in range(rows)]
            scores = [k.lift(0)] * (rows * _VECTORS)
            pointers = [key.matrix(batch) + index * key.strides[-1] for index in tile_keys]
            accumulate(k, scores, pointers, query_block, depth, key.strides[-2])
            for i, score in enumerate(scores):
                r, v = divmod(i, _VECTORS)
                loaded = {name: _load_mask(k, mask, batch, block_rows[v], tile_keys[r]) for name, mask in masks.items()}
                score = epilogue.evaluate(k, score, loaded)
                highest[v] = k.at_least(highest[v], score)
                k.store(slot(weights, j + r, v), score)

        rescale = [exp_of_negative(k, old - new) for old, new in zip(before, highest, strict=True)]
        totals = [total * factor for total, factor in zip(totals, rescale, strict=True)]
        for j in k.range(0, count, carry=totals):
            for v in range(_VECTORS):
                weight = exp_of_negative(k, k.load(slot(weights, j, v)) - highest[v])
                k.store(slot(weights, j, v), weight)
                totals[v] = totals[v] + weight

        values = value.matrix(batch) + first * value.strides[-2]
        for feature in k.range(0, width, rows):
            slots = [slot(sums, feature + r, v) for r in range(rows) for v in range(_VECTORS)]
            tile = [k.load(place) * rescale[i % _VECTORS] for i, place in enumerate(slots)]
            features = [k.smaller(feature + r, width - 1) if width % rows else feature + r for r in range(rows)]
            accumulate(k, tile, [values + f * value.strides[-1] for f in features], weights, count, value.strides[-2])
            for place, total in zip(slots, tile, strict=True):
                k.store(place, total)
        state[:] = highest + totals

    for feature in k.range(0, width, lanes):
        for v, total in enumerate(state[_VECTORS:]):
            columns = [k.load(slot(sums, feature + i, v)) * (1 / total) for i in range(lanes)]
            if zero_if_masked:
                columns = [k.select(k.compare("ogt", total, 0), column, k.lift(0)) for column in columns]
            for row, vector in zip(block_rows[v], k.transpose(columns), strict=True):
                place = result.matrix(batch) + (row * result.strides[-2] + feature)
                k.store(place, vector, width - feature if width % lanes else None)
    return k


def _load_mask(k: Kernel, mask: _View, batch: Sequence[Value], queries: Sequence[Value], key: Value) -> Value:
    """The mask's entries for one key and a vector of queries."""
    column = mask.matrix(batch) + key * mask.strides[-1]
    if mask.strides[-2] == 0:
        return k.broadcast(column)
    return k.gather(column, [query * mask.strides[-2] for query in queries])
