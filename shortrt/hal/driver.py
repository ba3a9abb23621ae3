"""What shortrt has to know of a driver. The defaults are the CPU's, and each GPU driver's file has its own."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import NamedTuple


class StreamWaits(NamedTuple):
    """Native calls, to be made in turn, that wait for other libraries' work. Each gives 0 or an error."""

    for_default: tuple[Callable[[], object], ...] = ()
    for_all: tuple[Callable[[], object], ...] = ()


class Driver:
    flags: Mapping[str, tuple[object, object]] = MappingProxyType({})  # IREE's, each with our value and its default
    recorder_flags: Mapping[str, tuple[object, object]] = MappingProxyType({})  # see `recorder_of`
    allocators: tuple[str, ...] = ()  # to put in front of the device's own, as for --device_allocator
    call_queue = -1  # the queues that work may go to, as a mask
    in_order = False  # each operation follows the one before, whatever they touch
    waits_on_host = False  # an operation is handed over only once those that it depends on have ended
    lost_by_empty_launch = False  # a kernel with no workgroups fails, and so does all later work
    can_profile = True
    # In DLPack: the type of a GPU whose memory can be shared, the number of its default stream, and those of none.
    dlpack_type, default_stream = 0, 0
    invalid_streams: tuple[int, ...] = ()

    def loading(self) -> AbstractContextManager[object]:
        """Around the creation of IREE's driver, which opens the vendor's library."""
        return nullcontext()

    def context_setter(self) -> Callable[[], object] | None:
        """Called by the thread that has just opened a device. Every thread calls the result before it uses it."""
        return None

    def stream_waits(self, ordinal: int, enter: Callable[[], object] | None) -> StreamWaits:
        """For the GPU that its vendor numbers so, and for what `context_setter` gave."""
        return StreamWaits()

    def capacity(self, report: Callable[[], str]) -> int | None:
        """The bytes of memory that a device has, if the driver must not be asked for more."""
        return None

    def workgroup(self, path: str) -> tuple[int, ...]:
        """The most threads and shared bytes of one, if the driver would not refuse a kernel that has more."""
        return ()

    def subgroup_size(self, report: Callable[[], str]) -> int | None:
        """The lanes that run in step on a device, if the driver does not refuse code for another number itself."""
        return None

    def visible_address(self) -> tuple[int, ...] | None:
        """The PCI domain, bus and device of the first GPU that the vendor's library shows to this process."""
        return None
