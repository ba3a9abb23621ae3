"""How long a call takes, as a whole and dispatch by dispatch."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.arrays.creation import asarray
from shortrt.arrays.summary import widen
from shortrt.execution.function import Function
from shortrt.hal import profiling
from shortrt.hal.copies import download
from shortrt.hal.device import Device
from shortrt.hal.storage import Storage
from shortrt.tools.literals import element_name

_FEWEST_CALLS, _MOST_CALLS = 5, 1_000_000


class Timing(NamedTuple):
    """Seconds from the start of a call until its results are ready."""

    calls: int
    median: float
    p95: float
    fastest: float
    calls_per_second: float


def time_calls(
    function: Function, arguments: Sequence[Any], device: Device, *, seconds: float, calls: int, warmup: int
) -> Timing:
    """Time `calls` calls or, if that is 0, as many as fit in `seconds`. The arguments are uploaded once, beforehand."""
    arguments = [asarray(value, device=device) if isinstance(value, np.ndarray) else value for value in arguments]

    def call() -> float:
        start = time.perf_counter()
        results = function(*arguments)
        device.synchronize()
        elapsed = time.perf_counter() - start
        del results  # only now, since freeing them is no part of the call
        return elapsed

    for _ in range(warmup):
        call()
    start = time.perf_counter()
    times = [call() for _ in range(calls or _FEWEST_CALLS)]
    while not calls and time.perf_counter() - start < seconds and len(times) < _MOST_CALLS:
        times.append(call())
    median, p95 = map(float, np.percentile(times, [50, 95]))
    return Timing(len(times), median, p95, min(times), len(times) / sum(times))


def time_dispatches(
    modules: Sequence[Path],
    parameters: Sequence[tuple[str, str]],
    function: str,
    arguments: Sequence[Any],
    device: Device,
    calls: int,
) -> list[profiling.DispatchTime]:
    """The time of each dispatch in a call of the .vmfb files `modules`, with parameters from (scope, path) pairs."""
    flags = [f"--module={module}" for module in modules] + [f"--function={function}"]
    flags += [f"--parameters={scope}={path}" for scope, path in parameters]
    with tempfile.TemporaryDirectory() as folder:
        flags += [f"--input={_spell(value, Path(folder, f'{i}.bin'))}" for i, value in enumerate(arguments)]
        return profiling.profile(flags, device, calls)


def _spell(value: Any, path: Path) -> str:
    """An argument as IREE's tools take it, with its bytes in the file `path`."""
    if value is None:
        return "(null)"
    if isinstance(value, np.generic):
        return repr(widen(np.asarray(value)).item())
    if isinstance(value, Storage):
        download(value).tofile(path)
        return f"&{value.nbytes}xi8=@{path}"
    array = asarray(value, device="local-sync")  # in native byte order, with 4-bit values packed
    download(array.storage.subspan(0, array.nbytes)).tofile(path)
    return f"{'x'.join([*map(str, array.shape), element_name(array.dtype)])}=@{path}"
