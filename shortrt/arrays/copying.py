"""The copy engine: every copy, read, write and fill of a view goes through these three functions.

A contiguous view is one transfer. Memory that the host can address, and that the device is done with, is NumPy's
to move. The rest is planned, and `copying_routes` picks between transfers and a kernel.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from shortrt.arrays import copying_routes as routes
from shortrt.dtypes import BITS, Array, DType, pack_nibbles, unpack_nibbles
from shortrt.hal import copies
from shortrt.hal.spans import Span, overlaps, scratch, span
from shortrt.layout import Layout, extent, is_broadcast, make_layout
from shortrt.layout.plan import plan_copy

_BYTE = np.dtype(np.uint8)
# Reading this much and striding over it on the host is quicker than gathering on the device first.
_SHORT_READ = 1 << 16


class Region(NamedTuple):
    """The elements of a view. `layout` counts them from the start of `storage`, 4-bit ones two to a byte."""

    storage: Span
    layout: Layout
    dtype: DType


def copy(target: Region, source: Region) -> None:
    """Copy between regions of one shape and dtype. If they overlap, the source is read first, as in NumPy."""
    into, layout, dtype = target
    out_of, source_layout, _ = source
    if 0 in layout.shape:
        return
    if into._allocation.device is not out_of._allocation.device:
        write(target, read(_distinct(source)))
    elif BITS[dtype] == 4:
        _copy_nibbles(target, source)
    elif overlaps(into, out_of) and overlaps(_bytes_of(target), _bytes_of(source)):
        _copy_overlapping(target, source)
    elif layout.is_contiguous and source_layout.is_contiguous:
        width = dtype.itemsize
        run = layout.offset * width, source_layout.offset * width, prod(layout.shape) * width
        copies.copy_runs(into, out_of, [run])
    else:
        _check_writable(layout)
        width = dtype.itemsize
        plan, to, start = plan_copy(layout.shape, layout.strides, source_layout.strides, width)
        routes.run(plan, into, to + layout.offset * width, out_of, start + source_layout.offset * width)


def read(region: Region) -> Array:
    """The values, in a new C-ordered array."""
    storage, layout, dtype = region
    shape = layout.shape
    if 0 in shape:
        return np.empty(shape, dtype)
    if BITS[dtype] == 4:
        return _read_nibbles(region)
    if layout.is_contiguous:
        return np.ndarray(shape, dtype, copies.download(_run_of(region)))
    if storage.mappable:
        with copies.host_access(reads=[storage]):
            return _strided(copies.host_bytes(storage), layout, dtype).copy()
    low, high = extent(layout)
    if (high - low) * dtype.itemsize <= _SHORT_READ:
        return _strided(copies.download(_bytes_of(region)), layout, dtype, -low).copy()
    values = read(_gathered(_distinct(region)))
    return values if values.shape == shape else np.broadcast_to(values, shape).copy()


def write(region: Region, values: Array) -> None:
    """Store `values`, which have the region's dtype and broadcast to its shape. They may change once this returns."""
    storage, layout, dtype = region
    shape = layout.shape
    if 0 in shape:
        return
    if BITS[dtype] == 4:
        _write_nibbles(region, values)
    elif values.shape == shape and layout.is_contiguous:
        copies.upload(_run_of(region), values)
    elif values.size == 1 and layout.is_contiguous:
        copies.fill(_run_of(region), values.tobytes())
    else:
        _check_writable(layout)
        with copies.locked([], [storage]):
            if storage.mappable and copies.is_idle([], [storage]):
                _strided(copies.host_bytes(storage), layout, dtype)[...] = values
                return
            # Repeats are made on the device, so that each value is sent once.
            values = values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]
            staged = scratch(storage._allocation.device, values.nbytes)
            copies.upload(staged, values)
            copy(region, Region(staged, Layout(values.shape).broadcast_to(shape), dtype))


def _check_writable(layout: Layout) -> None:
    if is_broadcast(layout):
        raise ValueError(f"Cannot write to the broadcast view {layout}: its elements share memory. Call .copy() first.")


def _run_of(region: Region) -> Span:
    """The bytes of a contiguous region of whole-byte elements."""
    storage, layout, dtype = region
    nbytes = prod(layout.shape) * dtype.itemsize
    if nbytes == storage.nbytes:
        return storage
    return span(storage._allocation, storage.offset + layout.offset * dtype.itemsize, nbytes)


def _bytes_of(region: Region) -> Span:
    """From the lowest byte of a region to its highest."""
    low, high = extent(region.layout)
    bits = BITS[region.dtype]
    return region.storage.subspan(low * bits // 8, (high * bits + 7) // 8 - low * bits // 8)


def _strided(memory: Array, layout: Layout, dtype: DType, shift: int = 0) -> Array:
    width = dtype.itemsize
    return np.ndarray(layout.shape, dtype, memory, (layout.offset + shift) * width, [s * width for s in layout.strides])


def _distinct(region: Region) -> Region:
    """A region without the repeats that broadcasting made."""
    layout = region.layout
    shape = tuple([size if stride else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)])
    return region._replace(layout=make_layout(shape, layout.strides, layout.offset))


def _gathered(region: Region) -> Region:
    """A contiguous copy in a temporary."""
    layout = Layout(region.layout.shape)
    staged = Region(
        scratch(region.storage._allocation.device, layout.size * region.dtype.itemsize), layout, region.dtype
    )
    copy(staged, region)
    return staged


def _copy_overlapping(target: Region, source: Region) -> None:
    _check_writable(target.layout)
    with copies.locked([source.storage], [target.storage]):
        if target.layout == source.layout and target.storage == source.storage:
            copies.is_idle([], [target.storage])  # nothing moves, but a write that is not allowed still raises
            return
        staged = _gathered(_distinct(source))
        copy(target, staged._replace(layout=staged.layout.broadcast_to(target.layout.shape)))


def _paired(region: Region) -> Region | None:
    """4-bit elements as the bytes that hold them, if the last axis runs through whole bytes."""
    storage, layout, _ = region
    shape, strides, offset = layout.shape, layout.strides, layout.offset
    if not shape or strides[-1] != 1 or any(n % 2 for n in (shape[-1], offset, *strides[:-1])):
        return None
    halves = (*shape[:-1], shape[-1] // 2), (*(stride // 2 for stride in strides[:-1]), 1)
    return Region(storage, make_layout(*halves, offset // 2), _BYTE)


def _copy_nibbles(target: Region, source: Region) -> None:
    _check_writable(target.layout)
    plan, to, start = plan_copy(target.layout.shape, target.layout.strides, source.layout.strides, 1)
    to, start = to + target.layout.offset, start + source.layout.offset

    def part(size: int, skip: int) -> tuple[Region, Region]:
        shape = (*plan.shape, size)
        return (
            target._replace(layout=make_layout(shape, (*plan.target, 1), to + skip)),
            source._replace(layout=make_layout(shape, (*plan.source, 1), start + skip)),
        )

    odd = plan.run % 2
    into, out_of = map(_paired, part(plan.run - odd, 0))
    with copies.locked([source.storage], [target.storage]):
        if into is None or out_of is None or (odd and plan.shape):
            write(target, read(_distinct(source)))  # no transfer or kernel moves half a byte
        elif odd:
            last_target, last_source = part(1, plan.run - 1)
            last = read(last_source)
            copy(into, out_of)
            write(last_target, last)
        else:
            copy(into, out_of)


def _in_memory_order(layout: Layout) -> tuple[Layout, tuple[slice, ...], list[int]]:
    """A layout turned so that its strides descend and are positive, and the index and the axes that turn it."""
    flips = tuple([slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides])
    order = sorted(range(len(flips)), key=lambda axis: -abs(layout.strides[axis]))
    return layout[flips].transpose(order), flips, order


def _read_nibbles(region: Region) -> Array:
    distinct = _distinct(region).layout
    turned, flips, order = _in_memory_order(distinct)
    if pairs := _paired(region._replace(layout=turned.coalesce())):
        values = unpack_nibbles(read(pairs), turned.size, region.dtype).reshape(turned.shape)
        values = values.transpose(np.argsort(order))[flips]
    else:
        packed = copies.download(_bytes_of(region))
        unpacked = unpack_nibbles(packed, 2 * packed.size, region.dtype)
        values = _strided(unpacked, distinct, region.dtype, -(extent(distinct)[0] & -2))
    return np.broadcast_to(values, region.layout.shape).copy()


def _write_nibbles(region: Region, values: Array) -> None:
    storage, layout, dtype = region
    _check_writable(layout)
    turned, flips, order = _in_memory_order(layout)
    flat = turned.coalesce()
    pairs = _paired(region._replace(layout=flat))
    if flat.is_contiguous and flat.offset == 0 and (flat.size + 1) // 2 == storage._allocation.nbytes:
        pairs = Region(storage, Layout(storage.nbytes), _BYTE)  # with an odd count, the other half is padding
    if pairs and values.size == 1 and layout.size % 2 == 0:
        write(pairs, pack_nibbles(np.repeat(values, 2)))
    elif pairs:
        ordered = np.broadcast_to(values, layout.shape)[flips].transpose(order)
        write(pairs, pack_nibbles(ordered).reshape(pairs.layout.shape))
    else:
        window = _bytes_of(region)
        with copies.locked([], [window]):  # the other halves of these bytes must not change meanwhile
            unpacked = unpack_nibbles(copies.download(window), 2 * window.nbytes, dtype)
            _strided(unpacked, layout, dtype, -(extent(layout)[0] & -2))[...] = values
            copies.upload(window, pack_nibbles(unpacked))
