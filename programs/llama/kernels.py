"""The kernels of a Llama, attention aside. They widen weights in registers, so that memory holds only 16 bits.

Each is written once, for a tile of work that one CPU workgroup or one GPU thread does alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .builder import Builder, Index, Tensor, Value

Combine = Callable[[Value, Value], Value]

KEYS, VALUES = 0, 1
LINES_AHEAD = 128  # how far weights are prefetched; the hardware's own prefetcher stops at each page's end


@dataclass(frozen=True)
class Tiling:
    """How the work is cut up. Sizes that do not divide a model's are reduced until they do."""

    lanes: int  # floats to a vector
    rows: int  # rows of a weight multiplied at once...
    tokens: int  # ...by this many tokens; their product is the number of registers that hold sums
    row_block: int  # rows...
    token_block: int  # ...and tokens in one workgroup or thread
    splits: int  # parts of the past that are attended to in parallel


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    @property
    def rows(self) -> int:
        return static(self.weight.shape[0])


def static(size: Index) -> int:
    if not isinstance(size, int):
        raise TypeError(f"a size known at compile time is needed, not {size}")
    return size


def ceil_div(size: Index, step: int) -> Index:
    return (size + (step - 1)) // step


def halve(left: Value, right: Value, lanes: int, combine: Combine = Value.__add__) -> Value:
    """Combine neighbours in two vectors laid end to end, giving `lanes` lanes."""
    return combine(*(left.builder.shuffle(left, right, range(start, 2 * lanes, 2)) for start in (0, 1)))


def fold(vectors: list[Value], combine: Combine = Value.__add__) -> Value:
    """Reduce each of a power of two of vectors to one lane of the result: together they need fewer shuffles."""
    count = len(vectors)
    while len(vectors) > 1:
        vectors = [halve(a, b, a.lanes, combine) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    (result,) = vectors
    while result.lanes > count:
        result = halve(result, result, result.lanes // 2, combine)
    return result


@dataclass(frozen=True)
class Tile:
    """A few tokens of `x`, to be multiplied by a few rows of a weight."""

    x: Tensor
    tokens: list[Value]
    row: Value
    rows: int
    lanes: int

    def times(self, linear: Linear, skip: int = 0) -> list[Value]:
        """For each token, a vector of its products with the rows that start `skip` rows after this tile's."""
        first = self.row + skip
        # With one token a CPU waits for memory, which is fastest read in order: one row after the other.
        together = 1 if len(self.tokens) == 1 and not self.x.builder.gpu else self.rows
        passes = [self._sums(linear.weight, first + i, together) for i in range(0, self.rows, together)]
        products = [fold([row for sums in passes for row in sums[t]]) for t in range(len(self.tokens))]
        if linear.bias:
            bias = linear.bias.load(first, lanes=self.rows)
            products = [product + bias for product in products]
        return products

    def _sums(self, weight: Tensor, first: Value, rows: int) -> list[list[Value]]:
        """For each token and row, a vector whose lanes add up to their product."""
        b, width = self.x.builder, static(self.x.shape[1])
        line = 16 * weight.packing  # elements to a 64-byte cache line
        step = math.gcd(width, line if rows == 1 and not b.gpu else self.lanes)
        sums = [b.lift(0.0, lanes=self.lanes)] * (len(self.tokens) * rows)
        for start in b.loop(0, width, step, carry=sums):
            for i in range(0, step * rows, line):
                weight.prefetch(first, start * rows + (LINES_AHEAD * line + i))
            for column in (start + i for i in range(0, step, self.lanes)):
                weights = [weight.load(first + i, column, lanes=self.lanes) for i in range(rows)]
                for t, token in enumerate(self.tokens):
                    inputs = self.x.load(token, column, lanes=self.lanes)
                    for i, w in enumerate(weights, t * rows):
                        sums[i] = b.apply("math.fma", w, inputs, sums[i])
        return [sums[i : i + rows] for i in range(0, len(sums), rows)]


class Kernels:
    """Each method dispatches a kernel. Activations are [tokens, width]."""

    def __init__(self, builder: Builder, tiling: Tiling) -> None:
        self.b, self.tiling = builder, tiling

    def _lanes(self, width: Index) -> int:
        return math.gcd(self.tiling.lanes, static(width))

    @contextmanager
    def _tiles(self, name: str, x: Tensor, rows: int, heads: int = 0) -> Iterator[Tile]:
        """A kernel over the tiles of a product. With `heads`, over those in the first half of each head."""
        b, tiling, count = self.b, self.tiling, x.shape[0]
        run = rows // heads // 2 if heads else rows
        lanes = self._lanes(x.shape[1])
        step = math.gcd(tiling.rows, lanes, run)
        grid = ceil_div(count, tiling.token_block), heads or 1, ceil_div(run, tiling.row_block)
        with b.kernel(name, *grid) as (chunk, head, part):
            start, offset = chunk * tiling.token_block, part * tiling.row_block
            for first in b.loop(start, (start + tiling.token_block).at_most(count), tiling.tokens):
                # A ragged last tile repeats the last token.
                tokens = [(first + i).at_most(count - 1) for i in range(tiling.tokens)]
                for row in b.loop(offset, (offset + tiling.row_block).at_most(run), step):
                    yield Tile(x, tokens, head * (2 * run) + row, step, lanes)

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        """The table's row for each id, or NaN where it has none."""
        b, (vocabulary, width) = self.b, table.shape
        x, lanes = Tensor(b, (ids.shape[0], width)), self._lanes(width)
        with b.kernel("embed", ids.shape[0]) as (token,):
            row = ids.load(token)
            poison = b.select(row.below(vocabulary), b.lift(0.0), math.nan)
            row = row.at_most(vocabulary - 1).cast("index_cast", "index")
            for column in b.loop(0, width, lanes):
                x.store(table.load(row, column, lanes=lanes) + poison, token, column)
        return x

    def rotations(self, frequencies: Tensor, position: Value, count: Index) -> Tensor:
        """[token, cosine or sine, frequency] for `count` tokens from `position` on."""
        b, (half,) = self.b, frequencies.shape
        table, lanes = Tensor(b, (count, 2, half)), self._lanes(half)
        with b.kernel("rotations", count) as (token,):
            place = (position + token).cast("index_cast", "i32").cast("sitofp", "f32")
            for column in b.loop(0, half, lanes):
                angle = frequencies.load(column, lanes=lanes) * place
                # Devices' sines are poor far from zero. Whole turns go in three parts, two with exact products.
                turns = b.apply("math.floor", angle * (1 / math.tau) + 0.5)
                for part in (6.28125, 2**-9, math.tau - 6.28125 - 2**-9):
                    angle -= turns * part
                table.store(b.apply("math.cos", angle), token, 0, column)
                table.store(b.apply("math.sin", angle), token, 1, column)
        return table

    def normalize(self, x: Tensor, gain: Tensor, epsilon: float, last_only: bool = False) -> Tensor:
        """RMS normalisation."""
        b, (count, width) = self.b, x.shape
        y, lanes = Tensor(b, (1 if last_only else count, width)), self._lanes(width)
        with b.kernel("normalize", y.shape[0]) as (token,):
            source = count - 1 if last_only else token
            squares = [b.lift(0.0, lanes=lanes)]
            for column in b.loop(0, width, lanes, carry=squares):
                value = x.load(source, column, lanes=lanes)
                squares[0] += value * value
            scale = b.apply("math.rsqrt", fold(squares) / static(width) + epsilon)
            for column in b.loop(0, width, lanes):
                y.store(x.load(source, column, lanes=lanes) * scale * gain.load(column, lanes=lanes), token, column)
        return y

    def project(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        """residual + linear(x)"""
        y = Tensor(self.b, (x.shape[0], linear.rows))
        with self._tiles("project", x, linear.rows) as tile:
            for token, product in zip(tile.tokens, tile.times(linear), strict=True):
                y.store(
                    product + residual.load(token, tile.row, lanes=tile.rows) if residual else product, token, tile.row
                )
        return y

    def gated(self, x: Tensor, gate: Linear, up: Linear) -> Tensor:
        """silu(gate(x)) * up(x)"""
        y = Tensor(self.b, (x.shape[0], up.rows))
        with self._tiles("gated", x, up.rows) as tile:
            for token, g, u in zip(tile.tokens, tile.times(gate), tile.times(up), strict=True):
                y.store(g / (1.0 + self.b.apply("math.exp", g * -1.0)) * u, token, tile.row)
        return y

    def _rotated(self, tile: Tile, linear: Linear, rotations: Tensor) -> Iterator[tuple[Value, int, Value]]:
        """(token, rows after the tile's, product) for a tile and its twin in the head's other half, turned."""
        half = static(rotations.shape[2])
        for token, low, high in zip(tile.tokens, tile.times(linear), tile.times(linear, half), strict=True):
            cosine, sine = (rotations.load(token, i, tile.row % half, lanes=tile.rows) for i in (0, 1))
            yield token, 0, low * cosine - high * sine
            yield token, half, high * cosine + low * sine

    def queries(self, x: Tensor, linear: Linear, rotations: Tensor) -> Tensor:
        """The tokens' queries, rotated, and scaled for the softmax."""
        head_dim = 2 * static(rotations.shape[2])
        y = Tensor(self.b, (x.shape[0], linear.rows))
        with self._tiles("queries", x, linear.rows, linear.rows // head_dim) as tile:
            for token, skip, query in self._rotated(tile, linear, rotations):
                y.store(query * head_dim**-0.5, token, tile.row + skip)
        return y

    def remember(
        self, x: Tensor, key: Linear, value: Linear, rotations: Tensor, cache: Tensor, layer: Value, position: Value
    ) -> None:
        """Write the tokens' keys and values into the cache, from `position` on."""
        heads, head_dim = static(cache.shape[2]), static(cache.shape[4])
        with self._tiles("remember", x, key.rows, heads) as tile:
            head, column = tile.row // head_dim, tile.row % head_dim
            for token, skip, product in self._rotated(tile, key, rotations):
                cache.store(product, layer, KEYS, head, position + token, column + skip)
            for skip in (0, head_dim // 2):
                for token, product in zip(tile.tokens, tile.times(value, skip), strict=True):
                    cache.store(product, layer, VALUES, head, position + token, column + skip)
