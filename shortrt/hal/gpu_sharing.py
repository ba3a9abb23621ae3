"""CUDA's and HIP's memory, shared with another library in the same process.

That library queues its work on streams of its own, and IREE does not tell us its stream. So the host keeps the order:
an operation on shared memory starts once all streams are idle, and has ended when its call returns.
"""

import operator
from functools import partial
from typing import Any

from shortrt.errors import DeviceError
from shortrt.hal import capsules
from shortrt.hal.allocation import ALIGNMENT, Allocation, whole_words
from shortrt.hal.backend import DRIVERS, Backend
from shortrt.hal.device import backend_of
from shortrt.hal.runtime import FAILURES, reason

_DRIVER_NAMES = {driver.dlpack_type: name for name, driver in DRIVERS.items() if driver.dlpack_type}


def dlpack_device(device: Backend) -> tuple[int, int] | None:
    """DLPack's name for a device whose memory can be shared."""
    return (device.needs.dlpack_type, device.ordinal) if device.needs.dlpack_type else None


def _place_of(tensor: Any) -> tuple[int, int] | None:
    try:
        kind, ordinal = tensor.__dlpack_device__()
    except (AttributeError, BufferError, ValueError):  # it has no DLPack, or lies on no one device that DLPack knows
        return None
    return (int(kind), int(ordinal or 0)) if int(kind) in _DRIVER_NAMES else None


def lies_on(tensor: Any, device: Backend) -> bool:
    """Whether an object is another library's tensor on this GPU."""
    return bool(device.needs.dlpack_type) and _place_of(tensor) == dlpack_device(device)


def gpu_of(tensor: Any) -> Backend | None:
    """The GPU on which another library's tensor lies, if that is one of CUDA's or HIP's."""
    place = _place_of(tensor)
    return place and backend_of(f"{_DRIVER_NAMES[place[0]]}://{place[1]}")


def imported(device: Backend, owner: object, address: int, nbytes: int) -> tuple[Allocation, int]:
    """Another library's memory as an allocation, and the offset of `address` in it.

    The buffer starts at the aligned address below and ends on a whole word, as any other does. Both vendors allocate in
    larger units than those.
    """
    device.locks.check_usable()
    if device.enter:
        device.enter()
    offset = address % ALIGNMENT
    try:
        view = device.hal.from_dlpack_capsule(capsules.bytes_at(address - offset, whole_words(offset + nbytes)))
    except FAILURES as error:
        raise DeviceError(f"Cannot share another library's memory on {device}: {reason(error)}.") from None
    allocation = Allocation(device, view.get_buffer(), offset + nbytes, "shared GPU memory")
    allocation.owner, allocation.shared, allocation.has_other_streams = owner, True, True
    return allocation, offset


def export(allocation: Allocation) -> None:
    """Note that another library has the address of this memory, which is idle and locked."""
    device = allocation.device
    if allocation.has_other_streams:  # so the new library has to follow an earlier one
        device.wait_for_streams()
        return
    # That library lets go of it once its last kernel is queued, and `GpuPool` would hand it out again at once.
    steps = (*device.stream_waits.for_all, allocation.release)
    call: Any = operator.call
    allocation.release = partial(list, map(call, steps))
    allocation.shared = allocation.has_other_streams = True
