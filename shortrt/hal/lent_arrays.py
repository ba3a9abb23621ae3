"""NumPy's memory as a call's argument on a CPU device."""

import ctypes
from typing import Any

from shortrt.dtypes import TO_HAL, Array
from shortrt.hal.allocation import HOST_MEMORY, MAPPED_USAGE
from shortrt.hal.backend import Backend
from shortrt.hal.runtime import BufferView

_WRITABLE = 0x200  # PyBUF_WRITE
_window = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def lend_array(device: Backend, data: Array) -> Any:
    """A reference to a buffer view of a contiguous array, for kernels to read. It does not keep the array alive."""
    # The bindings take only memory that can be written, and NumPy warns of that where the top flag is set.
    flags = data.flags
    is_writable = flags.num > 0 and flags.writeable
    memory = data if is_writable else _window(data.ctypes.data, data.nbytes, _WRITABLE)
    buffer = device.allocator.import_host_allocation(memory, HOST_MEMORY, MAPPED_USAGE)
    return BufferView(buffer, data.shape, TO_HAL[data.dtype]).ref
