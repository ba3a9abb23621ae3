"""NumPy's memory as a call's argument on a CPU device. IREE does not keep it alive, so a loan has to."""

import ctypes
import re
from collections.abc import Iterable
from typing import Any

from shortrt.dtypes import TO_HAL, Array
from shortrt.hal.allocation import HOST_MEMORY, MAPPED_USAGE
from shortrt.hal.backend import Backend
from shortrt.hal.runtime import BufferView, pin

ArrayLoan = tuple[Any, Any, Array]  # a reference to the buffer view, its buffer, and the array

_WRITABLE = 0x200  # PyBUF_WRITE
_window = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_stranded: dict[int, ArrayLoan] = pin({})  # by id, those of calls that raised with work still running


def lend_array(device: Backend, data: Array) -> ArrayLoan:
    """Give kernels a contiguous array to read."""
    if _stranded:
        keep_while_in_use(())
    # The bindings take only memory that can be written, and NumPy warns of that where the top flag is set.
    is_writable = data.flags.num > 0 and data.flags.writeable
    memory = data if is_writable else _window(data.ctypes.data, data.nbytes, _WRITABLE)
    buffer = device.allocator.import_host_allocation(memory, HOST_MEMORY, MAPPED_USAGE)
    return BufferView(buffer, data.shape, TO_HAL[data.dtype]).ref, buffer, data


def keep_while_in_use(loans: Iterable[ArrayLoan]) -> None:
    """For a call that raised: no fence tells when the work that it had queued by then ends."""
    _stranded.update({id(loan): loan for loan in loans})
    for key, (_, buffer, _) in _stranded.copy().items():
        if not is_in_use(buffer):
            _stranded.pop(key, None)


def is_in_use(buffer: Any) -> bool:
    """Whether IREE holds a lent buffer. Its count of references comes first in it, and a loan has two of them."""
    address = re.findall(r"0x[0-9a-fA-F]+", repr(buffer.ref))[0]
    return ctypes.c_int32.from_address(int(address, 16)).value > 2
