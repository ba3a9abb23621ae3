"""Rearranging arrays into blocked formats and back, on the device."""

from functools import lru_cache

import numpy as np

from shortrt.arrays.array import DeviceArray, fresh, wrap
from shortrt.errors import ArgumentError
from shortrt.hal.device import backend_of
from shortrt.layout import BlockedLayout, Layout
from shortrt.layout.blocked import boxes, logical_order, padded_blocks
from shortrt.layout.strided import IntsLike, as_shape

_format = lru_cache(maxsize=256)(BlockedLayout)


def pack(x: DeviceArray, tag: str) -> DeviceArray:
    """A new dense array that holds `x` in the format `tag`, padded with zeros. See `BlockedLayout` for the tags.

    >>> pack(zeros((2, 20, 5, 5), np.float32), "nChw16c").shape
    (2, 2, 5, 5, 16)
    """
    layout = _format(_checked(x, "pack").shape, tag)
    packed = fresh(backend_of(x.device), layout.physical_shape, x.dtype, "pack()")
    for block in padded_blocks(layout):
        _part(packed, packed._layout[block]).copy_from(np.zeros((), x.dtype))
    for plain, blocked in _pairs(layout, x._layout, packed._layout):
        _part(packed, blocked).copy_from(_part(x, plain))
    return packed


def unpack(x: DeviceArray, tag: str, shape: IntsLike) -> DeviceArray:
    """The inverse of `pack`: a new row-major array of `shape` from `x`, which is in the format `tag`.

    >>> unpack(zeros((2, 2, 5, 5, 16), np.float32), "nChw16c", (2, 20, 5, 5)).shape
    (2, 20, 5, 5)
    """
    layout = _format(as_shape(shape), tag)
    if _checked(x, "unpack").shape != layout.physical_shape:
        raise ArgumentError(
            f"unpack(): shape {layout.shape} in the format {tag!r} is stored as {layout.physical_shape}, "
            f"but got {x.shape}.\nPass the tag and the shape that it was packed with, or reshape it first."
        )
    unpacked = fresh(backend_of(x.device), layout.shape, x.dtype, "unpack()")
    for plain, blocked in _pairs(layout, unpacked._layout, x._layout):
        _part(unpacked, plain).copy_from(_part(x, blocked))
    return unpacked


def _checked(x: object, function: str) -> DeviceArray:
    if not isinstance(x, DeviceArray):
        raise ArgumentError(f"{function}() takes a DeviceArray, but got {type(x).__name__}. Use asarray() first.")
    return x


@lru_cache(maxsize=256)
def _pairs(layout: BlockedLayout, plain: Layout, packed: Layout) -> list[tuple[Layout, Layout]]:
    """The same elements in both arrays: one pair of layouts if every block is full, a few more if not."""
    digits = packed.transpose(logical_order(layout))
    return [(plain[logical].reshape(digits[physical].shape), digits[physical]) for logical, physical in boxes(layout)]


def _part(x: DeviceArray, layout: Layout) -> DeviceArray:
    """A view that, unlike the public ones, may split a byte of 4-bit elements."""
    return wrap(x._allocation, x._start, layout, x.dtype)
