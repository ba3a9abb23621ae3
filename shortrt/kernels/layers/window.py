"""The kernels that slide a window over each channel alone."""

import itertools
import math
from collections.abc import Mapping, Sequence

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.values import Value, ceil_div, product, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.image import Image, Window
from shortrt.kernels.targets.machine import Machine

_RUN, _MOST_TAPS_IN_A_RUN = 4, 49  # beyond which the code would take long to compile


def tap_offsets(window: Window, run: int) -> list[int]:
    """The pixels of a line that a run of neighbouring results reads."""
    stride, dilation = window.strides[-1], window.dilations[-1]
    return sorted({at * stride + tap * dilation for at in range(run) for tap in range(window.sizes[-1])})


def slide(
    window: Window, pixels: Mapping[int, Value], weights: Sequence[Value] | None, results: list[Value]
) -> list[Value]:
    """A run of results with one more line of its window: a weighted sum, or without weights a maximum."""
    k = results[0].code
    for tap in range(window.sizes[-1]):
        under = [pixels[at * window.strides[-1] + tap * window.dilations[-1]] for at in range(len(results))]
        if weights is None:
            results = [k.apply("arith.maximumf", *pair) for pair in zip(results, under, strict=True)]
        else:
            results = [k.fma(x, weights[tap], total) for x, total in zip(under, results, strict=True)]
    return results


def per_channel(
    machine: Machine, x: Tensor, window: Window, weights: Array | None, epilogue: Epilogue, fill: Tensor | float = 0.0
) -> Kernel:
    """A depthwise convolution with `weights` of shape [*window, channels], or without them a maximum pool."""
    k = Kernel("max_pool" if weights is None else "depthwise", machine)
    image = Image(k, x, window, fill=-math.inf if weights is None else fill)
    channels = image.channels
    ragged = channels % k.lanes != 0
    factors = None if weights is None else k.constant(weights)
    *outer, length = image.positions
    # Neighbours along the last axis share their weights and most of their pixels, so an item takes a run of them.
    run = _RUN if math.prod(window.sizes) <= _MOST_TAPS_IN_A_RUN and length != 1 else 1
    grid, work = [*outer, ceil_div(length, run)], run * math.prod(window.sizes) * channels // k.lanes * 3 + 1
    output, item = Output(k, [*image.positions, channels], epilogue), k.distribute(product(grid), work)

    *place, left = unravel(item, grid)
    left *= run
    start = item // grid[-1] * length + left
    *corner, first = image.corner_at([*place, left])
    stride, finished, offsets = window.strides[-1], k.stack(run * k.lanes), tap_offsets(window, run)
    # Without padding nothing stands in for the pixels past the edge, which the end of a short last run would read.
    places = [
        first + at if any(window.before + window.after) else k.at_most(first + at, image.sizes[-1] - 1)
        for at in offsets
    ]
    lines = itertools.product(*map(range, window.sizes[:-1]))
    pixels = [[image.pixel([*corner, at], (*line, 0)) for at in places] for line in lines]
    for column in k.range(0, channels, k.lanes):
        count = channels - column if ragged else None
        results = [k.lift(-math.inf if factors is None else 0)] * run
        for line, pointers in enumerate(pixels):
            taps = {at: (pointer + column).floats(count) for at, pointer in zip(offsets, pointers, strict=True)}
            # The hardware loses track of so many streams. Only the last lines are new to this row of results.
            for pointer in pointers[-run * stride :] if len(pixels) - line <= window.strides[0] else ():
                (pointer + column + 2 * run * stride * channels).prefetch()
            own = range(line * window.sizes[-1], (line + 1) * window.sizes[-1])
            loaded = None if factors is None else [(factors + column + tap * channels).load(count) for tap in own]
            results = slide(window, taps, loaded, results)
        for at, result in enumerate(results):
            (finished + at * k.lanes).store(result)
        for i in k.range(0, k.at_most(run, length - left)):
            output.store(start + i, column, (finished + i * k.lanes).load(), count)
    return k
