"""Keys and values on their way into pages, and queries on theirs to attention.

For each head, a page has the keys as [feature, position] and then the values as [position, feature]. In float16, each
key and each value is divided by a power of two, which follows as a float32. So no number is too large or too small.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, static, unravel
from shortrt.kernels.layers.normalization import Norm, normalized
from shortrt.kernels.layers.paged.pages import PAGE, Pages, State
from shortrt.kernels.targets.machine import Machine

_SCALE_ROWS = 4
Features = Callable[..., Iterator[tuple[Value, Value, "Index | None"]]]


def page_shape(heads: int, depth: int) -> tuple[int, ...]:
    return heads, 2 * depth + _SCALE_ROWS, PAGE


class Head(NamedTuple):
    """One head's part of a page."""

    keys: Pointer
    depth: int

    @staticmethod
    def of(page: Pointer, number: Value, depth: int) -> "Head":
        return Head(page + number * ((2 * depth + _SCALE_ROWS) * PAGE), depth)

    @property
    def values(self) -> Pointer:
        return self.keys + self.depth * PAGE

    @property
    def scales(self) -> tuple[Pointer, Pointer] | tuple[None, None]:
        """Those of the keys and those of the values."""
        if self.keys.element == "f32":
            return None, None
        first = (self.keys + 2 * self.depth * PAGE).view("f32")
        return first, first + PAGE


class Heads(NamedTuple):
    """x[token, head, feature], which may be normalised and then turned by cosines and sines [token, pair].

    A pair is a feature of the first half and the same of the second. Features after all pairs are not turned.
    """

    x: Tensor
    norm: Norm | None = None
    turns: tuple[Tensor, Tensor] | None = None


class _Reader:
    def __init__(self, k: Kernel, heads: Heads) -> None:
        self._k, (self._x, (self.tokens, count, depth)) = k, k.input(heads.x)
        self.count, self.depth = static(count), static(depth)
        self._normalized = normalized(k, heads.norm, self.depth)
        self._turns = [k.input(each).pointer for each in heads.turns or ()]
        self._pairs = static(heads.turns[0].shape[-1]) if heads.turns else 0

    def features(self, token: Value, head: Value) -> Features:
        """A function that loops over one head: each column, the vector there, and how much of it counts."""
        k, pairs, depth = self._k, self._pairs, self.depth
        load = self._normalized(self._x + (token * self.count + head) * depth)

        def loop(carry: list[Value] | None = None) -> Iterator[tuple[Value, Value, "Index | None"]]:
            for column in k.range(0, pairs, k.lanes, carry) if pairs else ():
                left = pairs - column if pairs % k.lanes else None
                cosine, sine = ((each + (token * pairs + column)).load(left) for each in self._turns)
                low, high = load(column, left), load(column + pairs, left)
                yield column, low * cosine - high * sine, left
                yield column + pairs, high * cosine + low * sine, left
            for column in k.range(2 * pairs, depth, k.lanes, carry) if 2 * pairs < depth else ():
                left = depth - column if (depth - 2 * pairs) % k.lanes else None
                yield column, load(column, left), left

        return loop


def remember(machine: Machine, state: State, queries: Heads, *given: Heads) -> Kernel:
    """Its results are the queries, and the pool if keys and values are given."""
    k = Kernel("remember", machine)
    asking, *kept = (_Reader(k, each) for each in (queries, *given))
    depth, tokens = asking.depth, asking.tokens
    result = k.output([tokens, asking.count, depth])
    pages, counts = Pages(k, state, writes=bool(given)), [each.count for each in (asking, *kept)]
    head, number = unravel(k.distribute(sum(counts) * tokens, work=depth), [sum(counts), tokens])
    for _ in k.when(k.compare("slt", head, asking.count)):
        for column, x, count in asking.features(number, head)():
            (result + ((number * asking.count + head) * depth + column)).store(x, count)
    for kind, reader in enumerate(kept):
        own = head - sum(counts[: kind + 1])
        for _ in k.when(k.compare("ult", own, reader.count)):
            token = pages.token(number)
            target, within = Head.of(pages.page(token, token.position // PAGE), own, depth), token.position % PAGE
            for column, x, count in _scaled(k, reader.features(number, own), target.scales[kind], within):
                if kind:
                    (target.values + (within * depth + column)).store(x, count)
                else:
                    _store_down(target.keys + (column * PAGE + within), x, count)
    return k


def _scaled(
    k: Kernel, features: Features, scales: Pointer | None, within: Value
) -> Iterator[tuple[Value, Value, "Index | None"]]:
    if scales is None:
        yield from features()
        return
    for _, x, _ in features(largest := [k.lift(27 << 23, "i32", k.lanes)]):
        largest[0] = k.at_least(largest[0], x.cast("bitcast", "i32") & 0x7F800000)
    scale = k.fold(largest, k.at_least).cast("bitcast", "f32") * 2.0**-14
    (scales + within).store(scale)
    inverse = 1 / scale
    yield from ((column, x * inverse, count) for column, x, count in features())


def _store_down(first: Pointer, x: Value, count: "Index | None") -> None:
    k = first.code
    for lane in range(x.lanes):
        for _ in [0] if count is None else k.when(k.compare("slt", lane, count)):
            (first + lane * PAGE).store(x[lane])
