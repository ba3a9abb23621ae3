"""Rotary position embeddings, which turn each feature of a head's first half together with its twin in the second."""

import math
from collections.abc import Sequence

import numpy as np

from shortrt.kernels.kernel import Kernel, Tensor
from shortrt.kernels.language import static, unravel
from shortrt.kernels.machine import Machine


def rotations(machine: Machine, frequencies: Sequence[float], position: str, count: str | int) -> Kernel:
    """[token, cosine or sine, frequency] for `count` tokens from `position` on."""
    k, half = Kernel("rotations", machine), len(frequencies)
    speeds, first, tokens = (
        k.constant(np.array(frequencies)),
        k.index(position),
        k.index(count) if isinstance(count, str) else count,
    )
    table, token = k.output([tokens, 2, half]), k.distribute(tokens, work=8 * half)
    for column in k.range(0, half, k.lanes):
        left = half - column if half % k.lanes else None
        angle = (speeds + column).load(left) * k.number(first + token)
        # Devices' sines are poor far from zero. Whole turns go in three parts, two with exact products.
        turns = k.apply("math.floor", angle * (1 / math.tau) + 0.5)
        for part in (6.28125, 2**-9, math.tau - 6.28125 - 2**-9):
            angle -= turns * part
        for at, function in enumerate(("math.cos", "math.sin")):
            (table + ((token * 2 + at) * half + column)).store(k.apply(function, angle), left)
    return k


def rotate(
    machine: Machine, projected: Sequence[Tensor], table: Tensor, cache: Tensor, layer: str, position: str
) -> Kernel:
    """Turn queries and keys, and write the keys and values into cache[layer, 0 or 1, head, position + token].

    Its results are the cache and the queries, as [token, head of the cache, query that shares it, feature].
    """
    k = Kernel("rotate", machine)
    (queries, (tokens, width)), keys, values = map(k.input, projected)
    turns, (memory, (_, _, heads, room, depth)) = k.input(table).pointer, k.update(cache)
    level, first, half, sharing = k.index(layer), k.index(position), static(depth) // 2, width // (heads * depth)
    result = k.output([tokens, heads, sharing, depth])
    token, head = unravel(item := k.distribute(tokens * heads, work=depth * (sharing + 2)), [tokens, heads])
    key, value = (memory + (((level * 2 + kind) * heads + head) * room + first + token) * depth for kind in (0, 1))
    for column in k.range(0, half, k.lanes):
        left = half - column if half % k.lanes else None
        cosine, sine = ((turns + ((token * 2 + at) * half + column)).load(left) for at in (0, 1))
        places = [(item * sharing + i) * depth for i in range(static(sharing))]
        for source, target in [(keys.pointer + item * depth, key), *((queries + at, result + at) for at in places)]:
            low, high = ((source + (column + skip)).load(left) for skip in (0, half))
            (target + column).store(low * cosine - high * sine, left)
            (target + (column + half)).store(high * cosine + low * sine, left)
        for skip in (0, half):
            (value + (column + skip)).store((values.pointer + (item * depth + column + skip)).load(left), left)
    return k
