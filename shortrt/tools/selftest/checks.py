"""The checks of one device against NumPy, and its timings. They run in a child process, and report as they go."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import asarray, zeros
from shortrt.compiler import CompilerMissing
from shortrt.dtypes import Array
from shortrt.errors import DeviceError, Error
from shortrt.execution.program import Program
from shortrt.hal.device import Device, device
from shortrt.loading import load
from shortrt.tools.selftest import PROGRAM

_TIMED_BYTES = 32 << 20
_TIMED_SECONDS = 0.3


class Checks:
    """A check raises if it fails. A timing gives its figure."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._rng = np.random.default_rng(0)

    @cached_property
    def _device(self) -> Device:
        return device(self._uri)

    @cached_property
    def _program(self) -> Program:
        return load(PROGRAM, self._device)

    def _sample(self, *shape: int) -> tuple[DeviceArray, Array]:
        """Small whole numbers, whose sums and products are exact in any order."""
        host = self._rng.integers(-8, 9, shape).astype(np.float32)
        return asarray(host, device=self._device), host

    def transfers(self) -> None:
        for nbytes in (1, 9, 4099, (9 << 20) + 3):
            host = self._rng.integers(0, 256, nbytes, np.uint8)
            x = asarray(host, device=self._device)
            _expect(x.copy(), host)
            x[1:-2].fill(7)
            host[1:-2] = 7
            _expect(x, host)

    def views(self) -> None:
        x, host = self._sample(96, 80)
        for key in (np.s_[3], np.s_[5:50, 7:9], np.s_[::-1, ::3]):
            _expect(x[key].T.contiguous(), host[key].T)
        x[::2, 1::2], host[::2, 1::2] = x[1::2, ::2], host[1::2, ::2]
        _expect(x, host)

    def calls(self) -> None:
        x, host = self._sample(96, 80)
        _expect(self._program.add(x[1], x[:80, 3]), host[1] + host[:80, 3])
        _expect(self._program.add(x[0, :0], x[1, :0]), host[0, :0])

    def barriers(self) -> None:
        (x, a), (y, b) = self._sample(1 << 16), self._sample(1 << 16)
        results = []
        for step in range(16):
            results.append((self._program.add(x, y), a + b))
            self._program.add_into(x, y)
            a += b
            y[step:].fill(step)
            b[step:] = step
        for got, expected in (*results, (x, a)):
            _expect(got, expected)

    def threads(self) -> None:
        program, total = self._program, zeros(1024, np.float32, device=self._device)

        def work(value: int) -> None:
            mine = np.full(1024, value, np.float32)
            for _ in range(8):
                program.add_into(total, mine)
                _expect(program.add(mine, mine), 2 * mine)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, (1, 2, 3, 4)))
        _expect(total, np.full(1024, 80))

    def state(self) -> None:
        x, host = self._sample(8)
        totals = [self._program.running_total(x) for _ in range(16)]
        for count, total in enumerate(totals, 1):
            _expect(total, count * host)

    def reduction(self) -> None:
        x, host = self._sample(8, 1024)
        _expect(self._program.row_sums(x), host.sum(1))
        x, host = self._sample(2, 2, 5, 9)
        _expect(self._program.softmax(x), np.exp(host) / np.exp(host).sum(1, keepdims=True), 1e-4)

    def product(self) -> None:
        (x, a), (y, b) = self._sample(64, 128), self._sample(128, 96)
        _expect(self._program.product(x, y), a @ b)

    def latency(self) -> float:
        x, add = self._sample(8)[0], self._program.add
        return _seconds(lambda: add(x, x).wait())

    def upload(self) -> float:
        x, host = zeros(_TIMED_BYTES, np.uint8, device=self._device), np.ones(_TIMED_BYTES, np.uint8)

        def send() -> None:
            x[...] = host
            x.wait()

        return _TIMED_BYTES / _seconds(send)

    def download(self) -> float:
        return _TIMED_BYTES / _seconds(zeros(_TIMED_BYTES, np.uint8, device=self._device).numpy)


def _expect(result: DeviceArray, expected: Array, tolerance: float = 0) -> None:
    got = result.numpy()
    if got.shape != expected.shape:
        raise DeviceError(f"the result has the shape {got.shape}, and NumPy's has {expected.shape}")
    if (wrong := np.flatnonzero(~np.isclose(got, expected, rtol=tolerance, atol=0))).size:
        at = wrong[0]
        raise DeviceError(
            f"{wrong.size} of {got.size} values are wrong: element {at} is {got.flat[at]}, not {expected.flat[at]}"
        )


def _seconds(work: Callable[[], object]) -> float:
    """The median, after one run to warm up."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < _TIMED_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(uri: str, *names: str) -> None:
    checks = Checks(uri)
    for name in names:
        outcome: tuple[str, str, float | None]
        try:
            outcome = "ok", "", getattr(checks, name)()
        except CompilerMissing:
            outcome = "skipped", "it needs IREE's compiler", None
        except Error as error:
            outcome = "failed", " ".join(str(error).splitlines()), None
        sys.stdout.write(f"\n{json.dumps(['check', name, *outcome])}\n")
        sys.stdout.flush()
