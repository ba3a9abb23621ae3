"""What IREE's CUDA driver needs."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MappingProxyType

from shortrt.hal import libraries
from shortrt.hal.driver import Driver, StreamWaits

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Cuda(Driver):
    # The driver does not tell the address of memory that it has allocated in queue order, which DLPack needs.
    flags = MappingProxyType({"cuda_async_allocations": ("false", "true")})
    recorder_flags = MappingProxyType({"cuda_use_streams": ("false", "true")})
    # Given work that waits for a semaphore, the driver takes a thread that waits for the same one for an event of its
    # own, and crashes. One failed wait also fails its whole queue for good.
    waits_on_host = True
    lost_by_empty_launch = True
    can_profile = False
    dlpack_type, default_stream, invalid_streams = 2, 1, (0,)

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

    def stream_waits(self, ordinal: int, enter: Callable[[], object] | None) -> StreamWaits:
        """IREE works in the device's primary context, as CUDA's runtime does for PyTorch, JAX and CuPy."""
        assert enter
        driver = ctypes.CDLL(_LIBRARY)
        for_default = partial(driver.cuStreamSynchronize, ctypes.c_void_p(self.default_stream))
        return StreamWaits((enter, for_default), (enter, driver.cuCtxSynchronize))

    def visible_address(self) -> tuple[int, ...] | None:
        return libraries.pci_address(libraries.find([_LIBRARY]), "cuInit", "cuDeviceGetPCIBusId")
