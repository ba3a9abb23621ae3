"""Sliding windows over channels-last images of any rank, and the kernels that treat each channel alone."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer, choose
from shortrt.kernels.language.values import Index, Value, ceil_div, product, unravel
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.targets.machine import Machine

WORTH_SKIPPING = 0.72  # a share of taps inside the image, below which a convolution tests for the others
_RUN, _MOST_TAPS_IN_A_RUN = 4, 49  # beyond which the code would take long to compile


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. `before` and `after` are the padding."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def slack(self, axis: int, size: Index) -> Index:
        """How far the window can move along an axis of that size."""
        reach = (self.sizes[axis] - 1) * self.dilations[axis] + 1
        return size + (self.before[axis] + self.after[axis] - reach)

    def positions(self, axis: int, size: Index) -> Index:
        return self.slack(axis, size) // self.strides[axis] + 1

    def share_inside(self, result: Sequence[int]) -> float:
        """Of all the taps for a result of these spatial sizes, those that do not fall on padding."""
        share = 1.0
        for axis, count in enumerate(result):
            starts = np.arange(count) * self.strides[axis]
            places = starts[:, None] + np.arange(self.sizes[axis]) * self.dilations[axis]
            share *= float(np.mean((self.before[axis] <= places) & (places <= places.max() - self.after[axis])))
        return share


class Image:
    """An input of shape [batch, *spatial, channels], as seen through a window. Outside it lies `fill`."""

    def __init__(
        self, k: Kernel, x: Tensor, window: Window, fill: Tensor | float = 0.0, overhangs: bool = False
    ) -> None:
        """With `overhangs`, taps beyond the window's padding are read too."""
        self._k, self._window = k, window
        self.pointer, (batch, *self.sizes, channels) = k.input(x)
        assert isinstance(channels, int)
        self.channels = channels
        self.fill = None
        if overhangs or any(window.before + window.after):
            self.fill = k.input(fill).pointer if isinstance(fill, Tensor) else k.constant(np.full(channels, fill))
        self.positions: list[Index] = [batch]  # the result's shape, less its channels
        for axis, size in enumerate(self.sizes):
            if isinstance(slack := window.slack(axis, size), Value):
                k.require(k.compare("sge", slack, 0), "an input is smaller than the window that slides over it")
            self.positions.append(window.positions(axis, size))

    def corner(self, position: Value) -> list[Value]:
        """The batch index and first coordinates of the window at a position, counted in row-major order."""
        return self.corner_at(unravel(position, self.positions))

    def corners(self, positions: Sequence[Value]) -> list[list[Value]]:
        """The same for positions of which each equals the last or follows it. Counting on is faster than dividing."""
        k, places = self._k, [unravel(positions[0], self.positions)]
        for last, position in itertools.pairwise(positions):
            place, carry = list(places[-1]), position - last
            for axis in range(len(place) - 1, 0, -1):
                wraps = k.compare("eq", moved := place[axis] + carry, self.positions[axis])
                place[axis], carry = k.select(wraps, 0, moved), k.select(wraps, 1, 0)
            places.append([place[0] + carry, *place[1:]])
        return list(map(self.corner_at, places))

    def corner_at(self, place: Sequence[Value]) -> list[Value]:
        batch, *coordinates = place
        steps = zip(coordinates, self._window.strides, self._window.before, strict=True)
        return [batch, *(coordinate * stride - before for coordinate, stride, before in steps)]

    def pixel(self, corner: Sequence[Value], tap: Sequence[Index]) -> Pointer:
        """A pointer to the channels under one tap of a window."""
        k, (index, *starts) = self._k, corner
        inside = k.compare("eq", 0, 0)
        for start, step, dilation, size in zip(starts, tap, self._window.dilations, self.sizes, strict=True):
            coordinate = start + step * dilation
            inside = inside & k.compare("ult", coordinate, size)
            index = index * size + coordinate
        pointer = self.pointer + index * self.channels
        return pointer if self.fill is None else choose(inside, pointer, self.fill)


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
    stride, dilation, finished = window.strides[-1], window.dilations[-1], k.stack(run * k.lanes)
    offsets = sorted({at * stride + tap * dilation for at in range(run) for tap in range(window.sizes[-1])})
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
            for tap in range(window.sizes[-1]):
                under = [taps[at * stride + tap * dilation] for at in range(run)]
                if factors is None:
                    results = [k.apply("arith.maximumf", *pair) for pair in zip(results, under, strict=True)]
                else:
                    factor = (factors + column + (line * window.sizes[-1] + tap) * channels).load(count)
                    results = [k.fma(x, factor, total) for x, total in zip(under, results, strict=True)]
        for at, result in enumerate(results):
            (finished + at * k.lanes).store(result)
        for i in k.range(0, k.at_most(run, length - left)):
            output.store(start + i, column, (finished + i * k.lanes).load(), count)
    return k
