"""Uploads, the cost of a view against the size of its array, and what a long loop of calls leaves behind."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import iree.runtime as ireert
import numpy as np

import shortrt as srt

from benchmarks.harness import Row, interleave, resident_mib

PROGRAMS = Path(__file__).resolve().parents[2] / "programs"
CALLS = 100_000


def upload() -> Iterator[Row]:
    data, peer = np.ones(16 << 20, np.float32), ireert.get_device("local-task")
    ours, numpy, theirs = interleave(
        lambda: srt.asarray(data).wait(), data.copy, lambda: ireert.asdevicearray(peer, data)
    )
    yield Row("64 MiB upload", ours, "ndarray.copy", numpy, target=1.5)
    yield Row("64 MiB upload", ours, "iree.runtime", theirs)


def views() -> Iterator[Row]:
    large, small = srt.empty((16384, 16384), np.float32), srt.empty((16, 16), np.float32)
    times = interleave(lambda: large.view([4], [8]).storage, lambda: small.view([4], [8]).storage, inner=1000)
    yield Row("view of a 1 GiB array", times[0], "of a 1 KiB one", times[1], target=1.1)
    before = large.device.memory().live_bytes
    held = [large[row].buffer_view for row in range(1000)]
    yield Row(f"device memory of {len(held):,} views", large.device.memory().live_bytes - before, unit="B", target=0)


def growth() -> Iterator[Row]:
    add, update = srt.load(PROGRAMS / "add.mlir").add, srt.load(PROGRAMS / "cache_update.mlir").update
    x, cache = np.ones(8, np.float32), srt.zeros((16, 4), np.float32)
    loops = {"small calls": partial(add, x, x), "queued calls, never read": partial(update, cache, x[:4], 3)}
    for name, call in loops.items():
        sizes = []
        for calls in (1000, CALLS):
            for _ in range(calls):
                call()
            sizes.append(resident_mib())
        yield Row(f"growth over {CALLS:,} {name}", sizes[1] - sizes[0], unit="MiB", target=5)


def run() -> Iterator[Row]:
    yield from upload()
    yield from views()
    yield from growth()
