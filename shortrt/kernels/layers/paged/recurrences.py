"""Layers whose state has one size however long a sequence is. A page has it as its last token so far left it.

An item takes some features of one sequence through all its tokens in the call.
"""

import math
from collections.abc import Iterator

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, static, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.paged.pages import PAGE, Pages, State
from shortrt.kernels.targets.machine import Machine

_UNROLLED = 8  # lavapipe ends a thread's loops after 65,535 steps


def _steps(k: Kernel, pages: Pages, first: Value) -> Iterator[tuple[Value, Pointer, Pointer, Value]]:
    """If a sequence's tokens begin at `first`, a loop over them.

    It gives each one's number, the state before it and after it, and whether there is any before it.
    """
    token = pages.token(first)
    for step in k.range(0, k.select(k.compare("eq", token.before, 0), token.left, 0)):
        position = token.position + step
        old, new = (pages.page(token, at // PAGE) for at in (k.at_least(position - 1, 0), position))
        yield first + step, old, new, k.compare("ne", position, 0)


def _vectors(k: Kernel, width: int) -> int:
    """How many an item takes."""
    return 1 if k.machine.gpu or width % k.lanes else math.gcd(width // k.lanes, 4)


def short_convolution(machine: Machine, x: Tensor, taps: Tensor, state: State, epilogue: Epilogue) -> Kernel:
    """Of each channel of x[token, channel] with its past, by taps[tap, channel]. Its second result is the pool."""
    k = Kernel("short_convolution", machine)
    (given, (tokens, width)), (weights, (count, _)) = k.input(x), k.input(taps)
    output, pages, channels = Output(k, [tokens, width], epilogue), Pages(k, state, writes=True), static(width)
    step = _vectors(k, channels) * k.lanes
    grid = [math.ceil(channels / step), tokens]
    part, first = unravel(k.distribute(grid[0] * tokens, work=16 * count), grid)
    for token, old, new, has_past in _steps(k, pages, first):
        for column in (part * step + at for at in range(0, step, k.lanes)):
            left = channels - column if channels % k.lanes else None
            places = [tap * channels + column for tap in range(static(count))]
            window = [k.select(has_past, (old + at).load(left), 0) for at in places[:-1]]
            window.append((given + (token * channels + column)).load(left))
            total = k.lift(0)
            for at, value in zip(places, window, strict=True):
                total = k.fma((weights + at).load(left), value, total)
            for at, value in zip(places, window[1:], strict=False):
                (new + at).store(value, left)
            output.store(token, column, total, left)
    return k


def delta_rule(
    machine: Machine, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, state: State
) -> Kernel:
    """Each head's matrix [key feature, value feature] decays, learns a key's value at a rate, and answers the query.

    The heads of the values may be a multiple of the others'. The pool is its second result.
    """
    k = Kernel("delta_rule", machine)
    (asking, (tokens, shared, size)), keyed = k.input(queries), k.input(keys).pointer
    given, (_, heads, length) = k.input(values)
    factors, result = [k.input(each).pointer for each in (decays, rates)], k.output([tokens, heads, length])
    pages, depth, width = Pages(k, state, writes=True), static(size), static(length)
    step, unrolled = _vectors(k, width) * k.lanes, math.gcd(depth, _UNROLLED if machine.gpu else 2)
    if machine.workgroups and machine.workgroups.limits_steps:
        k.require(k.compare("slt", tokens * (2 * depth // unrolled + 4), 60000), "there are too many tokens")
    grid = [heads, math.ceil(width / step), tokens]
    head, part, first = unravel(k.distribute(grid[0] * grid[1] * tokens, work=depth * 16), grid)
    columns = [part * step + at for at in range(0, step, k.lanes)]
    left: Index | None = width - columns[0] if width % k.lanes else None

    def rows(carry: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
        """Each feature of the keys, and where its vectors lie in the matrix."""
        for start in k.range(0, depth, unrolled, carry):
            for row in (start + at for at in range(unrolled)):
                yield row, [(head * depth + row) * width + column for column in columns]

    for token, old, new, has_past in _steps(k, pages, first):
        number, own = token * heads + head, (token * shared + head // (heads // shared)) * depth
        decay, rate = ((each + number).read() for each in factors)

        def decayed(at: Value, old: Pointer = old, has_past: Value = has_past, decay: Value = decay) -> Value:
            return k.select(has_past, (old + at).load(left) * decay, 0)

        for row, places in rows(known := [k.lift(0)] * len(columns)):
            key = (keyed + (own + row)).read()
            known[:] = [k.fma(decayed(at), key, total) for at, total in zip(places, known, strict=True)]
        wanted = [(given + (number * width + column)).load(left) for column in columns]
        errors = [(value - guess) * rate for value, guess in zip(wanted, known, strict=True)]
        for row, places in rows(answers := [k.lift(0)] * len(columns)):
            key, query = (keyed + (own + row)).read(), (asking + (own + row)).read()
            for v, at in enumerate(places):
                (new + at).store(learned := k.fma(key, errors[v], decayed(at)), left)
                answers[v] = k.fma(learned, query, answers[v])
        for column, answer in zip(columns, answers, strict=True):
            (result + (number * width + column)).store(answer, left)
    return k
