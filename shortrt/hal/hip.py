"""What IREE's HIP driver needs."""

import ctypes
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MappingProxyType

from shortrt.hal import libraries
from shortrt.hal.driver import Driver, StreamWaits
from shortrt.hal.environment import default_variable

_VARIABLE = "IREE_HIP_DYLIB_PATH"
_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")


class Hip(Driver):
    # Queue-ordered allocation keeps every size that it has ever served, and a result that it cannot serve hangs the
    # queue. With another allocator in front, even one that keeps nothing, the driver allocates at once instead, after
    # it has waited for the call's arguments on the calling thread, deaf to Ctrl-C. So we wait first.
    flags = MappingProxyType({"hip_async_allocations": ("false", "true")})
    allocators = ("caching:*=0;0;0",)
    waits_on_host = True
    lost_by_empty_launch = True
    can_profile = False
    dlpack_type, default_stream, invalid_streams = 10, 0, (1, 2)

    def loading(self) -> AbstractContextManager[object]:
        library = None if _VARIABLE in os.environ else _library()
        return default_variable(_VARIABLE, f"file:{library}") if library else nullcontext()

    def stream_waits(self, ordinal: int, enter: Callable[[], object] | None) -> StreamWaits:
        runtime, context = ctypes.CDLL(_library()), ctypes.c_void_p()
        runtime.hipDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
        push, pop = partial(runtime.hipCtxPushCurrent, context), partial(runtime.hipCtxPopCurrent, None)
        for_default = partial(runtime.hipStreamSynchronize, None)
        return StreamWaits((push, for_default, pop), (push, runtime.hipDeviceSynchronize, pop))

    def visible_address(self) -> tuple[int, ...] | None:
        return libraries.pci_address(_library(), "hipInit", "hipDeviceGetPCIBusId")


def _library() -> str | None:
    """The one that is open, or else on the loader's path, or else where ROCm installs itself.

    PyTorch brings its own, and memory can be shared only within one.
    """
    if opened := libraries.find(_NAMES, getattr(os, "RTLD_NOLOAD", 0)):
        return opened
    folder = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    return libraries.find([*_NAMES, *(os.path.join(folder, name) for name in _NAMES)])
