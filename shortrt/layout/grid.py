"""Cutting a shape into tiles of one size, with halos."""

from math import prod
from typing import NamedTuple

from shortrt.layout.strided import Ints, IntsLike, as_ints


class Cell(NamedTuple):
    coord: Ints
    valid: Ints
    # The part of the window that lies in the array: as an index into the array, and as one into the window.
    in_array: tuple[slice, ...]
    in_window: tuple[slice, ...]


class Grid:
    """The tiles over the leading axes of `shape`, numbered in row-major order."""

    def __init__(self, shape: Ints, tile: IntsLike, halo: IntsLike) -> None:
        self.shape, self.tile, self.halo = shape, as_ints(tile, "tile"), as_ints(halo, "halo")
        if len(self.tile) > len(shape) or min(self.tile, default=1) < 1:
            raise ValueError(f"tile must be at most {len(shape)} positive sizes for shape {shape}, but got {tile}.")
        if not hasattr(halo, "__iter__"):
            self.halo *= len(self.tile)
        if len(self.halo) != len(self.tile) or min(self.halo, default=0) < 0:
            raise ValueError(f"halo must be one width or {len(self.tile)}, none negative, but got {halo}.")
        self.counts = tuple(-(-length // size) for length, size in zip(shape, self.tile, strict=False))
        self.size = prod(self.counts)
        self.window = (*(size + 2 * h for size, h in zip(self.tile, self.halo, strict=True)), *shape[len(self.tile) :])

    def cell(self, number: int) -> Cell:
        coord, valid, in_array, in_window = [], [], [], []
        for axis, (size, halo) in enumerate(zip(self.tile, self.halo, strict=True)):
            length = self.shape[axis]
            first = number // prod(self.counts[axis + 1 :]) % self.counts[axis] * size
            low, high = max(first - halo, 0), min(first + size + halo, length)
            coord.append(first)
            valid.append(min(size, length - first))
            in_array.append(slice(low, high))
            in_window.append(slice(low - first + halo, high - first + halo))
        return Cell(tuple(coord), tuple(valid), tuple(in_array), tuple(in_window))
