"""How long a call takes, as a whole and dispatch by dispatch."""

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.arrays.creation import asarray
from shortrt.arrays.summary import widen
from shortrt.errors import ArgumentError, require
from shortrt.execution.function import Function, flat_call
from shortrt.hal import profiling
from shortrt.hal.copies import download
from shortrt.hal.cores import workers_within_quota
from shortrt.hal.device import Device, backend_of
from shortrt.hal.storage import Storage
from shortrt.tools.literals import element_name
from shortrt.tools.origins import headline, place, read_origins

_TURNS = 7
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


def time_beside_onnx_runtime(
    model: Path, function: Function, arguments: Sequence[Any], device: Device, seconds: float
) -> tuple[float, float]:
    """Our median time and that of ONNX Runtime on the CPU, in turns, from NumPy to NumPy and on the same threads."""
    runtime, backend, arrays = require("onnxruntime", "onnx"), backend_of(device), list(map(np.asarray, arguments))
    options = runtime.SessionOptions()
    threads = (backend.workers or workers_within_quota() or 0) if backend.is_async else 1
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    feed = {port.name: array for port, array in zip(function.signature.inputs, arrays, strict=True)}
    try:
        (session := runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])).run(None, feed)
    except Exception as error:  # its errors have no common base
        raise ArgumentError(f"ONNX Runtime cannot run {model}: {str(error).splitlines()[0][:300]}") from None

    def ours() -> object:
        results = flat_call(function)(*arrays)
        return [each.numpy() for each in (results if isinstance(results, tuple) else [results])]

    times: list[list[float]] = [[], []]
    calls: list[Any] = [ours, partial(session.run, None, feed)]
    for _ in range(_TURNS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(0.05)  # the other's threads spin for a while after a run
            end = time.perf_counter() + seconds / _TURNS
            while True:
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
                if start + own[-1] >= end:
                    break
    return float(np.median(times[0])), float(np.median(times[1]))


def timeline(dispatches: Sequence[profiling.DispatchTime], rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The last profiled call in the Trace Event Format, which Perfetto opens. Launches that overlap get own tracks."""
    launches = [
        (start, length, row, row["nodes"][at] if len(row["nodes"]) == len(each.last_call) else [])
        for each, row in zip(dispatches, rows, strict=True)
        for at, (start, length) in enumerate(each.last_call)
    ]
    events, ends, first = [], list[int](), min((launch[0] for launch in launches), default=0)
    for start, length, row, nodes in sorted(launches, key=lambda launch: launch[0]):
        track = next((at for at, end in enumerate(ends) if end <= start), len(ends))
        ends[track : track + 1] = [start + length]
        details = {"dispatch": row["name"], "nodes": nodes, "shape": row["shape"]}
        place = {"ph": "X", "pid": 1, "tid": track + 1, "ts": (start - first) / 1000, "dur": length / 1000}
        events.append({"name": headline(nodes) or row["name"], **place, "args": details})
    return {"traceEvents": events}


def profile_rows(
    dispatches: Sequence[profiling.DispatchTime], module: Path, arguments: Sequence[Any]
) -> list[dict[str, Any]]:
    """Each dispatch with its source nodes, its share of the time and its rates."""
    origins, shapes = read_origins(module), [getattr(each, "shape", ()) for each in arguments]
    total, rows = sum(each.seconds for each in dispatches) or 1, []
    for name, launches, seconds, _ in dispatches:
        nodes, shape, flops, nbytes = place(origins, name, shapes)
        scale = launches / len(nodes) / seconds / 1e9 if nodes and seconds else 0  # a loop launches one place often
        rates = {"gflops_per_second": flops and flops * scale, "gigabytes_per_second": nbytes and nbytes * scale}
        timed = {"name": name, "launches": launches, "seconds": seconds, "share": seconds / total}
        rows.append({**timed, "nodes": nodes, "shape": shape, **rates})
    return rows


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
