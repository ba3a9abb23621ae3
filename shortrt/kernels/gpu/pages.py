"""Causal attention over pages. A workgroup takes a few queries of one token through every eighth page.

Its threads first take a key each, and then a feature of the values each, so both are read side by side.
"""

from shortrt.kernels.arithmetic.exponentials import exp_of_negative
from shortrt.kernels.gpu.teams import Team
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import Value, static, unravel
from shortrt.kernels.layers.attention.operands import LOWEST
from shortrt.kernels.layers.paged.attention import Scoring
from shortrt.kernels.layers.paged.keys import Head
from shortrt.kernels.layers.paged.pages import PAGE, Pages, State
from shortrt.kernels.layers.paged.partials import MIX, Partial, partial_size
from shortrt.kernels.targets.machine import Machine

SPLITS = 8
_MOST_QUERIES = 4  # that share their loads
_UNROLLED = 4


def attend(machine: Machine, queries: Tensor, state: State, partials: Tensor, scoring: Scoring) -> Kernel:
    """For queries[token, head, feature]. Its result is the partials."""
    k = Kernel("attention", machine, typed=True)
    given, (tokens, heads, size) = k.input(queries)
    target, pages = k.update(partials).pointer, Pages(k, state)
    bias, depth = scoring.bias and k.input(scoring.bias).pointer, static(size)
    group = static(heads) // static(state.pool.shape[1])
    count = max(n for n in range(1, _MOST_QUERIES + 1) if group % n == 0)
    if machine.workgroups and machine.workgroups.limits_steps:
        steps = pages.most * ((depth + PAGE) // _UNROLLED + 4) // SPLITS
        k.require(k.compare("slt", steps, 60000), "the sequence is too long for Vulkan")
    grid = [tokens, heads // count, SPLITS]
    number, part, split = unravel(k.distribute_to_workgroups(tokens * grid[1] * SPLITS, PAGE), grid)
    rows = [number * heads + part * count + at for at in range(count)]
    token, team, weights = pages.token(number), Team(k, PAGE, is_adjacent=True), k.shared(count * PAGE, "f32")
    features = [k.at_most(k.thread + at, depth - 1) for at in range(0, depth, PAGE)]

    def scores(head: Head, page: Value) -> list[Value]:
        for start in k.range(0, depth, _UNROLLED, carry=(sums := [k.lift(0, "f32", 1)] * count)):
            for feature in (start + at for at in range(_UNROLLED)):
                key = (head.keys + (feature * PAGE + k.thread)).read()
                asked = [(given + (row * depth + feature)).read() for row in rows]
                sums[:] = [k.fma(x, key, total) for x, total in zip(asked, sums, strict=True)]
        added = (bias + ((number * pages.most + page) * PAGE + k.thread)).read() if bias else None
        return [scoring.score(x, added, k.integer(token.position - page * PAGE - k.thread)) for x in sums]

    def mixes(head: Head, keys: Value) -> list[Value]:
        for start in k.range(0, keys, _UNROLLED, carry=(sums := [k.lift(0, "f32", 1)] * (count * len(features)))):
            for key in (start + at for at in range(_UNROLLED)):  # Past the last, it weighs that one with zero.
                values = [(head.values + (k.at_most(key, keys - 1) * depth + at)).read() for at in features]
                terms = [((weights + (r * PAGE + key)).read(), value) for r in range(count) for value in values]
                sums[:] = [k.fma(weight, value, total) for (weight, value), total in zip(terms, sums, strict=True)]
        return sums

    length, running = 2 + len(features), Partial.empty(k, len(features), lanes=1).values() * count
    for page in k.range(scoring.oldest(token.position) // PAGE + split, token.position // PAGE + 1, SPLITS, running):
        head, statistics = Head.of(pages.page(token, page), part * count // group, depth), []
        for r, score in enumerate(scores(head, page)):
            highest = team.combine(k.at_least(score, LOWEST), k.at_least)
            (weights + (r * PAGE + k.thread)).store(weight := exp_of_negative(score - highest))
            statistics.append((highest, team.combine(weight, Value.__add__)))
        k.barrier()
        sums = mixes(head, k.at_most(token.position + 1 - page * PAGE, PAGE))
        k.barrier()
        for r, (highest, total) in enumerate(statistics):
            own, new = slice(r * length, (r + 1) * length), sums[r * len(features) : (r + 1) * len(features)]
            running[own] = Partial.of(running[own]).joined(Partial(highest, total, new)).values()

    for r, row in enumerate(rows):
        whole = Partial.of(running[r * length : (r + 1) * length])
        place = target + (row * SPLITS + split) * partial_size(depth)
        for _ in k.only_if(k.compare("eq", k.thread, 0)):
            whole._replace(mix=[]).store(place, [])
        for at, x in zip(range(0, depth, PAGE), whole.mix, strict=True):
            for _ in k.only_if(k.compare("slt", k.thread + at, depth)):
                (place + (k.thread + (MIX + at))).store(x)
    return k
