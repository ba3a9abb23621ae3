"""Attention in one pass: a workgroup takes some queries through the keys, a block at a time, with a running softmax.

A block's scores lie only in shared memory. Where there are few queries, several workgroups each take a run of the keys,
and `merge` joins their results.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shortrt.kernels import arithmetic
from shortrt.kernels.arithmetic.conversions import FLOAT32
from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.gpu.axes import Axis, is_always_computed, is_fixed, power_of_two, rounds
from shortrt.kernels.gpu.products import ENOUGH_TILES, Product, as_product, moving
from shortrt.kernels.gpu.staging import Staged, accumulate, lies_along_depth
from shortrt.kernels.gpu.teams import Team
from shortrt.kernels.gpu.tiles import PAD, Layout, Method, Panel
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.subgroups import recast
from shortrt.kernels.language.values import Index, Value, ceil_div, unravel
from shortrt.kernels.layers.attention.operands import LOWEST, Zeros
from shortrt.kernels.primitives.expressions import TARGET, Nest, parts
from shortrt.kernels.primitives.scopes import Scope
from shortrt.kernels.targets.machine import Machine, Workgroups

LONGEST_BLOCK = 64  # keys
PARTS = 3  # of each result for a run of keys: its sum, the highest score, and the total weight


class Softmax(NamedTuple):
    """The operator of a reduction whose terms are each a score and the value that it weighs."""

    zeros: Zeros
    is_split: bool


class _Shape(NamedTuple):
    queries: int
    keys: int
    width: int
    keeps_queries: bool  # in shared memory, so that they are computed once


class _Memory(NamedTuple):
    """What lies in shared memory, one after the other."""

    queries: Layout
    staged: Layout  # keys, and then values
    weights: Layout
    scores: Layout
    notes: Layout  # for each query


def is_attention(nest: Nest) -> bool:
    return nest.value.op == "reduce" and isinstance(nest.value.detail[0], Softmax)


def schedule(scope: Scope, nest: Nest) -> None:
    _Attention(scope, nest, _Plan(scope.k.machine.workgroups, nest)).write()  # type: ignore[arg-type]


class _Plan:
    def __init__(self, groups: Workgroups, nest: Nest) -> None:
        self.groups, self.total = groups, nest.value
        self.softmax, self.keys = self.total.detail
        self.score, self.value = self.total.args[0].args
        self.product, self.mixing = self._find_product(), Method.for_factors(groups, self.value)
        self.width = moving(nest.loops, self.total, self.score)
        others = [loop for loop in nest.loops if loop not in self.width]
        of_keys = [self.product.factors[1], *self.product.total.args[1:]] if self.product else []
        # Heads that share their keys and values count as more queries.
        self.queries = moving(others, self.total, self.value, *of_keys)
        self.batch = [loop for loop in others if loop not in self.queries]
        self.shape = next(shape for shape in self._shapes() if self._fits(shape))

    def _find_product(self) -> Product | None:
        """Any other sum in a score is computed by the thread that needs it."""
        for expr in parts(self.score, enters=lambda part: is_always_computed(part) and part.op != "reduce"):
            product = as_product(self.groups, expr) if expr.op == "reduce" and expr.dtype == FLOAT32 else None
            if product and all(self.keys[0] not in x.loops for x in (product.factors[0], *expr.args[1:])):
                return product
        return None

    def _shapes(self) -> Iterator[_Shape]:
        """The best first."""
        count = rounds(self.queries)
        is_many = is_fixed(self.queries + self.batch) and count * rounds(self.batch) >= 64 * ENOUGH_TILES
        most = power_of_two(count, 16, 64 if is_many else 32)
        widest = power_of_two(rounds(self.width), 16, 128)
        depth = self.product.total.detail[1] if self.product else ()
        may_keep = bool(depth) and is_fixed(depth) and all(loop.detail.is_whole for loop in depth)
        blocks = [(64, LONGEST_BLOCK), (32, LONGEST_BLOCK), (32, 32), (16, LONGEST_BLOCK), (16, 32)]
        for width, keeps, (queries, keys) in itertools.product((widest, 64, 32), (may_keep, False), blocks):
            if queries <= most and width <= widest:
                yield _Shape(queries, keys, width, keeps)

    def _fits(self, shape: _Shape) -> bool:
        return 4 * (sum(layout.size for layout in self.memory(shape)) + self.groups.threads) <= self.groups.shared_bytes

    def memory(self, shape: _Shape) -> _Memory:
        queries, staged = Layout(0, 0, 0), self.values_layout(shape)
        if product := self.product:
            depth, method = product.total.detail[1], product.method
            terms = -(-rounds(depth) // method.depth) * method.depth if shape.keeps_queries else method.depth
            queries = method.layout(shape.queries, terms, lies_along_depth(product.factors[0], self.queries, depth))
            staged = max(staged, self.keys_layout(product, shape))
        weights, pitch = self.mixing.layout(shape.queries, shape.keys, along_depth=True), shape.keys + PAD
        scores = Layout(shape.queries * pitch, pitch, 1)
        return _Memory(queries, staged, weights, scores, Layout(2 * shape.queries, 1, shape.queries))

    def keys_layout(self, product: Product, shape: _Shape) -> Layout:
        return product.layouts((self.queries, self.keys), shape[:2])[1]

    def values_layout(self, shape: _Shape) -> Layout:
        return self.mixing.layout(shape.width, self.mixing.depth, lies_along_depth(self.value, self.width, self.keys))

    def threads(self) -> int:
        """Each subgroup must have a matrix in either product."""
        queries, keys, width, _ = self.shape
        tiles = [(self.mixing, width), *([(self.product.method, keys)] if self.product else [])]
        wanted = [(method.matrix, method.threads(self.groups, queries, columns)) for method, columns in tiles]
        return min((count for matrix, count in wanted if matrix), default=max(count for _, count in wanted))


class _Attention:
    def __init__(self, scope: Scope, nest: Nest, plan: _Plan) -> None:
        self._k, self._nest, self._plan, shape = scope.k, nest, plan, plan.shape
        k, batch = scope.k, Axis(scope, plan.batch)
        self._queries, self._width = Axis(scope, plan.queries), Axis(scope, plan.width)
        counts = batch.length, ceil_div(self._queries.length, shape.queries), ceil_div(self._width.length, shape.width)
        number, down, across = unravel(
            k.distribute_to_workgroups(counts[0] * counts[1] * counts[2], plan.threads()), counts
        )
        self._scope, self._top, self._left = batch.at(scope, number), down * shape.queries, across * shape.width
        self._keys = Axis.of(self._scope, plan.total)

        layouts = plan.memory(shape)
        *starts, size = itertools.accumulate((layout.size for layout in layouts), initial=0)
        memory = k.shared(size)
        panels = (Panel(memory + start, layout) for start, layout in zip(starts, layouts, strict=True))
        self._kept, self._staged, self._weights, self._scores, self._notes = panels
        self._team = Team(k, k.threads // shape.queries, is_adjacent=True)
        self._query = self._queries.at(self._scope, k.at_most(self._top + self._team.number, self._queries.length - 1))

    def write(self) -> None:
        k, plan, shape, keys = self._k, self._plan, self._plan.shape, self._keys
        queries = self._stage_queries(plan.product) if plan.product else None
        tile, panel = (
            plan.mixing.tile(k, shape.queries, shape.width),
            self._staged._replace(layout=plan.values_layout(shape)),
        )
        values = Staged(self._scope, plan.mixing, plan.value, self._width, self._left, shape.width, keys, panel)
        state = [k.lift(LOWEST, "f32", 1), k.lift(0, "f32", 1), *tile.zeros()]
        for start in k.range(0, keys.length, shape.keys, carry=state):
            before, total, *sums = state
            if plan.product and queries is not None:
                self._multiply_keys(plan.product, queries, start)
            highest = self._team.combine(self._adjust_scores(start, before), k.at_least)
            fade = exp_of_negative(before - highest)
            total = total * fade + self._weigh(highest)
            self._note(fade)
            fades = [self._noted(row) for row in tile.rows]
            sums = [x * fades[at // len(tile.columns)] for at, x in enumerate(sums)]
            accumulate(tile, sums, (self._weights, values), start, k.at_most(keys.length - start, shape.keys))
            state[:] = highest, total, *sums

        highest, total, *sums = state
        self._note(highest, self._team.combine(total, Value.__add__))
        for column, rows in tile.hand_out([sums], self._scores.start, self._scores.layout.size):
            for row, (mix,) in rows:
                self._store(self._top + row, self._left + column, mix, self._noted(row), self._noted(row, 1))

    def _stage_queries(self, product: Product) -> Staged | Panel:
        method, depth = product.method, Axis.of(self._scope, product.total)
        given = product.factors[0], self._queries, self._top, self._plan.shape.queries
        queries = Staged(self._scope, method, *given, depth, self._kept)
        if not self._plan.shape.keeps_queries:
            return queries
        for start in self._k.range(0, depth.length, method.depth):
            queries.put(queries.fetch(start), start)
        return self._kept

    def _multiply_keys(self, product: Product, queries: Staged | Panel, start: Value) -> None:
        shape, depth = self._plan.shape, Axis.of(self._scope, product.total)
        panel = self._staged._replace(layout=self._plan.keys_layout(product, shape))
        keys = Staged(self._scope, product.method, product.factors[1], self._keys, start, shape.keys, depth, panel)
        tile = product.method.tile(self._k, shape.queries, shape.keys)
        accumulate(tile, sums := tile.zeros(), (queries, keys), 0, depth.length)
        tile.put_down(sums, self._scores.start)
        self._k.barrier()

    def _own_keys(self, carry: list[Value]) -> Iterator[list[Value]]:
        """A loop over a member's part of a block, by the keys whose weights share a word."""
        packing, team = self._plan.mixing.packing, self._team
        for first in self._k.range(team.member * packing, self._plan.shape.keys, team.size * packing, carry):
            yield [first + at for at in range(packing)]

    def _adjust_scores(self, start: Value, highest: Value) -> Value:
        """Scale and mask a member's products where they lie. Gives its highest score so far."""
        k, plan, state = self._k, self._plan, [highest]
        for keys in self._own_keys(state):
            for key in keys:
                place = self._scores.word(self._team.number, key)
                scope = self._keys.at(self._query, k.at_most(start + key, self._keys.length - 1))
                if plan.product:
                    scope.known[plan.product.total] = recast(place.get(), "f32")
                score = k.select(
                    k.compare("slt", start + key, self._keys.length), scope.value(plan.score), -float("inf")
                )
                place.put(recast(score, "i32"))
                state[0] = k.at_least(state[0], score)
        return state[0]

    def _weigh(self, highest: Value) -> Value:
        """Write a member's weights as the first factor for the values. Gives their total."""
        k, method, row, total = self._k, self._plan.mixing, self._team.number, [self._k.lift(0, "f32", 1)]
        for keys in self._own_keys(total):
            weights = [exp_of_negative(recast(self._scores.word(row, key).get(), "f32") - highest) for key in keys]
            total[0] = sum(weights, total[0])
            word = recast(weights[0], "i32")
            if method.matrix:
                low, high = (arithmetic.convert(k, x, FLOAT32, method.dtype).cast("extui", "i32") for x in weights)
                word = low | high << 16
            self._weights.word(row, keys[0] // method.packing).put(word)
        return total[0]

    def _note(self, *numbers: Value) -> None:
        """Tell the whole workgroup what a team knows of its query."""
        for _ in self._k.only_if(self._k.compare("eq", self._team.member, 0)):
            for at, x in enumerate(numbers):
                self._notes.word(self._team.number, at).put(recast(x, "i32"))
        self._k.barrier()

    def _noted(self, row: Value, at: int = 0) -> Value:
        return recast(self._notes.word(row, at).get(), "f32")

    def _store(self, query: Value, feature: Value, mix: Value, highest: Value, total: Value) -> None:
        k, softmax = self._k, self._plan.softmax
        for _ in k.only_if(
            k.compare("slt", query, self._queries.length) & k.compare("slt", feature, self._width.length)
        ):
            scope = self._width.at(self._queries.at(self._scope, query), feature)
            place = scope.operands.buffers[TARGET] + scope.value(self._nest.address)
            found = (
                (mix, highest, total) if softmax.is_split else [_mean(k, softmax.zeros, mix, total, self._keys.length)]
            )
            for at, x in enumerate(found):
                (place + at).put(x)


def _mean(k: Kernel, zeros: Zeros, mix: Value, total: Value, keys: Index) -> Value:
    """With no keys at all, it is a sum of no terms."""
    return k.select(k.compare("eq", keys, 0), 0, zeros.result(k, mix / zeros.divisor(k, total), total))


def merge(machine: Machine, runs: Tensor, zeros: Zeros) -> Kernel:
    """The results from runs[run, result, part]."""
    k = Kernel("attention_merge", machine, typed=True)
    given, (count, length, _) = k.input(runs)
    result, item = k.output([length]), k.distribute(length, work=1)
    state = [k.lift(0, "f32", 1), k.lift(LOWEST, "f32", 1), k.lift(0, "f32", 1)]
    for run in k.range(0, count, carry=state):
        mix, highest, total = ((given + ((run * length + item) * PARTS + at)).get() for at in range(PARTS))
        top = k.at_least(state[1], highest)
        old, new = exp_of_negative(state[1] - top), exp_of_negative(highest - top)
        state[:] = state[0] * old + mix * new, top, state[2] * old + total * new
    (result + item).put(_mean(k, zeros, state[0], state[2], count))
    return k
