"""The HAL objects through which a call sees an array. Each array keeps its own, so they are made once."""

from typing import Any

from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import BITS
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.spans import buffer_view
from shortrt.hal.storage import Storage


def is_direct(array: DeviceArray, alignment: int = ALIGNMENT) -> bool:
    """Whether kernels that assume this alignment can work on the array's own memory."""
    layout = array._layout
    return layout.is_contiguous and not (array._start * 8 + layout.offset * BITS[array.dtype]) % (alignment * 8)


def exact_storage(array: DeviceArray) -> Storage:
    """Just the bytes of a contiguous array."""
    storage, nbytes = array.storage, array.nbytes
    return storage if storage.nbytes == nbytes else storage.subspan(0, nbytes)


def view_ref(array: DeviceArray) -> Any:
    """The buffer view of a contiguous array. Only an aligned one keeps it, since every function would take that."""
    if array._type is None:
        ref = buffer_view(exact_storage(array), array._layout.shape, array.dtype).ref
        if not is_direct(array):
            return ref
        array._ref, array._type = ref, True
    return array._ref
