"""Sliding windows over channels-last images of any rank, and the kernels that treat each channel alone."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.epilogue import Epilogue, Output
from shortrt.kernels.kernel import Kernel, Tensor
from shortrt.kernels.language import Index, Value, product, unravel
from shortrt.kernels.machine import Machine
from shortrt.kernels.pointers import Pointer, choose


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


class Image:
    """An input of shape [batch, *spatial, channels], as seen through a window. Outside it lies `fill`."""

    def __init__(self, k: Kernel, x: Tensor, window: Window, fill: Tensor | float = 0.0) -> None:
        self._k, self._window = k, window
        self._pointer, (batch, *self.sizes, channels) = k.input(x)
        assert isinstance(channels, int)
        self.channels = channels
        self._fill = None
        if any(window.before + window.after):
            self._fill = k.input(fill).pointer if isinstance(fill, Tensor) else k.constant(np.full(channels, fill))
        self.positions: list[Index] = [batch]  # the result's shape, less its channels
        for axis, size in enumerate(self.sizes):
            if isinstance(slack := window.slack(axis, size), Value):
                k.require(k.compare("sge", slack, 0), "an input is smaller than the window that slides over it")
            self.positions.append(window.positions(axis, size))

    def corner(self, position: Value) -> list[Value]:
        """The batch index and first coordinates of the window at a position, counted in row-major order."""
        batch, *coordinates = unravel(position, self.positions)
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
        pointer = self._pointer + index * self.channels
        return pointer if self._fill is None else choose(inside, pointer, self._fill)


def per_channel(
    machine: Machine, x: Tensor, window: Window, weights: Array | None, epilogue: Epilogue, fill: Tensor | float = 0.0
) -> Kernel:
    """A depthwise convolution with `weights` of shape [*window, channels], or without them a maximum pool."""
    k = Kernel("max_pool" if weights is None else "depthwise", machine)
    image = Image(k, x, window, fill=-math.inf if weights is None else fill)
    channels = image.channels
    ragged = channels % k.lanes != 0
    factors = None if weights is None else k.constant(weights)
    work = math.prod(window.sizes) * channels // k.lanes * 4 + 1
    output, item = Output(k, [*image.positions, channels], epilogue), k.distribute(product(image.positions), work)

    corner = image.corner(item)
    pixels = [image.pixel(corner, tap) for tap in itertools.product(*map(range, window.sizes))]
    for column in k.range(0, channels, k.lanes):
        count = channels - column if ragged else None
        taps = [(pixel + column).floats(count) for pixel in pixels]
        if factors is None:
            result = taps[0]
            for tap in taps[1:]:
                result = k.apply("arith.maximumf", result, tap)
        else:
            result = k.lift(0)
            for i, tap in enumerate(taps):
                result = k.fma(tap, (factors + (column + i * channels)).load(count), result)
        output.store(item, column, result, count)
    return k
