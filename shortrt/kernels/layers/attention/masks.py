"""Masks that differ from query to query, and the keys that they rule out for a whole block of queries."""

import math
from collections.abc import Sequence

from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.layers.attention.operands import Operands, View

_VANISHES = 110  # a score that far below another has a weight of exactly 0
_FEWEST_KEYS = 48  # for which it pays to look


def along_keys(k: Kernel, mask: View, batch: Sequence[Value], query: Index, first: Index, count: Index) -> Value:
    """A mask's entries for one query and a vector of keys, of which `count` exist."""
    row, stride = mask.matrix(batch) + query * mask.strides[-2], mask.strides[-1]

    def run() -> list[Value]:
        return [(row + first).load(count)]

    def repeated() -> list[Value]:
        return [k.lift(row.read())]

    if isinstance(stride, int):
        return (run() if stride else repeated())[0]
    return k.branch(k.compare("ne", stride, 0), run, repeated)[0]


def can_rule_out(operands: Operands) -> bool:
    """Whether the extremes of an adjusted score are at those of the score, and the operands can be read in vectors."""
    epilogue, keys, running = operands.epilogue, operands.value.shape[-2], operands.epilogue.source
    for step in epilogue.steps:
        if step.inputs.count(running) != 1 or (step.operator == "Div" and step.inputs[0] != running):
            return False
        running = step.output
    is_long = not isinstance(keys, int) or keys >= _FEWEST_KEYS
    return is_long and bool(operands.masks) and all(1 in each.strides[-2:] for each in (operands.key, operands.value))


class Relevance:
    """Which keys can have a weight for some query of a block. Leaving out the others changes no result.

    A score is bounded by the sizes of its query and its key, and so the mask bounds what becomes of it. Nothing is left
    out if a key or a value is not finite, since it would reach the result even with a weight of 0.
    """

    def __init__(self, k: Kernel, operands: Operands, batch: Sequence[Value], top: Value, count: Value) -> None:
        """For `count` queries from `top` on. `bound` completes it."""
        self._k, self._operands, self._batch, self._top, self._count = k, operands, batch, top, count
        self._keys = operands.value.shape[-2]

    def bound(self, query_sizes: Value, is_new_head: Value) -> None:
        """`query_sizes` is no less than the sum of any query's magnitudes."""
        k, operands, keys, largest = self._k, self._operands, self._keys, self._k.stack(1)
        for _ in k.when(is_new_head & k.compare("sgt", keys, 0)):
            key, value = (_largest(k, each, self._batch) for each in (operands.key, operands.value))
            largest.store(k.select(k.compare("olt", value, math.inf), key, math.nan))
        self._score = query_sizes * largest.read() * 1.01  # for the rounding

        # Each query's highest score is at least what it has for one of the keys that masks usually leave to it.
        behind, last = k.at_least(keys - operands.query.shape[-2], 0), self._top + (self._count - 1)
        for start in k.range(self._top, last + 1, k.lanes, carry=(least := [k.lift(math.inf)])):
            queries, lower = [k.at_most(start + lane, last) for lane in range(k.lanes)], [k.lift(-math.inf)]
            for which in k.range(0, k.at_most(keys, 3), carry=lower):  # the first key, the query's own and the last
                usual = [
                    k.at_most(query * (which & 1) + behind * (which & 1) + (which >> 1) * keys, keys - 1)
                    for query in queries
                ]
                loaded = {
                    name: mask.matrix(self._batch).gather(
                        [
                            query * mask.strides[-2] + key * mask.strides[-1]
                            for query, key in zip(queries, usual, strict=True)
                        ]
                    )
                    for name, mask in operands.masks.items()
                }
                lower[0] = k.at_least(lower[0], k.at_most(*self._extremes(loaded)))
            least[0] = k.at_most(least[0], lower[0])
        least = [k.fold(least, k.at_most)]
        limit = least[0] - abs(least[0]) * 2**-10 - _VANISHES
        self._limit = k.select(k.compare("olt", self._score, math.inf), limit, math.nan)

    def _extremes(self, loaded: dict[str, Value]) -> list[Value]:
        k = self._k
        return [self._operands.epilogue.evaluate(k, k.lift(score), loaded) for score in (-self._score, self._score)]

    def _is_ruled_out(self, first: Value) -> Value:
        """Whether a vector of keys is, for all the queries. Most that are not fail with the last query or the first."""
        k, masks, left = self._k, self._operands.masks, self._keys - first
        is_shared = all(mask.strides[-2] == 0 for mask in masks.values())

        def matters(query: Index) -> Value:
            loaded = {name: along_keys(k, mask, self._batch, query, first, left) for name, mask in masks.items()}
            low, high = (k.compare("ugt", each, self._limit) for each in self._extremes(loaded))
            return k.any((low | high) & k.first_lanes(left))

        found = [matters(self._top + (self._count - 1))]
        for _ in () if is_shared else k.when(~found[0], found):
            for _ in k.repeat(state := [found[0], found[0], self._top]):
                state[1] = matters(state[2])
                state[2] += 1
                state[0] = ~state[1] & k.compare("slt", state[2], self._top + self._count)
            found[0] = state[1]
        return ~found[0]

    def next_block(self, start: Value, most: int) -> tuple[Value, Value]:
        """The first key from `start` on that matters, and how many to take from there. There may be none."""
        k, keys = self._k, self._keys

        def can_drop(first: Value, is_there: Value) -> Value:
            return k.branch(is_there, lambda: [self._is_ruled_out(first)], lambda: [is_there])[0]

        for _ in k.repeat(state := [k.lift(1, "i1"), start]):
            state[0] = can_drop(state[1], k.compare("slt", state[1], keys))
            state[1] = k.select(state[0], state[1] + k.lanes, state[1])
        first = k.at_most(state[1], keys)
        for _ in k.repeat(state := [k.lift(1, "i1"), k.at_most(keys - first, most)]):
            last = k.at_least(state[1] - 1, 0) // k.lanes * k.lanes
            state[0] = can_drop(first + last, k.compare("sgt", last, 0))
            state[1] = k.select(state[0], last, state[1])
        return first, state[1]


def _largest(k: Kernel, matrices: View, batch: Sequence[Value]) -> Value:
    """The greatest magnitude in a matrix, or NaN. As integers, the bits of magnitudes have the same order."""
    (lines, stride), (length, _) = sorted(
        zip(matrices.shape[-2:], matrices.strides[-2:], strict=True), key=lambda axis: axis[1] == 1
    )
    matrix: Pointer = matrices.matrix(batch)
    is_whole = isinstance(length, int) and length % k.lanes == 0
    for line in k.range(0, lines, carry=(most := [k.lift(0, "i32", k.lanes)])):
        for at in k.range(0, length, k.lanes, carry=most):
            x = (matrix + (line * stride + at)).load(None if is_whole else length - at)
            most[0] = k.at_least(most[0], abs(x).cast("bitcast", "i32"))
    return greatest(k, most[0].cast("bitcast", "f32"))


def greatest(k: Kernel, x: Value) -> Value:
    """The greatest magnitude among a vector's lanes, or NaN."""
    return k.fold([abs(x).cast("bitcast", "i32")], k.at_least).cast("bitcast", "f32")
