"""A block of device memory and its barriers."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import DeviceError
from shortrt.hal import capsules
from shortrt.hal.backend import Backend
from shortrt.hal.events import Guarded
from shortrt.hal.recycling import LARGEST, SMALLEST, Recycler
from shortrt.hal.runtime import FAILURES, BufferView, reason, rt

# Compiled kernels assume this of every argument, and crash on the CPU without it.
ALIGNMENT = 64

DEVICE_MEMORY = int(rt.MemoryType.DEVICE_LOCAL)
HOST_MEMORY = int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE)
# Without this, a GPU's driver may hand out write-combined memory, which is very slow to read.
_CACHED = int(rt.MemoryType.HOST_CACHED)
USAGE = int(rt.BufferUsage.DEFAULT)
MAPPED_USAGE = USAGE | int(rt.BufferUsage.MAPPING) | int(rt.BufferUsage.MAPPING_PERSISTENT)

_HUGE_PAGES_FROM = 4 << 20
_RAM = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if hasattr(os, "sysconf") else sys.maxsize


class Allocation(Guarded):
    """One HAL buffer. Every view of it orders itself by its barriers."""

    owner: object = None  # whatever owns imported memory
    marked = False  # see `mark_as_argument`
    is_host = False
    is_own = False  # a result that is known to be no argument, constant or other result
    view: Any = None  # a reference to a buffer view of all of it, from which `buffer` is taken on first use
    # A small result starts as an ndarray, which never changes, and gets a buffer only once something else than a copy
    # of that is asked for. `layout` is that of the result itself.
    values: Array | None = None
    layout: object = None
    _bytes: Array | None = None
    release: Callable[[], object] = int  # until it is counted

    def __init__(self, device: Backend, buffer: Any, nbytes: int, origin: str) -> None:
        self.device = device
        self.buffer = buffer
        self.nbytes = nbytes
        self.origin = origin
        self.release = device.account(nbytes)

    # What runs as it goes is all in C. Python would drop a Ctrl-C that came during a method of this name.
    __del__ = property(attrgetter("release"))

    @cached_property
    def buffer(self) -> Any:
        if self.view is not None:
            return self.view.deref(BufferView).get_buffer()
        if (values := self.values) is not None:
            # Threads that meet here agree on one buffer, and none of them has it before `values` is gone.
            vars(self).setdefault("_filled", filled_buffer(self.device, values)[1])
            self.values = None
        return vars(self)["_filled"]

    @property
    def mappable(self) -> bool:
        return self.is_host or self.device.is_cpu

    def host_bytes(self) -> Array:
        """The memory itself, as uint8. It stays valid for as long as the array lives."""
        if self._bytes is None:
            self._bytes = np.frombuffer(self.host_view(), np.uint8) if self.nbytes else np.empty(0, np.uint8)
        return self._bytes

    def host_view(self) -> memoryview:
        """The same as a memoryview, which is quicker to make. The allocation must not be empty."""
        if self._bytes is not None:
            return self._bytes.data
        try:
            return memoryview((self.buffer if self.view is None else self.view.deref(BufferView)).map())
        except FAILURES as error:
            raise DeviceError(f"Cannot map the memory of {self.origin}: {reason(error)}.") from None

    def address(self) -> int:
        """On the host if that can map it, and else on a GPU of CUDA's or HIP's."""
        return int(self.host_bytes().__array_interface__["data"][0]) if self.mappable else self._gpu_address

    @cached_property
    def _gpu_address(self) -> int:
        view = BufferView(self.buffer, (0,), rt.HalElementType.UINT_8)
        capsule = self.device.hal.create_dlpack_capsule(view, self.device.needs.dlpack_type, self.device.ordinal)
        return int(capsules.tensor_in(capsule).data or 0)

    def wait_for_memory(self, nbytes: int) -> None:
        """Wait until a command on `nbytes` of this can be recorded.

        A queued call's result gets its memory when the call starts to run. Until then local-task takes the
        whole of it, but no subspan, and each of several results is a subspan of one buffer.
        """
        if not self.uncommitted or self.writer is None:
            return
        if nbytes == self.nbytes and f"(at offset 0 into {nbytes})" in repr(self.buffer):
            return
        while self.uncommitted and (writer := self.writer):
            try:
                self.buffer.map()
                self.uncommitted = False
            except FAILURES:
                if writer.poll(100_000):
                    writer.check()

    def mark_as_argument(self) -> None:
        """Make `is_marked` true of every buffer in this allocation. The HAL offers no other way to relate two."""
        if not self.marked:
            self.marked = True
            self.device.call_hal("buffer.allocation.preserve", self.buffer)


def filled_buffer(device: Backend, data: Array) -> tuple[Array, Any]:
    """A copy on a CPU device, which is not counted: its memory and its buffer."""
    buffer = device.allocator.allocate_buffer(DEVICE_MEMORY, USAGE, data.nbytes)
    host = np.ndarray(data.shape, data.dtype, buffer.map())
    host[...] = data
    return host, buffer


def is_marked(device: Backend, buffer: Any) -> bool:
    return not device.call_hal("buffer.allocation.is_terminal", buffer).get_variant(0)


def whole_words(nbytes: int) -> int:
    """The length of a buffer on a GPU, whose kernels bind whole words, and nothing that is empty."""
    return max(4, nbytes + -nbytes % 4)


def allocate(device: Backend, nbytes: int, origin: str, host: bool = False, room: int = 0) -> Allocation:
    """New, uninitialised memory.

    With `room`, the buffer has that many bytes, of which only `nbytes` count as live.
    """
    device.locks.check_usable()
    padded = room or (max(nbytes, 1) if device.is_cpu else whole_words(nbytes))
    # The system would grant more than it has, and kill the process once that is touched.
    if padded > (_RAM if host or device.is_cpu else _capacity(device)):
        raise DeviceError(f"Cannot allocate {room or nbytes:,} bytes on {device}: that is more memory than it has.")
    if device.enter:
        device.enter()
    kind = (_host_memory(device), MAPPED_USAGE) if host else (DEVICE_MEMORY, USAGE)
    recycled = device.is_cpu and not host and SMALLEST <= padded <= LARGEST
    try:
        buffer = (_recycler(os.getpid()) if recycled else device.allocator).allocate_buffer(*kind, padded)
    except FAILURES as error:
        raise DeviceError(f"Cannot allocate {room or nbytes:,} bytes on {device}: {reason(error)}.") from None
    allocation = Allocation(device, buffer, nbytes, origin)
    if host:
        allocation.is_host = True
    if padded >= _HUGE_PAGES_FROM and device.is_cpu:
        advise_huge_pages(np.frombuffer(buffer.map(), np.uint8).ctypes.data, padded)
    return allocation


@cache
def _capacity(device: Backend) -> int:
    return device.needs.capacity(device.report) or sys.maxsize


@cache
def _host_memory(device: Backend) -> int:
    """Cached host memory, unless the device has none that is also coherent, which Vulkan permits."""
    try:
        device.allocator.allocate_buffer(HOST_MEMORY | _CACHED, MAPPED_USAGE, 4)
    except FAILURES:
        return HOST_MEMORY
    return HOST_MEMORY | _CACHED


@cache
def _recycler(process: int) -> Recycler:
    return Recycler()


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Faulting in 4 KiB pages takes several times as long as filling them. NumPy gives the same advice."""
    if sys.platform == "linux":
        skip = -address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(nbytes - skip), mmap.MADV_HUGEPAGE)


def share(device: Backend, owner: Array, address: int, nbytes: int) -> tuple[Allocation, int]:
    """Host memory as an allocation on a CPU device, and the offset of `address` in it.

    The buffer starts at the aligned address below, so offsets tell the true alignment, as in any other allocation.
    """
    device.locks.check_usable()
    offset = address % ALIGNMENT
    window: Any = (ctypes.c_char * (offset + nbytes)).from_address(address - offset)
    window.owner = owner
    buffer = device.allocator.import_host_allocation(window, HOST_MEMORY, MAPPED_USAGE)
    allocation = Allocation(device, buffer, offset + nbytes, "shared host memory")
    allocation.owner, allocation.shared, allocation.read_only = owner, True, not owner.flags.writeable
    allocation._bytes = np.frombuffer(window, np.uint8)
    return allocation, offset
