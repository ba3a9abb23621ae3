"""Moving bytes to, from and within a device, always waiting for the result."""

from collections.abc import Iterator

import numpy as np

import shortrt as srt

from benchmarks.harness import Row, devices, interleave


def rows(device: srt.Device, nbytes: int, size: str) -> Iterator[Row]:
    side = int((nbytes // 4) ** 0.5)
    host = np.arange(side * side, dtype=np.float32).reshape(side, side)
    x, y = srt.asarray(host, device=device), srt.zeros(host.shape, np.float32, device=device)

    def assign(source: object) -> None:
        y[...] = source
        y.wait()

    work = {
        "upload": lambda: assign(host),
        "upload into a new array": lambda: srt.asarray(host, device=device).wait(),
        "download": x.numpy,
        "copy": lambda: assign(x),
        "transpose": lambda: assign(x.T),
    }
    inner = 20 if nbytes < 1 << 20 else 1
    *times, numpy = interleave(*work.values(), host.copy, rounds=9, inner=inner)
    np.testing.assert_array_equal(y.numpy(), host.T)
    for name, seconds in zip(work, times, strict=True):
        yield Row(
            f"{device.uri}: {name}, {size}", seconds, "NumPy's copy", numpy, setting="the whole device against one core"
        )


def run() -> Iterator[Row]:
    for device in devices():
        for nbytes, size in (4 << 10, "4 KiB"), (64 << 20, "64 MiB"):
            yield from rows(device, nbytes, size)
