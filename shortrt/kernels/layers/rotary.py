"""Rotary position embeddings, which turn each feature of a head's first half together with its twin in the second.

A token's `places` are three int32: its position, the slot of its sequence in the cache, and which frequencies it takes.
"""

from collections.abc import Sequence

import numpy as np

from shortrt.kernels.arithmetic.angles import cos, sin
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Value, static, unravel
from shortrt.kernels.layers.normalization import statistics
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.types import Weight


def place_of(places: Pointer, token: Value) -> list[Value]:
    return [(places + (token * 3 + at)).read().cast("index_cast", "index") for at in range(3)]


def consecutive(machine: Machine, position: str, count: str | int) -> Kernel:
    """The places of `count` tokens of the first slot, from `position` on."""
    k = Kernel("consecutive", machine)
    first, tokens = k.index(position), k.index(count) if isinstance(count, str) else count
    places, token = k.output([tokens, 3], "i32"), k.distribute(tokens, work=1)
    for at, number in enumerate([first + token, *[k.lift(0, "index")] * 2]):
        (places + (token * 3 + at)).store(k.integer(number))
    return k


def rotations(machine: Machine, frequencies: Sequence[Sequence[float]], places: Tensor, gain: float = 1) -> Kernel:
    """[token, cosine or sine, frequency]"""
    k, half = Kernel("rotations", machine), len(frequencies[0])
    speeds, (where, (tokens, _)) = k.constant(np.array(frequencies)), k.input(places)
    table, token = k.output([tokens, 2, half]), k.distribute(tokens, work=8 * half)
    position, _, which = place_of(where, token)
    for column in k.range(0, half, k.lanes):
        left = half - column if half % k.lanes else None
        angle = (speeds + (which * half + column)).load(left) * k.number(position)
        for at, function in enumerate((cos, sin)):
            (table + ((token * 2 + at) * half + column)).store(function(angle) * gain, left)
    return k


def rotate(
    machine: Machine,
    projected: Sequence[Tensor],
    table: Tensor | None,
    cache: Tensor,
    layer: str,
    places: Tensor,
    gains: Sequence[Weight] = (),
    epsilon: float = 0,
) -> Kernel:
    """Turn queries and keys, and write the keys and values into cache[slot, layer, 0 or 1, head, position].

    With `gains`, each query and key is normalised first. Features beyond those of the table are not turned.
    Its results are the cache and the queries, as [token, head of the cache, query that shares it, feature].
    """
    k = Kernel("rotate", machine)
    (queries, (tokens, width)), keys, values = map(k.input, projected)
    turns, half = (k.input(table).pointer, static(table.shape[-1])) if table else (queries, 0)
    (memory, (_, layers, _, heads, room, size)), where = k.update(cache), k.input(places).pointer
    level, depth, sharing, scales = k.index(layer), static(size), width // (heads * size), [g.bind(k) for g in gains]
    result = k.output([tokens, heads, sharing, depth])
    token, head = unravel(item := k.distribute(tokens * heads, work=depth * (sharing + 2) // 2), [tokens, heads])
    position, slot, _ = place_of(where, token)

    def move(source: Pointer, target: Pointer, gain: Sequence[Pointer], half: int) -> None:
        factor = statistics(k, source, depth, epsilon, False)[1] if gain else None

        def load(column: Value, count: Value | None) -> Value:
            x = (source + column).load(count)
            return x * factor * (gain[0] + column).load(count) if factor else x

        for column in k.range(0, half, k.lanes) if half else ():
            left = half - column if half % k.lanes else None
            cosine, sine = ((turns + ((token * 2 + at) * half + column)).load(left) for at in (0, 1))
            low, high = load(column, left), load(column + half, left)
            (target + column).store(low * cosine - high * sine, left)
            (target + (column + half)).store(high * cosine + low * sine, left)
        for column in k.range(2 * half, depth, k.lanes) if 2 * half < depth else ():
            left = depth - column if (depth - 2 * half) % k.lanes else None
            (target + column).store(load(column, left), left)

    for kind, given in enumerate((keys, values)):
        target = memory + ((((slot * layers + level) * 2 + kind) * heads + head) * room + position) * depth
        move(given.pointer + item * depth, target, *(((), 0) if kind else (scales[1:], half)))
    for query in k.range(item * sharing, (item + 1) * sharing):
        move(queries + query * depth, result + query * depth, scales[:1], half)
    return k
