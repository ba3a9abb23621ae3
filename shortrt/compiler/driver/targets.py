"""What to compile for: a device, a URI or a chip's name, as plain data."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from shortrt.compiler.driver.fingerprints import original_digest
from shortrt.errors import ArgumentError
from shortrt.formats.vmfb.cpu import has_feature, numpy_cpu_features
from shortrt.kernels.targets.table import GPUS, MOST_BYTES

if TYPE_CHECKING:
    from shortrt.hal.chips import VulkanChip
    from shortrt.hal.device import Device

_DEVICE = "--iree-hal-target-device="
_CPU = (f"{_DEVICE}local", "--iree-hal-local-target-device-backends=llvm-cpu")
_TARGET_CPU = "--iree-llvmcpu-target-cpu"
_ARM_EXTENSIONS = ("lse", "rdm", "fullfp16", "fp16fml", "dotprod", "i8mm", "bf16")
_EXAMPLES = {"cpu": "cpu:x86-64-v3", "cuda": "cuda:sm_90", "hip": "hip:gfx942", "vulkan": "vulkan:rdna3"}

# The NVIDIA architectures that IREE has code generators for. The driver translates their PTX for any later chip.
# Chips from sm_90 up to sm_120 take after sm_80 rather than sm_89, which also needs a later driver.
_CUDA_GENERATORS = {121: 121, 120: 120, 90: 80, 89: 89, 86: 86, 80: 80, 75: 75, 70: 70, 60: 60}

# By PCI vendor. IREE picks tile sizes by the family alone; what the code may use comes from the device itself.
_VULKAN_FAMILIES = {0x1002: "rdna2", 0x10DE: "sm_80", 0x13B5: "valhall", 0x5143: "adreno", 0x106B: "apple"}


class Target(NamedTuple):
    """All that compiled code depends on. It holds no handle, so its `repr` rebuilds it on any machine."""

    backend: str  # cpu, vulkan, cuda or hip
    chip: str
    fenced: bool  # Whether calls take a wait and a signal fence.
    flags: tuple[str, ...]
    host: str = ""  # For the chip `host`: which CPU that is.


def resolve_target(target: "Device | Target | str") -> Target:
    """The target for a device, a device's URI, or a chip written `backend:chip`."""
    if isinstance(target, Target):
        return target
    name = target if isinstance(target, str) else getattr(target, "uri", None)
    if not isinstance(name, str):
        raise _refusal(target)
    backend, _, chip = name.partition(":")
    if is_chip(name):
        return _for_chip(backend, chip)
    if backend in ("local-task", "local-sync"):
        return _for_host()
    if backend not in ("vulkan", "cuda", "hip"):
        raise _refusal(target)
    return _for_gpu(backend, target)


def is_chip(target: object) -> bool:
    """Whether a target is written `backend:chip`, and so is no device that could run a program."""
    return isinstance(target, str) and ":" in target and "://" not in target


@cache
def host_cpu() -> str:
    """A digest of this machine's CPU model and features, found without the compiler. Tuning records go by it."""
    with suppress(OSError), open("/proc/cpuinfo") as file:
        # Only the first core: the kernel takes long to describe hundreds.
        lines = iter(lambda: file.readline().strip(), "")
        wanted = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")
        if facts := [line for line in lines if line.startswith(wanted)]:
            return original_digest(repr((os.uname().machine, facts)).encode())
    import platform

    features = sorted(name for name, present in numpy_cpu_features().items() if present)
    return original_digest(repr((sys.platform, platform.machine(), platform.processor(), features)).encode())


def _for_host() -> Target:
    # One for both drivers: local-sync needs no fences, but null ones cost it nothing.
    return Target("cpu", "host", True, (*_CPU, "--iree-llvmcpu-target-cpu=host"), host_cpu())


def with_host_features(flags: tuple[str, ...]) -> tuple[str, ...]:
    """Flags in which an Arm host on Linux is described by its extensions.

    LLVM infers those from the chip's name. It knows none for a new chip, or for Apple's in a virtual machine.
    """
    named = [flag for flag in flags if flag.startswith(_TARGET_CPU)]
    if sys.platform != "linux" or not has_feature("dotprod") or {x.partition("=")[2] for x in named} != {"host"}:
        return flags
    features = ",".join(f"+{name}" for name in _ARM_EXTENSIONS if has_feature(name))
    others = (flag for flag in flags if flag not in named)
    return (*others, f"{_TARGET_CPU}=generic", f"{_TARGET_CPU}-features={features}")


def _for_gpu(backend: str, target: "Device | str") -> Target:
    from shortrt.errors import DeviceError
    from shortrt.hal import chips
    from shortrt.hal.device import as_device

    try:
        device = as_device(target)
    except DeviceError as error:
        raise DeviceError(f"{error}\nTo compile without the device, name its chip: {_EXAMPLES[backend]}") from None
    if backend == "vulkan":
        return vulkan_target(chips.vulkan_chip(device))
    return _for_chip(backend, chips.architecture(device))


def _for_chip(backend: str, chip: str) -> Target:
    if backend not in _EXAMPLES or not re.fullmatch(r"\w[\w.-]*", chip):
        raise _refusal(f"{backend}:{chip}")
    if (backend, chip) == ("cpu", "host"):
        return _for_host()
    if backend == "cpu":
        return Target(backend, chip, True, (*_CPU, *_cpu_flags(chip)))
    known_as = chip
    if backend != "hip" and (match := re.fullmatch(r"sm_(\d+)[af]?", chip)):
        older = [generator for since, generator in _CUDA_GENERATORS.items() if since <= int(match[1])]
        known_as = f"sm_{older[0]}" if older else chip
    flag = "rocm" if backend == "hip" else backend
    return Target(backend, chip, True, (_DEVICE + backend, f"--iree-{flag}-target={known_as}"))


def _cpu_flags(chip: str) -> tuple[str, str]:
    if chip == "generic":
        import platform

        chip = "aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86-64"
    arm = chip.startswith(("aarch64", "arm64", "ampere1", "apple-", "cortex-", "grace", "neoverse-"))
    return (
        f"--iree-llvmcpu-target-triple={'aarch64' if arm else 'x86_64'}-unknown-linux-gnu",
        f"--iree-llvmcpu-target-cpu={'generic' if chip in ('aarch64', 'arm64') else chip}",
    )


def vulkan_target(chip: "VulkanChip") -> Target:
    """Describe a device in full. IREE's named targets each assume a subgroup size, limits and types of their own."""

    def those(always: list[str], **optional: str) -> str:
        return "|".join(always + [name for name, feature in optional.items() if feature in chip.features])

    compute = those(
        ["fp32", "int32"],
        fp64="shaderFloat64",
        fp16="shaderFloat16",
        int64="shaderInt64",
        int16="shaderInt16",
        int8="shaderInt8",
    )
    storage = those(["b32"], b64="shaderInt64", b16="storageBuffer16BitAccess", b8="storageBuffer8BitAccess")
    subgroup = "|".join(
        name for name, bit in (("shuffle", 0x10), ("arithmetic", 0x4)) if chip.subgroup_operations & bit
    )
    abilities = [
        f"compute = {compute}, storage = {storage}, subgroup = {subgroup or 'none'}",
        f"dot = {those([], dp4xi8toi32='shaderIntegerDotProduct') or 'none'}",
        f"subgroup_size_choices = [{chip.subgroup_size}], max_workgroup_sizes = {list(chip.workgroup_sizes)}",
        f"max_thread_count_per_workgroup = {chip.workgroup_threads}",
        f"max_workgroup_memory_bytes = {chip.shared_memory}",
        f"max_workgroup_counts = {[min(count, 2**31 - 1) for count in chip.workgroup_counts]}",
    ]
    family = _VULKAN_FAMILIES.get(chip.vendor, "generic")
    gpu = f'#iree_gpu.target<arch = "{family}", features = "spirv:v1.6,cap:Shader", wgp = <{", ".join(abilities)}>>'
    settings = f"iree_codegen.target_info = {gpu}"
    if chip.binding_bytes < GPUS["vulkan"].most_bytes:
        settings += f", {MOST_BYTES} = {chip.binding_bytes}"
    executable = f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{{settings}}}>'
    return Target("vulkan", chip.name, True, (f'{_DEVICE}#hal.device.target<"vulkan", [{executable}]>',))


def _refusal(target: object) -> ArgumentError:
    return ArgumentError(
        f"The target must be a device, a device's URI or a chip, but got {target!r}.\n"
        f"URIs start with local-task, local-sync, vulkan, cuda or hip. Chips look like {', '.join(_EXAMPLES.values())}."
    )
