"""Which GPU is really behind an open device."""

import ctypes
import re
import struct
import sys
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from shortrt.errors import DeviceError
from shortrt.hal.device import Device, _quiet_mesa


class VulkanChip(NamedTuple):
    """What code for a Vulkan device may use. `features` holds the names that the Vulkan specification gives them."""

    name: str
    vendor: int
    features: frozenset[str]
    subgroup_size: int
    subgroup_operations: int  # VkSubgroupFeatureFlags
    # The defaults are what every Vulkan device has.
    shared_memory: int = 16384
    workgroup_counts: tuple[int, ...] = (65535, 65535, 65535)
    workgroup_threads: int = 128
    workgroup_sizes: tuple[int, ...] = (128, 128, 64)


@cache
def architecture(device: Device) -> str:
    """`sm_90` for a CUDA device, `gfx942` for a HIP one."""
    return parse_architecture(_report(device), device.uri)


def parse_architecture(report: str, uri: str) -> str:
    """The architecture in what the CUDA or HIP driver says of a device."""
    if match := re.search(r"gpu-compute-capability: (\d+)\.(\d+)", report if uri.startswith("cuda") else ""):
        return f"sm_{match[1]}{match[2]}"
    if match := re.search(r"gpu-arch-name: (gfx\w+)", report):
        return match[1]
    raise _unknown(uri)


@cache
def vulkan_chip(device: Device) -> VulkanChip:
    """The abilities and limits of a Vulkan device."""
    report = _report(device)
    facts = re.search(
        r"^name: ([^\n]*).*^vendor_id: (\w+).*^device_id: (\w+).*"
        r"^features: ([^\n]*).*^subgroup: size=(\d+) operations=(\w+)",
        report,
        re.MULTILINE | re.DOTALL,
    )
    if not facts:
        raise _unknown(device.uri)
    vendor, model = int(facts[2], 16), int(facts[3], 16)
    features = frozenset(re.findall(r"(\w+)=yes", facts[4]))
    chip = VulkanChip(facts[1], vendor, features, int(facts[5]), int(facts[6], 16))
    # IREE reports neither the limits nor the 64-bit types.
    for properties, core in _physical_devices():
        if struct.unpack_from("2I", properties, 8) == (vendor, model):
            limits = struct.unpack_from("8I", properties, _COMPUTE_LIMITS)
            present = {name for name, index in _CORE_FEATURES.items() if struct.unpack_from("I", core, 4 * index)[0]}
            return VulkanChip(*chip[:2], features | present, *chip[3:5], limits[0], limits[1:4], limits[4], limits[5:])
    return chip


_COMPUTE_LIMITS = 512  # The offset of limits.maxComputeSharedMemorySize in VkPhysicalDeviceProperties.
_CORE_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}  # Members of VkPhysicalDeviceFeatures.
_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}


def _physical_devices() -> list[tuple[bytes, bytes]]:
    """VkPhysicalDeviceProperties and VkPhysicalDeviceFeatures of each device; nothing if the loader does not say."""
    try:
        vulkan = ctypes.CDLL(_LOADERS.get(sys.platform, "libvulkan.so.1"))
    except OSError:
        return []
    # VkInstanceCreateInfo with sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO and nothing else.
    request = (ctypes.c_uint64 * 8)(1)
    instance, count, handles = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    with _quiet_mesa(), ExitStack() as stack:
        if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
            return []
        stack.callback(vulkan.vkDestroyInstance, instance, None)
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return []
        found = []
        for handle in handles[: count.value]:
            properties, features = (ctypes.c_uint64 * 128)(), (ctypes.c_uint32 * 64)()
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
            vulkan.vkGetPhysicalDeviceFeatures(ctypes.c_void_p(handle), features)
            found.append((bytes(properties), bytes(features)))
        return found


def _report(device: Device) -> str:
    with _quiet_mesa():
        return str(device._hal_driver.dump_device_info(device._info["device_id"]))


def _unknown(uri: str) -> DeviceError:
    return DeviceError(
        f"The driver does not say which chip {uri!r} is.\n"
        "Name it, as in shortrt.compile(source, 'hip:gfx942'), and load the result."
    )
