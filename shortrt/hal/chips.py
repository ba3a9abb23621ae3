"""Which GPU is really behind an open device."""

import re
from functools import cache
from typing import NamedTuple

from shortrt.errors import DeviceError
from shortrt.hal.device import Device, backend_of
from shortrt.hal.vulkan import physical_devices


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
    binding_bytes: int = 2**32 - 1  # the most that any has


@cache
def architecture(device: Device) -> str:
    """`sm_90` for a CUDA device, `gfx942` for a HIP one."""
    return parse_architecture(backend_of(device, start=False).report(), device.uri)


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
    report = backend_of(device, start=False).report()
    facts = re.search(
        r"^name: ([^\n]*).*^vendor_id: (\w+).*"
        r"^features: ([^\n]*).*^subgroup: size=(\d+) operations=(\w+)",
        report,
        re.MULTILINE | re.DOTALL,
    )
    if not facts:
        raise _unknown(device.uri)
    features = frozenset(re.findall(r"(\w+)=yes", facts[3]))
    chip = VulkanChip(facts[1], int(facts[2], 16), features, int(facts[4]), int(facts[5], 16))
    # IREE reports neither the limits nor the 64-bit types.
    for physical in physical_devices():
        if physical.path == backend_of(device, start=False).info["path"]:
            limits, features = physical.compute_limits, features | physical.wide_types
            chip = VulkanChip(*chip[:2], features, *chip[3:5], limits[0], limits[1:4], limits[4], limits[5:])
            # lavapipe claims 128 MiB, but reaches all that it can allocate.
            return chip if physical.software else chip._replace(binding_bytes=physical.binding_bytes)
    return chip


def _unknown(uri: str) -> DeviceError:
    return DeviceError(
        f"The driver does not say which chip {uri!r} is.\n"
        "Name it, as in shortrt.compile(source, 'hip:gfx942'), and load the result."
    )
