"""Rearranging arrays into blocked formats and back, on the device."""

from collections.abc import Iterator

import numpy as np

from shortrt.arrays.array import DeviceArray, fresh, wrap
from shortrt.errors import ArgumentError
from shortrt.layout import BlockedLayout, Layout
from shortrt.layout.blocked import boxes, logical_order, padded_blocks
from shortrt.layout.strided import IntsLike


def pack(x: DeviceArray, tag: str) -> DeviceArray:
    """A new dense array that holds `x` in the format `tag`, padded with zeros. See `BlockedLayout` for the tags.

    >>> pack(zeros((2, 20, 5, 5), np.float32), "nChw16c").shape
    (2, 2, 5, 5, 16)
    """
    layout = BlockedLayout(_checked(x, "pack").shape, tag)
    packed = fresh(x.device, layout.physical_shape, x.dtype, "pack()")
    for block in padded_blocks(layout):
        _part(packed, packed._layout[block]).copy_from(np.zeros((), x.dtype))
    for plain, blocked in _pairs(layout, x, packed):
        blocked.copy_from(plain)
    return packed


def unpack(x: DeviceArray, tag: str, shape: IntsLike) -> DeviceArray:
    """The inverse of `pack`: a new row-major array of `shape` from `x`, which is in the format `tag`.

    >>> unpack(zeros((2, 2, 5, 5, 16), np.float32), "nChw16c", (2, 20, 5, 5)).shape
    (2, 20, 5, 5)
    """
    layout = BlockedLayout(shape, tag)
    if _checked(x, "unpack").shape != layout.physical_shape:
        raise ArgumentError(
            f"unpack(): shape {layout.shape} in the format {tag!r} is stored as {layout.physical_shape}, "
            f"but got {x.shape}.\nPass the tag and the shape that it was packed with, or reshape it first."
        )
    unpacked = fresh(x.device, layout.shape, x.dtype, "unpack()")
    for plain, blocked in _pairs(layout, unpacked, x):
        plain.copy_from(blocked)
    return unpacked


def _checked(x: object, function: str) -> DeviceArray:
    if not isinstance(x, DeviceArray):
        raise ArgumentError(f"{function}() takes a DeviceArray, but got {type(x).__name__}. Use asarray() first.")
    return x


def _pairs(layout: BlockedLayout, plain: DeviceArray, packed: DeviceArray) -> Iterator[tuple[DeviceArray, DeviceArray]]:
    """Views of the same elements in both arrays: one pair if every block is full, a few more if not."""
    digits = packed._layout.transpose(logical_order(layout))
    for logical, physical in boxes(layout):
        box = digits[physical]
        yield _part(plain, plain._layout[logical].reshape(box.shape)), _part(packed, box)


def _part(x: DeviceArray, layout: Layout) -> DeviceArray:
    """A view that, unlike the public ones, may split a byte of 4-bit elements."""
    return wrap(x._allocation, x._start, layout, x._dtype)
