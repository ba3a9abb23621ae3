"""Execution providers as shortrt's devices."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from shortrt.errors import ArgumentError, DeviceError
from shortrt.hal.cores import MAX_WORKERS
from shortrt.hal.device import Device, device, devices

CPU = "CPUExecutionProvider"
# Programs pass this list on as their choice, and Vulkan may be a slow driver in software, so that comes last.
DRIVERS = {
    "CUDAExecutionProvider": "cuda",
    "ROCMExecutionProvider": "hip",
    CPU: "local-task",
    "VulkanExecutionProvider": "vulkan",
}


def _opened(provider: str, number: Any) -> Device | None:
    try:
        return device(f"{DRIVERS[provider]}://{number}") if provider in DRIVERS else None
    except DeviceError:
        return None


def get_all_providers() -> list[str]:
    """Those that shortrt knows."""
    return list(DRIVERS)


def get_available_providers() -> list[str]:
    """Those whose device opens on this machine."""
    found = {each.uri.partition(":")[0] for each in devices()}  # which keeps no GPU open
    return [name for name, driver in DRIVERS.items() if driver in found]


def get_device() -> str:
    """ "GPU" if CUDA or HIP has one, and else "CPU"."""
    return "CPU" if get_available_providers()[0] == CPU else "GPU"


def choose(
    providers: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None, threads: int
) -> tuple[str, Device]:
    """The first that is there. As in ONNX Runtime, one that is not gets a warning, and the CPU is the last resort."""
    if isinstance(providers, str) or (options and len(options) != len(providers or ())):
        raise ArgumentError(f"providers must be a list, with as many provider_options or none, but got {providers!r}.")
    for at, given in enumerate(providers or ()):
        name, own = (given, options[at] if options else {}) if isinstance(given, str) else given
        if name == CPU:
            break
        if found := _opened(name, own.get("device_id", 0)):
            return name, found
        warnings.warn(f"The provider {name!r} is not available here, so the next one is taken.", stacklevel=4)
    workers = min(threads, MAX_WORKERS) if threads > 0 else None
    return CPU, device("local-sync") if threads == 1 else device(workers=workers)
