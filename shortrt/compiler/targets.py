"""What to compile for: a device, a URI or a chip's name, as plain data."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from shortrt.errors import ArgumentError

if TYPE_CHECKING:
    from shortrt.hal.device import Device

_CPU = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


class Target(NamedTuple):
    """All that the compiled code depends on. `eval(repr(target))` rebuilds it on any machine."""

    backend: str
    chip: str
    fenced: bool
    flags: tuple[str, ...]
    features: str = ""


def resolve_target(target: "Device | Target | str") -> Target:
    if isinstance(target, Target):
        return target
    uri = target if isinstance(target, str) else target.uri
    driver, _, chip = uri.partition(":")
    if driver in ("local-task", "local-sync"):
        return Target("cpu", "host", driver == "local-task", (*_CPU, "--iree-llvmcpu-target-cpu=host"), "")
    if driver == "cpu":
        return Target("cpu", chip, True, (*_CPU, f"--iree-llvmcpu-target-cpu={chip}"))
    if not chip or chip.startswith("//"):
        chip = "llvmpipe"
    flag = {"hip": "rocm"}.get(driver, driver)
    return Target(driver, chip, True, (f"--iree-hal-target-device={driver}", f"--iree-{flag}-target={chip}"))
