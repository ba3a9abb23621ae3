"""Which checks a `check=` argument asks for. A cached load comes through here, so it imports little."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shortrt.compiler.driver.fingerprints import digest
from shortrt.compiler.driver.targets import is_chip
from shortrt.compiler.frontends.sources import Exported, open_source
from shortrt.compiler.verdicts import CHECKED, ELSEWHERE, OFF, Check, Verdict
from shortrt.errors import ArgumentError
from shortrt.hal.device import Device

if TYPE_CHECKING:
    from shortrt.compiler.driver.jobs import Job


def checks_for(check: Any, source: Path | str | bytes | Exported, target: Device | str) -> list[Check]:
    """The checks that a build goes through, in order."""
    if check is False or check is None:
        return [OFF]
    device = "local-task" if target == "cpu:host" else target
    by_name = is_chip(device)
    exported = source if isinstance(source, Exported) else None
    usual = Check(CHECKED, partial(judge, exported, device, None), partial(_locate, device))
    checks = [ELSEWHERE if by_name else usual._replace(framework=exported.framework if exported else "")]
    if check is True:
        return checks
    samples = host_samples(check, exported=exported)
    if by_name:
        raise ArgumentError(f"A check runs the program, so it needs a device, but {target!r} is a chip.")
    if not isinstance(source, Exported) and open_source(source).form != "onnx":
        raise ArgumentError("MLIR has no reference to check samples against.\nLeave check out.")
    return [*checks, checks[0]._replace(name=_fingerprint(samples), judge=partial(judge, exported, device, samples))]


def host_samples(given: Any, keyword: str = "check", exported: Exported | None = None) -> list[Any] | dict[str, Any]:
    """Sample inputs as a list or a dict, with their arrays as NumPy's."""
    from shortrt.arrays.values import as_ndarray
    from shortrt.tuning.inputs import as_samples

    def on_host(value: Any) -> Any:
        return as_ndarray(value) if hasattr(value, "dtype") else value

    samples = as_samples(given, keyword) or []
    if exported:
        from shortrt.execution.checking_frameworks import flat_samples

        return flat_samples(exported, samples)
    return {k: on_host(v) for k, v in samples.items()} if isinstance(samples, dict) else list(map(on_host, samples))


def _fingerprint(samples: list[Any] | dict[str, Any]) -> str:
    def one(value: Any) -> object:
        return (value.dtype, value.shape, digest(value.tobytes())) if hasattr(value, "dtype") else value

    named = samples.items() if isinstance(samples, dict) else enumerate(samples)
    return digest(repr(sorted((str(name), repr(one(value))) for name, value in named)).encode())


def judge(exported: Exported | None, device: Device | str, samples: Any, job: "Job", program: bytes) -> Verdict:
    from shortrt.execution import checking_frameworks, checking_runs

    if exported:
        return checking_frameworks.judge(exported, device, samples, job, program)
    return checking_runs.judge(device, samples, job, program)


def _locate(device: Device | str, job: "Job", verdict: Verdict) -> str | None:
    from shortrt.execution.checking_runs import locate

    return locate(device, job, verdict)
