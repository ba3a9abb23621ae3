"""A convolution and the depthwise one after it, as one kernel. The wide image between them never leaves the cache.

Neither mixes the channels of its result, so a worker takes one panel of them down the image, and keeps only the lines
that the depthwise window still needs. Those have their padding in place, and every tap lies at a constant distance.
"""

import math
from typing import NamedTuple

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, unravel
from shortrt.kernels.layers.convolution import Patches
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.image import Joined, Window
from shortrt.kernels.layers.panels import Panels, Place
from shortrt.kernels.layers.product import dot_for
from shortrt.kernels.layers.window import slide, tap_offsets
from shortrt.kernels.targets.machine import Machine
from shortrt.kernels.weights.packing import into_panels

_FEW_BYTES, _SHARERS = 64 << 10, 12  # Of more weights, this many lines each fetch a part of the next panel.
_LINES_IN_A_RUN = 48  # of a worker, for which it pays to compute the first window's lines once more


class Stage(NamedTuple):
    window: Window
    weights: Array
    epilogue: Epilogue


def expansion(machine: Machine, x: Tensor | Joined, first: Stage, second: Stage) -> Kernel:
    """x[batch, height, width, channels] by weights [*window, channels, columns], and then by [*window, 1, columns].

    The first epilogue may name no tensors.
    """
    k = Kernel("convolution_and_depthwise", machine)
    patches, window, columns = (
        Patches(k, x, first.window, first.weights.shape[-2]),
        second.window,
        first.weights.shape[-1],
    )
    batch, height, width = patches.image.positions
    down, across = window.positions_in(k, [height, width])
    # A line of unknown length may be short, so it gets the lowest tile that has enough sums.
    likely = width if isinstance(width, int) else 4 if columns >= 3 * k.lanes else 8
    factor = Panels(k, patches.grouped(first.weights), "f32", likely, dot_for(x.element, first.weights))
    sharers = _SHARERS if factor.nbytes > _FEW_BYTES else 0
    channels = {name: k.constant(row) for name, row in first.epilogue.channels.items()}
    span, taps, panels = factor.width, math.prod(window.sizes), math.ceil(columns / factor.width)
    filters = k.constant(into_panels(second.weights.reshape(taps, columns), span))
    output = Output(k, [batch, down, across, columns], second.epilogue)

    # A run of results shares its weights and most of its pixels. Seven divides the sides of the usual images.
    run = 4 if machine.registers < 32 else 7 if isinstance(across, int) and across % 7 == 0 else 8
    run = min(run, across) if isinstance(across, int) else run
    reach, stride = window.reach(0), window.strides[0]
    slack = max(run * window.strides[1] + window.after[1], factor.rows)  # pixels that a line's last run may read
    line = (width + (window.before[1] + slack) | 1) * span  # An odd length keeps the lines in different cache sets.
    grid = [batch, panels, down]
    work = ceil_div(width, factor.rows) * factor.work * stride + across * taps * span // k.lanes
    tasks = k.at_least(product(grid) // (k.workers * _LINES_IN_A_RUN), 1)
    image, panel, y = unravel(item := k.distribute(product(grid), work, tasks=tasks), grid)
    lines, sums = k.scratch(line * reach), k.stack(run * k.lanes)
    left = panel * span

    def vectors() -> list[tuple[int, "Index | None"]]:
        """The offsets in a pixel of the panel, with how many of the channels from there on exist."""
        return [(at, columns - left - at if columns % span else None) for at in range(0, span, k.lanes)]

    def clear(start: Pointer, pixels: Index) -> None:
        for at in k.range(0, pixels * span, k.lanes):
            (start + at).store(k.lift(0))

    def expand(number: Value) -> None:
        """Compute a line, which is counted from the top of the padding."""
        start, row = lines + number % reach * line, number - window.before[0]
        inside = k.select(k.compare("ult", row, height), width, 0)
        loaded = [{name: (row + (left + at)).load(count) for name, row in channels.items()} for at, count in vectors()]
        for top in k.range(0, inside, factor.rows):
            found = patches.along([image, row], [k.at_most(top + r, width - 1) for r in range(factor.rows)])
            finished = factor.multiply(Place(found, k.lift(0, "index"), panel, panel + 1, number, sharers, top))
            for r in range(factor.rows) if first.epilogue.is_brief(k) else k.range(0, factor.rows):
                for (at, _), own in zip(vectors(), loaded, strict=True):
                    result = first.epilogue.evaluate(k, finished(r, at), own)
                    (start + ((top + r + window.before[1]) * span + at)).store(result)
        clear(start, window.before[1])
        clear(start + (inside + window.before[1]) * span, width + slack - inside)

    is_fresh = k.compare("eq", y, 0) | k.compare("eq", item, k.first_item)
    for number in k.range(y * stride + k.select(is_fresh, 0, max(reach - stride, 0)), y * stride + reach):
        expand(number)

    is_unrolled = second.epilogue.is_brief(k)
    starts = [lines + (y * stride + tap * window.dilations[0]) % reach * line for tap in range(window.sizes[0])]
    for start in k.range(0, across, run):
        position = (image * down + y) * across + start
        for r in range(run):
            for ahead in range(0, span, output.line):
                output.prefetch(position + (r + run), left + ahead)
        for at in k.range(0, k.at_most(span, columns - left) if columns % span else span, k.lanes):
            results, corner = [k.lift(0)] * run, start * (window.strides[1] * span) + at
            for down_tap, each in enumerate(starts):
                pixels = {offset: (each + corner + offset * span).load() for offset in tap_offsets(window, run)}
                weights = filters + (panel * (taps * span) + at + down_tap * window.sizes[1] * span)
                results = slide(
                    window, pixels, [(weights + tap * span).load() for tap in range(window.sizes[1])], results
                )
            count = columns - left - at if columns % k.lanes else None
            if is_unrolled:
                for r, result in enumerate(results):
                    for _ in [0] if across % run == 0 or r == 0 else k.when(k.compare("slt", start + r, across)):
                        output.store(position + r, left + at, result, count)
                continue
            for r, result in enumerate(results):
                (sums + r * k.lanes).store(result)
            for step in k.range(0, k.at_most(run, across - start)):
                output.store(position + step, left + at, (sums + step * k.lanes).load(), count)
    return k
