"""A convolution as a product whose rows are gathered on the fly."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, product, unravel
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.image import Image, Joined, Window
from shortrt.kernels.layers.panels import Factor, Panels, Repacked, Row
from shortrt.kernels.layers.product import Tiles, multiply, packed_factor
from shortrt.kernels.targets.machine import Machine


class Patches:
    """What the windows of an image cover, as the rows of a product. A row is in pieces, each a run of memory."""

    def __init__(self, k: Kernel, x: Tensor | Joined, window: Window, depth: int, fill: Tensor | float = 0.0) -> None:
        """`depth` is a group's channels."""
        self._k, self.image = k, Image(k, x, window, fill)
        self.groups, self._taps = self.image.channels // depth, window.sizes
        is_padded = any(window.before + window.after)
        self._is_pointwise = {*window.sizes, *window.strides} == {1} and not is_padded
        if self.groups == 1 and window.dilations[-1] == 1 and not is_padded and isinstance(x, Tensor):
            self._taps = (*window.sizes[:-1], 1)  # the taps along the last axis are one run of memory
        self.pieces = math.prod(self._taps) * self.image.segments

    def grouped(self, weights: Array) -> Array:
        """From [*window, a group's channels, columns] to [groups, pieces, depth, columns]."""
        return np.moveaxis(weights.reshape(self.pieces, -1, self.groups, weights.shape[-1] // self.groups), 2, 0)

    def locate(self, rows: Sequence[Value]) -> Sequence[Row]:
        if self._is_pointwise:
            return [partial(self._pointwise, row) for row in rows]
        return [partial(self._piece, corner) for corner in self.image.corners(rows)]

    def along(self, outer: Sequence[Value], places: Sequence[Value]) -> Sequence[Row]:
        """The same for places on one line of the result, which takes no division."""
        return [partial(self._piece, self.image.corner_at([*outer, place])) for place in places]

    def _pointwise(self, row: Value, piece: Index) -> Pointer:
        return self.image.segment(piece).at(row)

    def _piece(self, corner: Sequence[Value], piece: Index) -> Pointer:
        *tap, segment = unravel(self._k.lift(piece, "index"), [*self._taps, self.image.segments])
        return self.image.pixel(corner, tap, self.image.segment(segment))


def convolution(
    machine: Machine,
    x: Tensor | Joined,
    window: Window,
    weights: Array | Repacked,
    epilogue: Epilogue,
    fill: Tensor | float = 0.0,
    skips: bool = False,
) -> Kernel:
    """x[batch, *spatial, channels], padded with `fill`, convolved by weights[*window, a group's channels, columns].

    With `skips`, taps that fall on the padding may be left out, which is right for zeros and finite weights.
    """
    k = Kernel("convolution", machine)
    patches = Patches(k, x, window, weights.shape[-2], fill)
    image, rows = patches.image, product(patches.image.positions)
    if isinstance(weights, Repacked):
        shape = (1, patches.pieces, math.prod(weights.shape[:-1]) // patches.pieces, weights.shape[-1])
        factor: Factor = Panels(k, weights._replace(shape=shape), "f32", rows)
    else:
        factor = packed_factor(k, patches.grouped(weights), "f32", rows, x.element, may_pair=not skips)
    if skips and isinstance(factor, Panels):
        factor.zeros = image.fill
    return multiply(k, [Tiles(k, image.positions, {epilogue.source: factor}, epilogue)], patches.locate)
