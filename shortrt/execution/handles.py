"""The HAL objects through which a call sees an array. Each array keeps its own, so they are made once."""

from typing import Any

from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import BITS
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.spans import buffer_view
from shortrt.hal.storage import Storage


def is_direct(array: DeviceArray) -> bool:
    """Whether kernels can work on the array's own memory."""
    layout = array._layout
    return layout.is_contiguous and not (array._start * 8 + layout.offset * BITS[array.dtype]) % (ALIGNMENT * 8)


def exact_storage(array: DeviceArray) -> Storage:
    """Just the bytes of a contiguous array."""
    storage, nbytes = array.storage, array.nbytes
    return storage if storage.nbytes == nbytes else storage.subspan(0, nbytes)


def view_ref(array: DeviceArray) -> Any:
    """The buffer view of a direct array, made once."""
    if array._type is None:
        array._ref = buffer_view(exact_storage(array), array._layout.shape, array.dtype).ref
        array._type = True
    return array._ref
