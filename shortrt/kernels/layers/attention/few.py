"""Attention for few queries, or for a GPU's thread: a vector holds several features of one key or value.

Each query keeps the highest score so far, and relative to it the sum of the weights and the weighted sum of the values.
"""

from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, static, unravel
from shortrt.kernels.layers.attention.operands import LOWEST, Operands, View, view
from shortrt.kernels.layers.rotary import place_of
from shortrt.kernels.layers.sums import RUN
from shortrt.kernels.targets.machine import Machine

_SUM_REGISTERS = 16  # queries go together as far as their sums fit in these


def _vectors(row: Pointer, length: int, stride: Index = 1) -> list[Value]:
    k = row.code
    if stride == 1:
        return [(row + at).load(length - at if length - at < k.lanes else None) for at in range(0, length, k.lanes)]
    numbers = [(row + i * stride).read() for i in range(length)] + [k.lift(0, "f32", 1)] * (-length % k.lanes)
    return [k.vector(numbers[at : at + k.lanes]) for at in range(0, length, k.lanes)]


def for_few_queries(k: Kernel, operands: Operands, splits: int) -> None:
    query, key, value, masks, scale, epilogue, stored_shape, axes, zeros, past = operands
    *batches, queries, _ = query.shape
    keys, depth, width = value.shape[-2], static(query.shape[-1]), static(value.shape[-1])
    size = 2 + static(ceil_div(width, k.lanes))  # of one query's state
    room = _SUM_REGISTERS // (size - 2) if isinstance(queries, int) and not k.machine.gpu else 1
    group = max((n for n in range(2, room + 1) if queries % n == 0), default=1)
    # Keys taken at once. Unrolled code gains a GPU nothing, and costs its driver minutes.
    block = 1 if k.machine.gpu else k.lanes

    def result(last: int) -> View:
        shape = [*stored_shape[:-1], splits * last]
        return view(k.output(shape), shape, axes)

    mixes, statistics = result(width), result(2) if splits > 1 else None
    grid = [*batches, queries // group, splits]
    *batch, part, split = unravel(k.distribute(product(grid), keys * (group * (depth + width) // splits)), grid)
    own, first_key, first_value = [part * group + i for i in range(group)], key.matrix(batch), value.matrix(batch)
    length, oldest = keys, k.lift(0, "index")
    if past:
        position, slot, _ = place_of(past[0], batch[-1])
        length, first_key, first_value = position + 1, first_key + slot * key.slot, first_value + slot * value.slot
        oldest = k.at_least(length - past[1], 0) if past[1] else oldest
    share = ceil_div(length - oldest, splits * block) * block
    stop, cold = k.at_most(oldest + (split + 1) * share, length), past is None or batches[-1] == 1

    def load(row: Pointer, step: Index, place: Value, features: int, stride: Index, upcoming: Pointer) -> list[Value]:
        """A key or a value. Beyond the end the last stands in, since unwritten memory may hold NaN."""
        for at in range(
            0, features if cold else 0, 64 // WIDTHS[row.element]
        ):  # unless an earlier token has just read them
            (upcoming + at).prefetch()
        return _vectors(row + k.at_most(place, length - 1) * step, features, stride)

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
            places = [k.at_most(start + lane, stop - 1) for lane in range(block if masks else 0)]
            loaded = {
                n: m.matrix([*batch, own[i]]).gather([p * m.strides[-1] for p in places]) for n, m in masks.items()
            }
            scores = epilogue.evaluate(k, k.fold([scores], most=block), loaded)
            scores = k.select(k.first_lanes(stop - start), scores, float("-inf")) if block > 1 else scores[0]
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
    for first in k.range(oldest + split * share, stop, RUN, carry=(settled := list(empty))):
        state = [empty[at] if at % size else each for at, each in enumerate(settled)]
        for start in k.range(first, k.at_most(first + RUN, stop), block, carry=state):
            attend(start, state)
        fades = [exp_of_negative(old - new) for old, new in zip(settled[::size], state[::size], strict=True)]
        settled[:] = [settled[at] * fades[at // size] + each if at % size else each for at, each in enumerate(state)]

    for i, index in enumerate(own):
        highest, total, *mix = settled[i * size : (i + 1) * size]
        total = k.fold([total])
        if statistics:
            for at, number in enumerate((highest, total)):
                (statistics.matrix([*batch, index]) + (split * 2 + at)).store(number)
        for at, x in zip(range(0, width, k.lanes), mix, strict=True):
            x = x if statistics else zeros.result(k, x / zeros.divisor(k, total), total)
            (mixes.matrix([*batch, index]) + (split * width + at)).store(x, width - at if width % k.lanes else None)


def merge(machine: Machine, mixes: Tensor, statistics: Tensor) -> Kernel:
    """Weigh each split's result by its part of the whole softmax."""
    k = Kernel("merge", machine)
    (mix, (*rows, length)), (softmax, (*_, numbers)) = k.input(mixes), k.input(statistics)
    splits = static(numbers) // 2
    width = static(length) // splits
    result, row = k.output([*rows, width]), k.distribute(product(rows), work=length)
    softmax, highest = softmax + row * numbers, [k.lift(LOWEST, "f32", 1)]
    for split in k.range(0, splits, carry=highest):
        highest[0] = k.at_least(highest[0], (softmax + split * 2).read())
    for column in k.range(0, width, k.lanes):
        sums, count = [k.lift(0, "f32", 1), k.lift(0)], width - column if width % k.lanes else None
        for split in k.range(0, splits, carry=sums):
            weight = exp_of_negative((softmax + split * 2).read() - highest[0])
            sums[0] += weight * (softmax + (split * 2 + 1)).read()
            sums[1] += weight * (mix + (row * length + split * width + column)).load(count)
        (result + (row * width + column)).store(sums[1] / sums[0], count)
    return k
