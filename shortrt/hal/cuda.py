"""What IREE's CUDA driver needs."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from shortrt.hal import libraries
from shortrt.hal.driver import Driver

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Cuda(Driver):
    # Given work that waits for a semaphore, the driver takes a thread that waits for the same one for an event of its
    # own, and crashes. One failed wait also fails its whole queue for good.
    waits_on_host = True
    lost_by_empty_launch = True
    can_profile = False

    def loading(self) -> AbstractContextManager[object]:
        # Only the versioned name is sure to be the driver. The toolkit's stub for linking has the other one too.
        if libraries.find([_LIBRARY]):
            libraries.alias("libcuda.so", _LIBRARY)
        return nullcontext()

    def context_setter(self) -> Callable[[], object]:
        """CUDA works in the calling thread's current context, and IREE sets that only on the thread that opens it."""
        driver, context = ctypes.PyDLL(_LIBRARY), ctypes.c_void_p()
        driver.cuCtxGetCurrent(ctypes.byref(context))
        return partial(driver.cuCtxSetCurrent, context)

    def visible_address(self) -> tuple[int, ...] | None:
        return libraries.pci_address(libraries.find([_LIBRARY]), "cuInit", "cuDeviceGetPCIBusId")
