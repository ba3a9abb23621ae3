"""Causal attention over pages, on a CPU. A vector of scores holds several keys, and one of the mix several features.

So a query takes the same steps alone as in a tile of others. Each page gives it a partial, and those are joined in
their order: here, or by `merge` if each page had an item of its own.
"""

from typing import NamedTuple

from shortrt.kernels.arithmetic import compute
from shortrt.kernels.arithmetic.conversions import FLOAT32
from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, static, unravel
from shortrt.kernels.layers.attention.operands import LOWEST
from shortrt.kernels.layers.paged.keys import Head
from shortrt.kernels.layers.paged.pages import PAGE, Pages, State
from shortrt.kernels.layers.paged.partials import MIX, Partial, finish, partial_size
from shortrt.kernels.layers.panels import accumulate
from shortrt.kernels.targets.machine import Machine

_RUN = 24  # tokens that meet a page while it is in the cache
_TALL = 6  # queries whose sums fill the registers


class Scoring(NamedTuple):
    """What becomes of a query's products with the keys."""

    scale: float
    cap: float | None = None  # they are squashed below it
    window: int | None = None  # the most keys that it sees
    bias: Tensor | None = None  # [token, position], for all the positions that the table has

    def oldest(self, position: Value) -> Value:
        k = position.code
        return k.at_least(position + (1 - self.window), 0) if self.window else k.lift(0, "index")

    def plain(self, product: Value) -> Value:
        x = product * self.scale
        return compute(x.code, "Tanh", [x / self.cap], [FLOAT32]) * self.cap if self.cap else x

    def score(self, product: Value, added: Value | None, age: Value) -> Value:
        """The `age` of a key that follows the query is negative."""
        k, x = product.code, self.plain(product)
        return k.select(k.compare("ult", age, self.window or 2**31 - 1), x + added if added else x, float("-inf"))


def attend(
    machine: Machine, queries: Tensor, state: State, partials: Tensor, scoring: Scoring, sinks: Tensor | None
) -> Kernel:
    """For queries[token, head, feature]. Its results are the partials, and the mixes unless those are split."""
    k = Kernel("attention", machine)
    _Attention(k, queries, state, partials, scoring, sinks).write()
    return k


class _Attention:
    """An item is a run of tokens for one head of the keys. Its rows are each token's queries that share that head."""

    def __init__(
        self, k: Kernel, queries: Tensor, state: State, partials: Tensor, scoring: Scoring, sinks: Tensor | None
    ) -> None:
        self._k, self._scoring = k, scoring
        self._queries, (tokens, heads, depth) = k.input(queries)
        self._partials, (*_, self._splits, _) = k.update(partials)
        self._result, self._pages = k.output([tokens, heads, depth]), Pages(k, state)
        self._bias, self._sinks = (k.input(each).pointer if each else None for each in (scoring.bias, sinks))
        self._heads, self._depth, shared = static(heads), static(depth), static(state.pool.shape[1])
        self._group, self._columns = self._heads // shared, range(0, self._depth, k.lanes)
        self._vectors = 4 if k.machine.registers > 16 else 2
        self._pitch = partial_size(self._depth) + self._vectors * k.lanes  # of the tile's partials
        self._scores, self._mixes = k.stack(_TALL * PAGE), k.stack(_TALL * self._pitch)
        work = self._pages.most * (PAGE * 2 * self._group * len(self._columns)) // self._splits
        grid = [shared, tokens, self._splits]
        self._head, self._first, self._split = unravel(k.distribute(shared * tokens * self._splits, work), grid)
        self._token = self._pages.token(self._first)

    def write(self) -> None:
        k, token, size = self._k, self._token, partial_size(self._depth)
        for _ in k.when(k.compare("eq", token.before % _RUN, 0)):
            count = k.at_most(token.left, _RUN)
            rows, is_whole = count * self._group, k.compare("eq", self._splits, 1)
            for row in k.range(0, rows):
                Partial.empty(k, len(self._columns)).store(self._running(row), self._columns)
            first, stop = self._scoring.oldest(token.position) // PAGE, ceil_div(token.position + count, PAGE)
            low = static(ceil_div(self._group, ceil_div(self._group, _TALL)))  # a tile for one token's queries
            for page in k.range(first + self._split, stop, self._splits):
                upcoming = self._part_of(k.at_most(page + 1, stop - 1))
                for _ in k.when(is_alone := k.compare("eq", count, 1)):
                    self._tiles(page, rows, low, upcoming)
                for _ in k.when(~is_alone):
                    self._tiles(page, rows, _TALL, None)
            for row in k.range(0, k.select(is_whole, rows, 0)):
                number = self._number(row)
                sink = (self._sinks + number % self._heads).read() if self._sinks else None
                target = self._result + number * self._depth
                finish(k, self._partials + number * size, 1, sink, target, self._depth, self._columns)

    def _part_of(self, page: Value) -> Head:
        return Head.of(self._pages.page(self._token, page), self._head, self._depth)

    def _number(self, row: Value) -> Value:
        """Of a row's query among all."""
        return (self._first + row // self._group) * self._heads + self._head * self._group + row % self._group

    def _running(self, row: Value) -> Pointer:
        return self._partials + (self._number(row) * self._splits + self._split) * partial_size(self._depth)

    def _tiles(self, page: Value, rows: Value, height: int, upcoming: Head | None) -> None:
        """One token alone waits for memory, so it asks for the values early, and for the `upcoming` keys."""
        k, head, depth, width = self._k, self._part_of(page), self._depth, self._vectors * self._k.lanes
        for top in k.range(0, rows, height):
            count = k.at_most(rows - top, height)
            last = self._token.position + (top + count - 1) // self._group
            keys = k.at_least(k.at_most(last + 1 - page * PAGE, PAGE), 0)
            queries = [self._queries + self._number(k.at_most(top + r, rows - 1)) * depth for r in range(height)]
            for key in k.range(0, keys, width):
                ahead = (head.values + key * depth, width) if upcoming else None
                self._multiply(queries, head.keys + key, PAGE, depth, ahead, self._scores + key, PAGE)
            is_plain = k.lift(0, "i1")
            if not (self._bias or self._scoring.window or upcoming):
                is_plain = k.compare("sle", (page + 1) * PAGE, self._token.position + top // self._group + 1)
                for _ in k.when(is_plain):
                    self._weigh_whole(head, height)
            for r in k.range(0, k.select(is_plain, 0, count)):
                self._weigh(head, page, keys, top + r, self._scores + r * PAGE, self._mixes + r * self._pitch)
            weights = [self._scores + r * PAGE for r in range(height)]
            for column in k.range(0, depth, width):
                ahead = (upcoming.keys + column * PAGE, width) if upcoming else None
                target = self._mixes + (MIX + column)
                self._multiply(weights, head.values + column, depth, keys, ahead, target, self._pitch)
            for r in k.range(0, count):
                running, new = self._running(top + r), Partial.at(self._mixes + r * self._pitch, self._columns)
                Partial.at(running, self._columns).joined(new).store(running, self._columns)

    def _multiply(
        self,
        rows: list[Pointer],
        matrix: Pointer,
        pitch: int,
        depth: Index,
        ahead: tuple[Pointer, int] | None,
        target: Pointer,
        target_pitch: int,
    ) -> None:
        k = self._k
        accumulate(k, sums := [k.lift(0)] * (len(rows) * self._vectors), rows, matrix, depth, ahead=ahead, pitch=pitch)
        for at, total in enumerate(sums):
            (target + (at // self._vectors * target_pitch + at % self._vectors * k.lanes)).store(total)

    def _weigh_whole(self, head: Head, height: int) -> None:
        """`_weigh` for all rows of a tile at once, if each sees the whole page. Their steps then hide one another."""
        k, (of_keys, of_values), rows = self._k, head.scales, [self._scores + r * PAGE for r in range(height)]
        for key in k.range(0, PAGE, k.lanes, carry=(largest := [k.lift(LOWEST)] * height)):
            for r, place in enumerate(row + key for row in rows):
                product = place.load() * (of_keys + key).load() if of_keys else place.load()
                place.store(score := self._scoring.plain(product))
                largest[r] = k.at_least(largest[r], score)
        highest = [k.fold([each], k.at_least) for each in largest]
        for key in k.range(0, PAGE, k.lanes, carry=(totals := [k.lift(0)] * height)):
            for r, place in enumerate(row + key for row in rows):
                weight = exp_of_negative(place.load() - highest[r])
                place.store(weight * (of_values + key).load() if of_values else weight)
                totals[r] += weight
        for r, total in enumerate(totals):
            Partial(highest[r], k.fold([total]), []).store(self._mixes + r * self._pitch, [])

    def _weigh(self, head: Head, page: Value, keys: Value, row: Value, scores: Pointer, partial: Pointer) -> None:
        """Turn a row's products into its weights."""
        k, token, (of_keys, of_values) = self._k, row // self._group, head.scales
        age = k.integer(self._token.position + token - page * PAGE)
        bias = self._bias and self._bias + ((self._first + token) * self._pages.most + page) * PAGE
        for key in k.range(0, keys, k.lanes, carry=(largest := [k.lift(LOWEST)])):
            product = (scores + key).load() * (of_keys + key).load() if of_keys else (scores + key).load()
            added = (bias + key).load() if bias else None
            score = self._scoring.score(product, added, age - k.integer(key) - k.iota())
            (scores + key).store(score)
            largest[0] = k.at_least(largest[0], score)
        highest = k.fold(largest, k.at_least)
        for key in k.range(0, keys, k.lanes, carry=(total := [k.lift(0)])):
            weight = exp_of_negative((scores + key).load() - highest)
            (scores + key).store(weight * (of_values + key).load() if of_values else weight)
            total[0] += weight
        Partial(highest, k.fold(total), []).store(partial, [])
