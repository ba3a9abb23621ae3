"""What IREE's Vulkan driver needs, and what only Vulkan's loader can tell of a device."""

import ctypes
import re
import struct
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import MappingProxyType
from typing import NamedTuple

from shortrt.hal.driver import Driver
from shortrt.hal.environment import default_variable


class Vulkan(Driver):
    # Its cache replays a function's copies on the buffers of the first call.
    flags = MappingProxyType(
        {"vulkan_cached_bda_replay_instances": (0, 16), "vulkan_retained_cached_bda_replay_instances": (0, 1)}
    )
    # See `single_queue` for both.
    call_queue = 1
    in_order = True

    def capacity(self, report: Callable[[], str]) -> int | None:
        """The largest heap. IREE builds a larger buffer from blocks, and would take all that there is first."""
        return max(map(int, re.findall(r"^ +\[\d+\] size=(\d+)", report(), re.MULTILINE)), default=None)

    def workgroup(self, path: str) -> tuple[int, ...]:
        limits = (each.compute_limits for each in physical_devices() if each.path == path)
        return next(((threads, nbytes) for nbytes, _, _, _, threads, *_ in limits), ())

    def subgroup_size(self, report: Callable[[], str]) -> int | None:
        found = re.search(r"^subgroup: size=(\d+)", report(), re.MULTILINE)
        return int(found[1]) if found else None


def quiet_mesa() -> AbstractContextManager[None]:
    """Mesa's Vulkan layer looks for a display, and prints an error if this variable is not set."""
    return default_variable("XDG_RUNTIME_DIR", "/nonexistent")


class PhysicalDevice(NamedTuple):
    path: str  # as in IREE's URIs
    software: bool
    address: tuple[int, ...] | None  # the PCI domain, bus and device
    wide_types: frozenset[str]  # of `_CORE_FEATURES`
    compute_limits: tuple[int, ...]  # shared memory, three workgroup counts, threads, three workgroup sizes
    binding_bytes: int = 0  # of a buffer, that a kernel can reach


_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
_VERSION_1_3 = 1 << 22 | 3 << 12
_PROPERTIES_2, _ID_PROPERTIES, _PCI_PROPERTIES = 1000059001, 1000071004, 1000212000  # of VkStructureType
_CORE_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}  # members of VkPhysicalDeviceFeatures
_BODY = 16  # the offset of what follows sType and pNext
_TYPE, _COMPUTE_LIMITS = 16, 512  # the offsets of deviceType and limits.maxComputeSharedMemorySize in the properties
_BINDING_BYTES = 324  # likewise, of limits.maxStorageBufferRange
_CPU = 4  # of VkPhysicalDeviceType


def physical_devices() -> list[PhysicalDevice]:
    """Every device that the loader knows; nothing if there is no loader."""
    try:
        vulkan = ctypes.CDLL(_LOADERS.get(sys.platform, "libvulkan.so.1"))
    except OSError:
        return []
    application = (ctypes.c_uint32 * 12)(*[0] * 11, _VERSION_1_3)  # VkApplicationInfo
    request = (ctypes.c_uint64 * 8)(1, 0, 0, ctypes.addressof(application))  # VkInstanceCreateInfo
    instance, count, handles = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    with quiet_mesa(), ExitStack() as stack:
        if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
            return []
        stack.callback(vulkan.vkDestroyInstance, instance, None)
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return []
        return [_describe(vulkan, ctypes.c_void_p(handle)) for handle in handles[: count.value]]


def _describe(vulkan: ctypes.CDLL, handle: ctypes.c_void_p) -> PhysicalDevice:
    count, extensions = ctypes.c_uint32(1024), ctypes.create_string_buffer(1024 * 260)
    vulkan.vkEnumerateDeviceExtensionProperties(handle, None, ctypes.byref(count), extensions)
    on_pci = b"VK_EXT_pci_bus_info\0" in extensions.raw
    pci = (ctypes.c_uint64 * 4)(_PCI_PROPERTIES)
    identity = (ctypes.c_uint64 * 8)(_ID_PROPERTIES, ctypes.addressof(pci) if on_pci else 0)
    properties = (ctypes.c_uint64 * 128)(_PROPERTIES_2, ctypes.addressof(identity))
    features = (ctypes.c_uint32 * 64)()
    vulkan.vkGetPhysicalDeviceProperties2(handle, properties)
    vulkan.vkGetPhysicalDeviceFeatures(handle, features)
    return PhysicalDevice(
        f"GPU-{bytes(identity)[_BODY : _BODY + 16].hex()}",
        struct.unpack_from("I", properties, _BODY + _TYPE)[0] == _CPU,
        struct.unpack_from("3I", pci, _BODY) if on_pci else None,
        frozenset(name for name, index in _CORE_FEATURES.items() if features[index]),
        struct.unpack_from("8I", properties, _BODY + _COMPUTE_LIMITS),
        struct.unpack_from("I", properties, _BODY + _BINDING_BYTES)[0],
    )
