"""Causal attention that reads the cache where it lies, once, and no further than a token's own position.

The past is cut into splits that run in parallel. Each keeps a running softmax: the highest score so far, and
relative to it the sum of the weights and the weighted sum of the values. A second kernel merges the splits.
"""

import math
from dataclasses import dataclass

from .builder import Tensor, Value
from .kernels import KEYS, VALUES, Tiling, ceil_div, fold, halve, static

LOWEST = -1e30  # stands for minus infinity, whose difference from itself is NaN
SUM_REGISTERS = 16  # heads that share keys and values go together, as far as their sums fit in these


@dataclass(frozen=True)
class Past:
    """One head's keys and values, as a token sees them."""

    cache: Tensor
    layer: Value
    head: Value
    length: Value
    columns: range
    cold: bool  # no earlier token has just read them, so they are worth prefetching

    def load(self, kind: int, place: Value) -> list[Value]:
        """A key or a value. Beyond the end the last stands in, since unwritten memory may hold NaN."""
        lanes = self.columns.step
        if self.cold:  # a block's keys fetch its values, and they the next block's keys
            upcoming = (VALUES, self.head, place) if kind == KEYS else (KEYS, self.head, place + lanes)
            for column in self.columns:
                self.cache.prefetch(self.layer, *upcoming, column)
        place = place.at_most(self.length - 1)
        return [self.cache.load(self.layer, kind, self.head, place, column, lanes=lanes) for column in self.columns]

    def scores(self, queries: list[list[Value]], start: Value, count: int) -> list[Value]:
        """Each query's products with `count` keys, a lane each once there are as many keys as lanes."""
        if count == 1:
            key = self.load(KEYS, start)
            return [dot(query, key) for query in queries]
        # Folding depth first keeps few vectors alive.
        first, second = (self.scores(queries, start + skip, count // 2) for skip in (0, count // 2))
        return [halve(a, b, a.lanes) for a, b in zip(first, second, strict=True)]


def dot(left: list[Value], right: list[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = total.builder.apply("math.fma", a, b, total)
    return total


def attend(queries: Tensor, cache: Tensor, layer: Value, position: Value, tiling: Tiling) -> Tensor:
    b, (count, width), splits = queries.builder, queries.shape, tiling.splits
    head_dim = static(cache.shape[4])
    heads, lanes = static(width) // head_dim, math.gcd(tiling.lanes, head_dim)
    sharing, columns = heads // static(cache.shape[2]), range(0, head_dim, lanes)
    room = 1 if b.gpu else SUM_REGISTERS // len(columns)
    group = max((n for n in range(1, room + 1) if sharing % n == 0), default=1)
    # Keys taken at once. Unrolled code gains a GPU nothing, and costs its driver minutes.
    block = 1 if b.gpu else lanes
    mixes, softmax = Tensor(b, (count, heads, splits, head_dim)), Tensor(b, (count, heads, splits, 2))

    with b.kernel("attend", heads // group, count, splits) as (part, token, split):
        own = [part * group + h for h in range(group)]
        past = Past(cache, layer, own[0] // sharing, position + token + 1, columns, cold=count == 1)
        share = ceil_div(past.length, splits * block) * block
        stop = ((split + 1) * share).at_most(past.length)

        size = 2 + len(columns)  # for each head: the highest score, the weights' sum, the values' sum
        state = [b.lift(LOWEST), b.lift(0.0, lanes=block), *[b.lift(0.0, lanes=lanes)] * len(columns)] * group
        for start in b.loop(split * share, stop, block, carry=state):
            asking = [[queries.load(token, head * head_dim + c, lanes=lanes) for c in columns] for head in own]
            weights = []
            for h, scores in enumerate(past.scores(asking, start, block)):
                before, total, *mix = state[h * size : (h + 1) * size]
                if block == 1:
                    scores = fold([scores])
                else:
                    scores = b.select(b.iota(block).below((stop - start).cast("index_cast", "i32")), scores, LOWEST)
                highest = fold([scores], Value.at_least).at_least(before)
                fade = b.apply("math.exp", before - highest)
                weights.append(b.apply("math.exp", scores - highest))
                state[h * size : (h + 1) * size] = [highest, total * fade + weights[h], *(m * fade for m in mix)]
            for i in range(block):
                values = past.load(VALUES, start + i)
                for h, weight in enumerate(w[i] for w in weights):
                    for j, value in enumerate(values, h * size + 2):
                        state[j] = b.apply("math.fma", weight, value, state[j])

        for h, head in enumerate(own):
            highest, total, *mix = state[h * size : (h + 1) * size]
            softmax.store(highest, token, head, split, 0)
            softmax.store(fold([total]), token, head, split, 1)
            for column, m in zip(columns, mix, strict=True):
                mixes.store(m, token, head, split, column)
    return merge(mixes, softmax, lanes)


def merge(mixes: Tensor, softmax: Tensor, lanes: int) -> Tensor:
    """Weigh each split's result by its part of the whole softmax."""
    b, (count, heads, splits, head_dim) = mixes.builder, mixes.shape
    width = static(heads * head_dim)
    y, share = Tensor(b, (count, width)), lanes if b.gpu else width
    with b.kernel("merge", count, width // share) as (token, part):
        for column in b.loop(part * share, (part + 1) * share, lanes):
            head, highest = column // head_dim, [b.lift(LOWEST)]
            for split in b.loop(0, splits, carry=highest):
                highest[0] = highest[0].at_least(softmax.load(token, head, split, 0))
            sums = [b.lift(0.0), b.lift(0.0, lanes=lanes)]
            for split in b.loop(0, splits, carry=sums):
                weight = b.apply("math.exp", softmax.load(token, head, split, 0) - highest[0])
                sums[0] += weight * softmax.load(token, head, split, 1)
                sums[1] += weight * mixes.load(token, head, split, column % head_dim, lanes=lanes)
            y.store(sums[1] / sums[0], token, column)
    return y
