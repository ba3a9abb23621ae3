"""Channels-last images of any rank, as seen through a sliding window."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer, choose
from shortrt.kernels.language.values import Index, Value, static, unravel

WORTH_SKIPPING = 0.72  # a share of taps inside the image, below which a convolution tests for the others


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. `before` and `after` are the padding."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def reach(self, axis: int) -> int:
        return (self.sizes[axis] - 1) * self.dilations[axis] + 1

    def slack(self, axis: int, size: Index) -> Index:
        """How far the window can move along an axis of that size."""
        return size + (self.before[axis] + self.after[axis] - self.reach(axis))

    def positions(self, axis: int, size: Index) -> Index:
        return self.slack(axis, size) // self.strides[axis] + 1

    def positions_in(self, k: Kernel, sizes: Sequence[Index]) -> list[Index]:
        """Along each axis of an image, which the kernel refuses if it is too small."""
        for axis, size in enumerate(sizes):
            if isinstance(slack := self.slack(axis, size), Value):
                k.require(k.compare("sge", slack, 0), "an input is smaller than the window that slides over it")
        return [self.positions(axis, size) for axis, size in enumerate(sizes)]

    def share_inside(self, result: Sequence[int]) -> float:
        """Of all the taps for a result of these spatial sizes, those that do not fall on padding."""
        share = 1.0
        for axis, count in enumerate(result):
            starts = np.arange(count) * self.strides[axis]
            places = starts[:, None] + np.arange(self.sizes[axis]) * self.dilations[axis]
            share *= float(np.mean((self.before[axis] <= places) & (places <= places.max() - self.after[axis])))
        return share


class Channels(NamedTuple):
    """A run of the channels of an image."""

    tensor: Tensor
    start: int
    length: int


class Joined(NamedTuple):
    """An image whose channels are runs of those of others, so that a split or a concatenation needs no copy."""

    parts: tuple[Channels, ...]

    @property
    def element(self) -> str:
        return self.parts[0].tensor.element


class Segment(NamedTuple):
    """Some channels of every pixel."""

    pointer: Pointer
    pitch: Index  # from one pixel to the next

    def at(self, pixel: Index) -> Pointer:
        return self.pointer + pixel * self.pitch


class Image:
    """An input of shape [batch, *spatial, channels]. Outside it lies `fill`.

    Its channels are cut into `segments` of `depth`, each of which is a run of memory. A plain tensor has one.
    """

    def __init__(
        self, k: Kernel, x: Tensor | Joined, window: Window, fill: Tensor | float = 0.0, overhangs: bool = False
    ) -> None:
        """With `overhangs`, taps beyond the window's padding are read too."""
        self._k, self._window, self.element = k, window, x.element
        parts = x.parts if isinstance(x, Joined) else (Channels(x, 0, static(x.shape[-1])),)
        buffers = [k.input(part.tensor) for part in parts]
        batch, *self.sizes, _ = buffers[0].shape
        for other in buffers[1:]:
            k.require_equal(other.shape[:-1], [batch, *self.sizes])
        lengths = [part.length for part in parts]
        self.channels, self.depth = sum(lengths), math.gcd(*lengths)
        self.segments = self.channels // self.depth
        firsts = itertools.accumulate(lengths, initial=0)
        self._parts = list(zip(buffers, parts, firsts, strict=False))
        self.fill = None
        if overhangs or any(window.before + window.after):
            self.fill = k.input(fill).pointer if isinstance(fill, Tensor) else k.constant(np.full(self.depth, fill))
        self.positions: list[Index] = [batch, *window.positions_in(k, self.sizes)]  # the result's, less its channels

    def segment(self, number: Index = 0) -> Segment:
        k, channel = self._k, number * self.depth if self.segments > 1 else 0
        (buffer, part, _), *others = self._parts
        pointer, pitch = buffer.pointer + part.start, buffer.shape[-1]
        for buffer, part, first in others:
            is_reached = k.compare("sge", channel, first)
            pointer = choose(is_reached, buffer.pointer + (part.start - first), pointer)
            pitch = k.select(is_reached, buffer.shape[-1], pitch)
        return Segment(pointer + channel, pitch)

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

    def pixel(self, corner: Sequence[Value], tap: Sequence[Index], segment: Segment | None = None) -> Pointer:
        """A pointer to the channels under one tap of a window."""
        k, (first, *starts), segment = self._k, corner, segment or self.segment()
        inside, offset = k.compare("eq", 0, 0), k.lift(0, "index")
        for start, step, dilation, size in zip(starts, tap, self._window.dilations, self.sizes, strict=True):
            inside = inside & k.compare("ult", start + step * dilation, size)
            first, offset = first * size + start, offset * size + step * dilation
        # One term is the same for all taps and the other for all windows, so each is computed only once.
        pointer = segment.at(first) + offset * segment.pitch
        return pointer if self.fill is None else choose(inside, pointer, self.fill)
