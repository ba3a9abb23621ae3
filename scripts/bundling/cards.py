"""Compiling for a card that nobody has queried, and telling later whether the code suits it."""

from typing import NamedTuple

import shortrt as srt
from shortrt.compiler import Target, resolve_target
from shortrt.compiler.driver.targets import vulkan_target
from shortrt.hal.chips import VulkanChip, vulkan_chip

# Vulkan code depends on the vendor, the subgroup size, the types and the limits. These claim no more of the last two
# than the vendors' desktop and server cards offer, and `suits` checks that against the real one.
_TYPES = frozenset(
    "shaderFloat64 shaderFloat16 shaderInt64 shaderInt16 shaderInt8 storageBuffer16BitAccess storageBuffer8BitAccess".split()  # noqa: E501, SIM905
)
_SHUFFLE_AND_ARITHMETIC = 0x14
VENDORS = {"vulkan:nvidia": (0x10DE, 32), "vulkan:amd": (0x1002, 64), "vulkan:intel": (0x8086, 32)}


class Card(NamedTuple):
    """What a set of programs was compiled for."""

    name: str
    target: Target
    vulkan: VulkanChip | None = None

    def suits(self, device: srt.Device) -> bool:
        if self.target.backend == "cpu" or device.uri.startswith("local"):
            return self.target.backend == "cpu" and device.uri.startswith("local")
        if self.vulkan is None or not device.uri.startswith("vulkan"):
            return self.target.flags == resolve_target(device).flags
        ours, real = self.vulkan, vulkan_chip(device)
        return (
            (ours.vendor, ours.subgroup_size) == (real.vendor, real.subgroup_size)
            and ours.features <= real.features
            and not ours.subgroup_operations & ~real.subgroup_operations
            and all(needed <= limit for needed, limit in zip(_limits(ours), _limits(real), strict=True))
        )


def _limits(chip: VulkanChip) -> tuple[int, ...]:
    return chip.binding_bytes, chip.shared_memory, chip.workgroup_threads, *chip.workgroup_counts, *chip.workgroup_sizes


def card(name: str) -> Card:
    """For a CUDA, HIP or CPU chip, one of `VENDORS`, or the URI of a Vulkan device on this machine."""
    if name in VENDORS:
        vendor, lanes = VENDORS[name]
        limits = 32768, (65535,) * 3, 1024, (1024, 1024, 64), 1 << 30
        chip = VulkanChip(name, vendor, _TYPES, lanes, _SHUFFLE_AND_ARITHMETIC, *limits)
    elif name.partition("://")[0] == "vulkan":
        chip = vulkan_chip(srt.device(name))
    elif name.startswith("vulkan:"):
        raise srt.ArgumentError(f"For Vulkan, name a device of this machine or one of {', '.join(VENDORS)}.")
    else:
        return Card(name, resolve_target(name))
    return Card(name, vulkan_target(chip), chip)
