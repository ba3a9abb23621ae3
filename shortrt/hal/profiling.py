"""The time of each dispatch, from IREE's own tools: its Python bindings cannot profile."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from shortrt.errors import DeviceError
from shortrt.hal.cores import MAX_WORKERS, workers_within_quota
from shortrt.hal.device import Device, backend_of


class DispatchTime(NamedTuple):
    name: str
    launches: float  # in one call
    seconds: float  # of all those launches
    last_call: list[tuple[int, int]]  # when each launch of the last call began and how long it took, in nanoseconds


def tool(name: str) -> Path:
    """One of the programs in IREE's runtime package. Its console scripts may not be on the PATH."""
    spec = find_spec("iree._runtime_libs")
    folder = Path(spec.origin).parent if spec and spec.origin else Path()
    return folder / (f"{name}.exe" if os.name == "nt" else name)


def check_driver(device: Device) -> None:
    """Raise unless the device's dispatches can be timed."""
    if not backend_of(device, start=False).needs.can_profile:
        driver = backend_of(device, start=False).driver
        tools = "NVIDIA's nsys" if driver == "cuda" else "AMD's rocprofv3"
        raise DeviceError(
            f"Dispatches cannot be timed on {device}: IREE's {driver} driver has no profiling.\n"
            f"Leave out --profile and run the command under {tools}, or use --device=vulkan."
        )


def profile(flags: Sequence[str], device: Device, calls: int) -> list[DispatchTime]:
    """Call a function, named with its modules and inputs by `flags`, in iree-benchmark-module. Slowest first."""
    mode = "host-execution" if backend_of(device, start=False).is_cpu else "dispatch-events"
    workers = backend_of(device, start=False).workers or workers_within_quota() or MAX_WORKERS
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder, "calls.ireeprof")
        _run(
            "iree-benchmark-module",
            *flags,
            f"--device={device.uri}",
            f"--task_topology_max_group_count={workers}",  # an exact count would leave the affinity mask
            f"--benchmark_min_time={calls}x",
            f"--device_profiling_mode={mode},executable-metadata",
            f"--device_profiling_output={capture}",
        )
        records = map(json.loads, _run("iree-profile", "dispatch", "--format=jsonl", str(capture)).splitlines())
        events = _run("iree-profile", "dispatch", "--format=jsonl", "--dispatch_events", str(capture)).splitlines()
    spans: dict[str, list[tuple[int, int]]] = {}
    for event in map(json.loads, events):
        if event["type"].endswith("event") and "duration_ns" in event:
            spans.setdefault(event["key"], []).append((_start(event), event["duration_ns"]))
    times = []
    for record in records:
        if record["type"].endswith("dispatch_group") and (count := record["valid"]) and "total_ns" in record:
            # The slowest launch is left out: it is the first, which warms the caches and on a GPU may compile.
            each = (record["total_ns"] - record["max_ns"]) / (count - 1) if count > 1 else record["total_ns"]
            launches = record["count"] / calls
            last = sorted(spans.get(record["key"], []))[-max(round(launches), 1) :]
            times.append(DispatchTime(record["key"], launches, each * 1e-9 * launches, last))
    return sorted(times, key=lambda time: -time.seconds)


def _start(event: dict[str, Any]) -> int:
    """A GPU counts in ticks of its own."""
    if "start_host_time_ns" in event:
        return int(event["start_host_time_ns"])
    return int(event["start_tick"] * event["duration_ns"] / max(event["end_tick"] - event["start_tick"], 1))


def _run(name: str, *flags: str) -> str:
    done = subprocess.run([tool(name), *flags], capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]
        raise DeviceError(f"Profiling failed in {name}: {last[:400]}")
    return done.stdout
