"""Depthwise convolutions of bytes, in dot products, and their maximum pools.

The terms of a dot product lie in one word, but a channel's pixels lie far apart. So the bytes of up to four lines of
the image are interleaved, once for each pixel, and the words stay in registers while the window slides along the lines.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, ceil_div, product, unravel
from shortrt.kernels.layers.dots import Dot
from shortrt.kernels.layers.epilogue import Epilogue, Output
from shortrt.kernels.layers.image import Image, Window
from shortrt.kernels.targets.machine import Machine

_TERMS = 4
_MOST_WORDS = 16  # under a window
_RUN = 64  # results of a line in one item


def _reach(window: Window) -> int:
    return (window.sizes[-1] - 1) * window.dilations[-1] + 1


def suits(machine: Machine, window: Window, channels: int) -> bool:
    has, lines = machine.instructions, math.prod(window.sizes[:-1])
    fits = math.ceil(lines / _TERMS) * _reach(window) <= _MOST_WORDS
    return bool(has.dot_bytes or has.dot_signed) and lines > 1 and fits and channels >= machine.lanes


def _interleaved(k: Kernel, pixels: Sequence[Pointer]) -> Value:
    """A word for each channel. Its spare bytes repeat others, and meet weights of zero."""
    lines = [min(at, len(pixels) - 1) for at in range(_TERMS)]
    loaded = [pixel.get(k.lanes) for pixel in pixels]
    low, high = (k.shuffle(loaded[a], loaded[b], range(2 * k.lanes)) for a, b in (lines[:2], lines[2:]))
    return k.shuffle(low, high, [line * k.lanes + lane for lane in range(k.lanes) for line in lines])


class _Lines:
    """Those under one row of results. One that lies in the padding is a single pixel, with a step of zero."""

    def __init__(self, k: Kernel, image: Image, window: Window, corner: Sequence[Value]) -> None:
        self._k, self._image, self._window = k, image, window
        self._starts, self._steps = list[Pointer](), list[Value]()
        for line in itertools.product(*map(range, window.sizes[:-1])):
            inside = k.compare("eq", 0, 0)
            for start, tap, dilation, size in zip(corner[1:], line, window.dilations, image.sizes, strict=False):
                inside = inside & k.compare("ult", start + tap * dilation, size)
            self._starts.append(image.pixel([*corner, k.lift(0, "index")], (*line, 0)))
            self._steps.append(k.select(inside, image.channels, 0))
        self._outside = image.pixel([*corner, k.lift(-1, "index")], [0] * len(window.sizes))

    def words(self, place: Value, column: Value) -> list[Value]:
        """For each four lines, the words of a vector of channels at one place along them."""
        k, count = self._k, math.ceil(len(self._starts) / _TERMS)

        def inside() -> list[Value]:
            pixels = [start + column + place * step for start, step in zip(self._starts, self._steps, strict=True)]
            return [_interleaved(k, pixels[at * _TERMS : (at + 1) * _TERMS]) for at in range(count)]

        if not self._window.before[-1] and not self._window.after[-1]:
            return inside()
        is_inside = k.compare("ult", place, self._image.sizes[-1])
        return k.branch(is_inside, inside, lambda: [_interleaved(k, [self._outside + column])] * count)

    def prefetch(self, offset: Index) -> None:
        """Some of the lines that the next row of results adds. The hardware sees only steps from pixel to pixel."""
        pitch = self._image.sizes[-1] * self._image.channels
        for line in range(1, min(self._window.strides[-2], 2) + 1):
            (self._starts[-1] + line * pitch + offset).prefetch()


def depthwise(machine: Machine, x: Tensor, window: Window, weights: Array, epilogue: Epilogue, fill: Tensor) -> Kernel:
    """x[batch, *spatial, channels], padded with the pixel `fill`, convolved by i8 weights[*window, 1, channels]."""
    k = Kernel("depthwise", machine)
    image, dot, width = Image(k, x, window, fill), Dot(x.element, "i8"), window.sizes[-1]
    channels, (*outer, length) = image.channels, image.positions
    by_line = weights.reshape(-1, width, channels)
    by_group = np.pad(by_line, [(0, -len(by_line) % _TERMS), (0, 0), (0, 0)]).reshape(-1, _TERMS, width, channels)
    packed, groups = k.constant(np.moveaxis(by_group, 1, -1), "i8"), len(by_group)
    output, grid = Output(k, [*image.positions, channels], epilogue), [*outer, ceil_div(length, _RUN)]
    work = k.at_most(length, _RUN) * ((groups * width + 8) * channels // k.lanes)
    item = k.distribute(product(grid), work)

    *place, run = unravel(item, grid)
    left, stride, reach = run * _RUN, window.strides[-1], _reach(window)
    *corner, first = image.corner_at([*place, left])
    start, count = item // grid[-1] * length + left, k.at_most(length - left, _RUN)
    lines = _Lines(k, image, window, corner)
    for vector in k.range(0, channels, k.lanes):
        column = k.at_most(vector, channels - k.lanes)  # the last vector may overlap the one before it
        factors = [dot.load(packed + (column + at * channels) * _TERMS) for at in range(groups * width)]
        shared = max(reach - stride, 0)  # pixels that the next window covers too
        kept = [word for offset in range(shared) for word in lines.words(first + offset, column)]
        for i in k.range(0, count, carry=kept):
            lines.prefetch((left * channels + vector * count + i * k.lanes) * stride)
            new = (lines.words(first + i * stride + offset, column) for offset in range(shared, reach))
            words = [*kept, *itertools.chain(*new)]
            total = k.lift(0, "i32", k.lanes)
            for group, tap in itertools.product(range(groups), range(width)):
                under = words[tap * window.dilations[-1] * groups + group]
                total = dot.add(under, factors[group * width + tap], total)
            output.store(start + i, column, total)
            kept[:] = words[stride * groups :]
    return k


def maximum(machine: Machine, x: Tensor, window: Window, epilogue: Epilogue, fill: Tensor) -> Kernel:
    """A maximum pool of whole numbers, padded with the pixel `fill`. It has at least a vector of channels."""
    k = Kernel("max_pool", machine)
    image, taps = Image(k, x, window, fill), list(itertools.product(*map(range, window.sizes)))
    channels, output = image.channels, Output(k, [*image.positions, image.channels], epilogue)
    position = k.distribute(product(image.positions), (len(taps) + 8) * channels // k.lanes)
    corner = image.corner(position)
    pixels = [image.pixel(corner, tap) for tap in taps]
    larger, widened = ("arith.maxui", "extui") if x.element == "u8" else ("arith.maxsi", "extsi")
    for vector in k.range(0, channels, k.lanes):
        column = k.at_most(vector, channels - k.lanes)
        top = functools.reduce(functools.partial(k.apply, larger), [(pixel + column).get(k.lanes) for pixel in pixels])
        output.store(position, column, top.cast(widened, "i32"))
    return k
