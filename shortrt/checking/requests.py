"""Which check a `check=` argument asks for. A cached load comes through here, so it imports little."""

from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shortrt.compiler.driver.targets import is_chip, resolve_target
from shortrt.compiler.frontends.sources import Exported, open_source
from shortrt.compiler.verdicts import CHECKED, ELSEWHERE, OFF, Check, Checker
from shortrt.errors import ArgumentError, Error
from shortrt.hal.device import Device

if TYPE_CHECKING:
    from shortrt.compiler.driver.jobs import Job


def check_for(check: Any, source: Path | str | bytes | Exported, target: Device | str) -> Check:
    if check is False or check is None:
        return OFF
    exported = source if isinstance(source, Exported) else None
    framework, device = exported.framework if exported else "", _device_for(target)
    if check is True:
        chosen = ELSEWHERE if device is None else Check(CHECKED, partial(_open, exported, device, None))
        return chosen._replace(framework=framework)
    from shortrt.checking.samples import fingerprint, host_samples

    samples = host_samples(check, "check", exported)
    if device is None:
        raise ArgumentError(f"A check runs the program, so it needs a device, but there is none for {target!r}.")
    if not isinstance(source, Exported) and open_source(source).form != "onnx":
        raise ArgumentError("MLIR has no reference to check samples against.\nLeave check out.")
    return Check(fingerprint(samples), partial(_open, exported, device, samples), framework)


def _device_for(target: Device | str) -> Device | str | None:
    """The device here that may run what is compiled for a target. For a CPU, only the compiled program can tell."""
    if not is_chip(target):
        return target
    if (driver := str(target).partition(":")[0]) == "cpu":
        return "local-task"
    with suppress(Error):
        if driver != "vulkan" and resolve_target(driver).flags == resolve_target(target).flags:
            return driver
    return None


def _open(exported: Exported | None, device: Device | str, samples: Any, job: "Job") -> AbstractContextManager[Checker]:
    from shortrt.checking.checker import open_checker

    return open_checker(exported, device, samples, job)
