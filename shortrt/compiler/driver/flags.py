"""Lists of compiler flags."""

import re
from collections.abc import Iterable, Sequence

from shortrt.errors import ArgumentError

# `precision` travels as a flag of shortrt's own, and so reaches every key, record and child process that flags do.
BF16 = "--shortrt-precision=bf16"
TRACE = "--iree-flow-trace-dispatch-tensors"  # for a model, shortrt does what it asks


def checked_flags(flags: Iterable[str]) -> tuple[str, ...]:
    checked = tuple(flags) if isinstance(flags, Iterable) and not isinstance(flags, str) else None
    if checked is None or not all(isinstance(flag, str) and flag.startswith("-") for flag in checked):
        raise ArgumentError(
            f"flags must be a list of iree-compile flags, each written --name or --name=value, but got {flags!r}.\n"
            'For example: flags=["--iree-opt-level=O2"]'
        )
    return checked


def merge_flags(*layers: Sequence[str]) -> tuple[str, ...]:
    """Join lists of flags, where one in a later list replaces those of its name in the earlier ones."""
    merged: list[str] = []
    for layer in layers:
        names = {flag_name(flag) for flag in layer}
        if "iree-hal-target-backends" in names:  # The older way to say the same.
            names.add("iree-hal-target-device")
        if any(name.startswith("iree-vulkan-") for name in names):
            # These have no say over a device that is described in full.
            merged = [re.sub(r'=#hal.device.target<"vulkan".*', "=vulkan", flag) for flag in merged]
        merged = [flag for flag in merged if flag_name(flag) not in names] + list(layer)
    return tuple(merged)


def flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]
