"""Attention for few queries: a vector holds several features of one key or value.

Each query keeps the highest score so far, and relative to it the sum of the weights and the weighted sum of the values.
"""

from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, static, unravel
from shortrt.kernels.layers.attention.operands import LOWEST, Operands, view
from shortrt.kernels.layers.sums import RUN

_SUM_REGISTERS = 16  # queries go together as far as their sums fit in these


def _vectors(row: Pointer, length: int, stride: Index = 1) -> list[Value]:
    k = row.code
    if stride == 1:
        return [(row + at).load(length - at if length - at < k.lanes else None) for at in range(0, length, k.lanes)]
    numbers = [(row + i * stride).read() for i in range(length)] + [k.lift(0, "f32", 1)] * (-length % k.lanes)
    return [k.vector(numbers[at : at + k.lanes]) for at in range(0, length, k.lanes)]


def for_few_queries(k: Kernel, operands: Operands) -> None:
    query, key, value, masks, scale, epilogue, stored_shape, axes, zeros = operands
    *batches, queries, _ = query.shape
    keys, depth, width = value.shape[-2], static(query.shape[-1]), static(value.shape[-1])
    size = 2 + static(ceil_div(width, k.lanes))  # of one query's state
    group = max((n for n in range(2, _SUM_REGISTERS // (size - 2) + 1) if queries % n == 0), default=1)
    block, mixes = k.lanes, view(k.output(stored_shape), stored_shape, axes)  # a block of keys is taken at once
    grid = [*batches, queries // group]
    *batch, part = unravel(k.distribute(product(grid), keys * (group * (depth + width))), grid)
    own, first_key, first_value = [part * group + i for i in range(group)], key.matrix(batch), value.matrix(batch)

    def load(row: Pointer, step: Index, place: Value, features: int, stride: Index, upcoming: Pointer) -> list[Value]:
        """A key or a value. Beyond the end the last stands in."""
        for at in range(0, features, 64 // WIDTHS[row.element]):
            (upcoming + at).prefetch()
        return _vectors(row + k.at_most(place, keys - 1) * step, features, stride)

    def products(asking: list[list[Value]], start: Value, count: int) -> list[Value]:
        """Each query's products with `count` keys, a lane each once there are as many keys as lanes."""
        if count > 1:  # Folding depth first keeps few vectors alive.
            halves = (products(asking, start + skip, count // 2) for skip in (0, count // 2))
            return [k.fold(pair, most=k.lanes) for pair in zip(*halves, strict=True)]
        row = load(first_key, key.strides[-1], start, depth, key.strides[-2], first_value + start * value.strides[-2])
        sums = [each[0] * row[0] for each in asking]
        for at in range(1, len(row)):
            sums = [k.fma(each[at], row[at], total) for each, total in zip(asking, sums, strict=True)]
        return sums

    def attend(start: Value, state: list[Value]) -> None:
        asking = [[x * scale for x in _vectors(query.matrix([*batch, i]), depth)] for i in own]
        weights = []
        for i, scores in enumerate(products(asking, start, block)):
            before, total, *mix = state[i * size : (i + 1) * size]
            places = [k.at_most(start + lane, keys - 1) for lane in range(block if masks else 0)]
            loaded = {
                n: m.matrix([*batch, own[i]]).gather([p * m.strides[-1] for p in places]) for n, m in masks.items()
            }
            scores = epilogue.evaluate(k, k.fold([scores], most=block), loaded)
            scores = k.select(k.first_lanes(keys - start), scores, float("-inf"))
            highest = k.at_least(before, k.fold([scores], k.at_least))
            fade = exp_of_negative(before - highest)
            weights.append(exp_of_negative(scores - highest))
            state[i * size : (i + 1) * size] = [highest, total * fade + weights[i], *(m * fade for m in mix)]
        for lane in range(block):
            upcoming = first_key + (start + (block + lane)) * key.strides[-1]
            row = load(first_value, value.strides[-2], start + lane, width, value.strides[-1], upcoming)
            for i, weight in enumerate(each[lane] for each in weights):
                for j, x in enumerate(row, i * size + 2):
                    state[j] = k.fma(weight, x, state[j])

    empty = [k.lift(LOWEST, "f32", 1), k.lift(0, "f32", block), *[k.lift(0)] * (size - 2)] * group
    # A run's sums start from zero, since its terms would lose their digits beside those of all earlier runs.
    for first in k.range(0, keys, RUN, carry=(settled := list(empty))):
        state = [empty[at] if at % size else each for at, each in enumerate(settled)]
        for start in k.range(first, k.at_most(first + RUN, keys), block, carry=state):
            attend(start, state)
        fades = [exp_of_negative(old - new) for old, new in zip(settled[::size], state[::size], strict=True)]
        settled[:] = [settled[at] * fades[at // size] + each if at % size else each for at, each in enumerate(state)]

    for i, index in enumerate(own):
        _, total, *mix = settled[i * size : (i + 1) * size]
        total = k.fold([total])
        for at, x in zip(range(0, width, k.lanes), mix, strict=True):
            x = zeros.result(k, x / zeros.divisor(k, total), total)
            (mixes.matrix([*batch, index]) + at).store(x, width - at if width % k.lanes else None)
