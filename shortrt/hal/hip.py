"""What IREE's HIP driver needs."""

import os
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType

from shortrt.hal import libraries
from shortrt.hal.driver import Driver
from shortrt.hal.environment import default_variable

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

    def loading(self) -> AbstractContextManager[object]:
        variable = "IREE_HIP_DYLIB_PATH"
        library = None if variable in os.environ else _library()
        return default_variable(variable, f"file:{library}") if library else nullcontext()

    def visible_address(self) -> tuple[int, ...] | None:
        return libraries.pci_address(_library(), "hipInit", "hipDeviceGetPCIBusId")


def _library() -> str | None:
    """On the loader's path, or else where ROCm installs itself."""
    folder = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    return libraries.find([*_NAMES, *(os.path.join(folder, name) for name in _NAMES)])
