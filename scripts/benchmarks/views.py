"""Views, strided copies and packing on local-task, against NumPy."""

from collections.abc import Callable, Iterator
from timeit import Timer
from typing import Any

import numpy as np

import shortrt as srt
from shortrt.dtypes import Array

from benchmarks.harness import Row, interleave

VIEWS = ("x[3]", "x[1:9]", "x[..., 1]", "x[1:, ::2]", "x[2:9, None, ::-1, 4]")

# Each takes a square array to a view of half of it or more.
COPIES: dict[str, Callable[[Any], Any]] = {
    "x[:, :n/2]": lambda x: x[:, : len(x) // 2],
    "x[::2]": lambda x: x[::2],
    "x[:, ::2]": lambda x: x[:, ::2],
    "x[::-1, ::-1]": lambda x: x[::-1, ::-1],
    "x.T[:n/2]": lambda x: x.T[: len(x) // 2],
    "runs of 4": lambda x: x.reshape(-1, 8)[:, :4],
    "x[0] broadcast": lambda x: x[0].broadcast_to(x.shape) if hasattr(x, "layout") else np.broadcast_to(x[0], x.shape),
}


def run() -> Iterator[Row]:
    yield from views()
    yield from transposes()
    yield from strided_copies()
    yield from packing()
    yield from scaling()


_THREADS = "all cores against one"


def sample(shape: tuple[int, ...], dtype: Any = np.float32) -> tuple[srt.DeviceArray, Array]:
    host = np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(dtype)
    return srt.asarray(host), host


def views() -> Iterator[Row]:
    count = 5000
    for view in VIEWS:
        ours, numpy = (Timer(view, globals={"x": x}) for x in sample((16, 16, 16)))
        times = interleave(lambda t=ours: t.timeit(count), lambda t=numpy: t.timeit(count))  # type: ignore[misc]
        yield Row(f"view {view}", times[0] / count, "NumPy", times[1] / count, target=20)


def gather(name: str, view: srt.DeviceArray, host: Array, target: float) -> Row:
    inner = max(1, (24 << 20) // host.nbytes)
    ours, numpy = interleave(lambda: view.contiguous().wait(), lambda: np.ascontiguousarray(host), inner=inner)
    np.testing.assert_array_equal(view.contiguous().numpy(), host)
    return Row(name, ours, "NumPy", numpy, target=target, setting=_THREADS)


def scatter(name: str, view: srt.DeviceArray, host: Array) -> Row:
    source, values = sample(host.shape, host.dtype)

    def assign() -> None:
        view[...] = source
        view.wait()

    ours, numpy = interleave(assign, lambda: host.__setitem__(..., values), inner=max(1, (24 << 20) // host.nbytes))
    return Row(name, ours, "NumPy", numpy, target=1.2, setting=_THREADS)


def transposes() -> Iterator[Row]:
    x, host = sample((4096, 4096))
    yield gather("transpose 4096×4096 float32", x.T, host.T, 0.5)
    x, host = sample((1080, 1920, 3), np.uint8)
    yield gather("HWC to CHW, 1080×1920×3 uint8", x.transpose(2, 0, 1), host.transpose(2, 0, 1), 1.2)
    x, host = sample((3,) * 12)
    yield gather("reverse 12 axes of 3, float32", x.T, host.T, 1.2)


def strided_copies() -> Iterator[Row]:
    for side in 728, 2912:  # half of the smaller is just over 1 MiB
        x, host = sample((side, side))
        for name, take in COPIES.items():
            size = f"{take(host).nbytes / 2**20:.0f} MiB"
            yield gather(f"gather {name}, {size}", take(x), take(host), 1.2)
            if take(host).flags.writeable:
                yield scatter(f"scatter {name}, {size}", take(x), take(host))


def packing() -> Iterator[Row]:
    def by_numpy(host: Array) -> Array:
        n, c, h, w = host.shape
        padded = np.pad(host, ((0, 0), (0, -c % 16), (0, 0), (0, 0))) if c % 16 else host
        return np.ascontiguousarray(padded.reshape(n, -1, 16, h, w).transpose(0, 1, 3, 4, 2))

    def row(x: srt.DeviceArray, host: Array) -> Row:
        ours, numpy = interleave(lambda: srt.pack(x, "nChw16c").wait(), lambda: by_numpy(host))
        np.testing.assert_array_equal(srt.pack(x, "nChw16c").numpy(), by_numpy(host))
        return Row(f"pack {'×'.join(map(str, x.shape))} to nChw16c", ours, "NumPy", numpy, target=1.0, setting=_THREADS)

    for shape in (8, 64, 56, 56), (8, 60, 56, 56), (8, 3, 224, 224):
        yield row(*sample(shape))


def scaling() -> Iterator[Row]:
    """What a copy costs depends on the view, not on its parent."""
    small, large = (srt.zeros((rows, 2048), np.float32)[:1024, :1024].T for rows in (2048, 20480))
    times = interleave(lambda: large.contiguous().wait(), lambda: small.contiguous().wait(), inner=3)
    yield Row("transposed window of a 10× larger parent", times[0], "1× parent", times[1], target=1.2)

    def allocated() -> int:
        report = large.device.memory()
        return report.live_bytes + report.staged_bytes

    before = allocated()
    output = large.contiguous().wait()
    yield Row("memory of that copy", allocated() - before, "its output", output.nbytes, unit="B", target=2)
