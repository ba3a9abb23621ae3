"""All the steps of a recurrent layer in one dispatch on a CPU. A dispatch for each would cost more than a small step.

The threads share each step. One claims a part before it computes it, and then waits only for parts that are claimed,
so it does no harm if they are not all running.
"""

from collections.abc import Sequence

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.arithmetic.activations import sigmoid
from shortrt.kernels.arithmetic.exponentials import tanh
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import choose, exchange, wait_for
from shortrt.kernels.language.values import Value, ceil_div, static
from shortrt.kernels.layers.panels import accumulate
from shortrt.kernels.targets.machine import Machine

_MOST_PARTS = 64
_LEAST_WORK = 4000  # multiplications of vectors in a part, which is several times what handing it over costs
_LINE = 16  # counters in a cache line


def _cell(given: list[Value], sums: list[Value], state: list[Value]) -> list[Value]:
    """The next state of an RNN, a GRU or an LSTM, which have one, three and four gates."""
    if len(sums) == 3:
        update, reset = (sigmoid(a + b) for a, b in zip(given[:2], sums[:2], strict=True))
        return [(1 - update) * tanh(given[2] + reset * sums[2]) + update * state[0]]
    *gates, candidate = (a + b for a, b in zip(given, sums, strict=True))
    if not gates:
        return [tanh(candidate)]
    enters, leaves, stays = map(sigmoid, gates)
    memory = stays * state[1] + enters * tanh(candidate)
    return [leaves * tanh(memory), memory]


def recurrent(
    machine: Machine, x: Tensor, initial: Tensor, lengths: Tensor, weights: Array, bias: Array, backward: Sequence[bool]
) -> Kernel:
    """Steps over x[time, batch, direction * gate * width], to which the state times weights[direction, gate, width,
    width] and bias[direction, gate, width] are added. `initial` is [part of the state, direction, batch, width].

    The result is [time + 2 * parts of the state, batch, direction, width]: the outputs, then the final state.
    """
    k, (directions, gates, width, _) = Kernel("recurrent", machine), weights.shape
    (inputs, (steps, batch, _)), (first, (kept, *_)), ends = k.input(x), k.input(initial), k.input(lengths).pointer
    # With one sequence, two vectors of each gate give enough sums to hide the time that an addition takes.
    vectors = 2 if batch == 1 else 1
    rows, across = 1 if batch == 1 else min((machine.registers - 1) // gates - 1, 6), vectors * k.lanes
    rows = min(rows, batch) if isinstance(batch, int) else rows
    panels = static(ceil_div(width, across))
    joined = np.pad(np.concatenate([weights, bias[..., None]], -1), [(0, 0), (0, 0), (0, -width % across), (0, 0)])
    packed = k.constant(joined.reshape(directions, gates, panels, across, -1).transpose(0, 2, 4, 1, 3))
    result, counters = k.output([steps + 2 * kept, batch, directions, width]), k.counters((_MOST_PARTS + 1) * _LINE)
    units, work = directions * panels, directions * panels * vectors * gates * width * batch
    parts = k.at_most(k.at_most(k.workers, min(units, _MOST_PARTS)), ceil_div(work, _LEAST_WORK))
    k.require(k.compare("sgt", steps, 0), "a recurrent layer is given no steps")
    me = k.distribute(parts, work=1 << 20)

    def compute(step: Value, unit: Value) -> None:
        direction, left = unit // panels, unit % panels * across
        turned = k.select(k.compare("eq", direction, 0), int(backward[0]), int(backward[-1]))
        time, panel = (
            k.select(k.compare("eq", turned, 0), step, steps - 1 - step),
            packed + unit * ((width + 1) * gates * across),
        )
        # Two copies of the state take turns, so that the last step writes the first.
        new, old = (steps + (steps - step + age) % 2 * kept for age in (1, 0))
        for top in k.range(0, batch, rows):
            own = [k.at_most(top + r, batch - 1) for r in range(rows)]
            before = [
                [
                    choose(
                        k.compare("eq", step, 0),
                        first + ((at * directions + direction) * batch + row) * width,
                        result + (((old + at) * batch + row) * directions + direction) * width,
                    )
                    for at in range(static(kept))
                ]
                for row in own
            ]
            sums = [(panel + (width * gates * across + i * k.lanes)).load() for i in range(gates * vectors)] * rows
            accumulate(k, sums, [each[0] for each in before], panel, width)
            for r, row in enumerate(own):
                active = k.compare("slt", k.integer(time), (ends + row).read())
                for v in range(vectors):
                    column, place = left + v * k.lanes, (time * batch + row) * directions + direction
                    count = width - column if width % across else None
                    given = [(inputs + ((place * gates + gate) * width + column)).load(count) for gate in range(gates)]
                    state = [(each + column).load(count) for each in before[r]]
                    after = _cell(given, sums[r * gates * vectors + v :: vectors][:gates], state)
                    (result + (place * width + column)).store(k.select(active, after[0], 0), count)
                    for at, pair in enumerate(zip(after, state, strict=True)):
                        home = (((new + at) * batch + row) * directions + direction) * width + column
                        (result + home).store(k.select(active, *pair), count)

    for step in k.range(0, steps):
        for turn in k.range(0, parts):
            part = (me + turn) % parts
            for _ in k.when(k.compare("sle", exchange(counters + (part + 1) * _LINE, "max", step + 1), step)):
                start, stop = part * units // parts, (part + 1) * units // parts
                for unit in k.range(start, stop):  # to and fro, so that the weights last read are still in the cache
                    compute(step, k.select(k.compare("eq", step % 2, 0), unit, start + stop - 1 - unit))
                exchange(counters, "add", 1)
        wait_for(counters, (step + 1) * parts)
    return k
