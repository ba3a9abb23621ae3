"""Assignment, fill, reading and contiguous(), on every route that the engine can take."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from shortrt.arrays.kernels.launching import find_kernels
from shortrt.hal.device import backend_of
from shortrt.hal.events import Event

from support import queues_calls


def sample(device, shape, dtype=np.float32, seed=0):
    host = np.random.default_rng(seed).integers(0, 8 if "int4" in np.dtype(dtype).name else 127, shape).astype(dtype)
    return srt.asarray(host, device=device), host


def same(x, host):
    np.testing.assert_array_equal(x.numpy(), host, strict=True)


LARGE = {
    "transpose": lambda x: x.T,
    "rotate": lambda x: x.T[::-1],
    "columns": lambda x: x[:, 1:-2],
    "step": lambda x: x[::-1, ::2],
    "short runs": lambda x: x.reshape(-1, 4)[:, :3],
    "halves": lambda x: x.reshape(2, -1)[::-1],
}


@pytest.mark.parametrize("shape", [(512, 600), (1100, 1024)], ids=["inline", "workers"])
@pytest.mark.parametrize("take", LARGE.values(), ids=LARGE)
def test_large_views(device, shape, take):
    x, host = sample(device, shape)
    same(take(x).contiguous(), take(host))
    source, values = sample(device, take(host).shape, seed=1)
    take(x)[...] = source
    take(host)[...] = values
    same(x, host)


@pytest.mark.parametrize("size", [10, 5000])
@pytest.mark.parametrize(
    ("target", "source"),
    [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[::2], np.s_[1::2]),
        (np.s_[:], np.s_[:]),
        (np.s_[:], np.s_[3:4]),
    ],
)
def test_overlap_reads_the_source_first(device, size, target, source):
    x, host = sample(device, size, np.int16)
    x[target] = x[source]
    host[target] = host[source].copy()
    same(x, host)


def test_overlap_through_two_arrays_over_one_host_buffer():
    host = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)
    expected = host.T.copy()
    srt.asarray(host, copy=False)[...] = srt.asarray(host, copy=False).T
    np.testing.assert_array_equal(host, expected)


def test_read_only_shared_memory_at_an_odd_address_as_a_source():
    host = np.frombuffer(np.random.default_rng(0).bytes(4 * 1024 * 1024 + 1), np.uint32, offset=1).reshape(1024, 1024)
    x = srt.asarray(host, copy=False)
    same(x.T.contiguous(), host.T)
    with pytest.raises(srt.ArgumentError, match="read-only"):
        x.T[...] = srt.zeros(x.shape, np.uint32)


def test_host_memory_on_either_side(device):
    x, host = sample(device, (70, 70))
    staging = srt.empty(x.shape, x.dtype, device=device, host=True)
    staging.T[...] = x
    x[::-1] = staging
    same(staging[:, ::2], host.T[:, ::2])
    same(x, host.T[::-1])


def test_between_devices(device):
    x, host = sample(device, (6, 4))
    other = srt.zeros((2, 4, 6), np.float32, device=srt.device("local-task", workers=1))
    other[:, ::-1] = x.T
    same(other, np.stack([host.T[::-1]] * 2))


def test_memory_follows_the_view_not_its_parent(device):
    def cost(action):
        before = device.memory()
        kept = action()
        device.synchronize()
        after = device.memory()
        del kept
        return after.live_bytes - before.live_bytes, after.staged_bytes - before.staged_bytes

    for rows in 200, 2000:
        x = srt.zeros((rows, 200), np.float32, device=device)
        window = x[:100, :100]
        assert cost(window.T.contiguous) == (window.nbytes, 0)
        assert cost(lambda w=window: w.copy_from(w.T)) == (0, window.nbytes)
        assert cost(lambda w=window: w.copy_from(w[0])) == (0, window[0].nbytes)
        assert cost(lambda w=window, x=x: w.copy_from(x[100:200, 100:])) == (0, 0)


def test_a_broadcast_view_cannot_be_written(device):
    x, host = sample(device, (1, 4))
    for source in 1, np.ones((3, 4), np.float32), srt.zeros((3, 4), np.float32, device=device), x:
        with pytest.raises(ValueError, match="broadcast"):
            x.broadcast_to((3, 4))[...] = source
    same(x, host)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32, np.int64, np.complex128])
def test_elements_at_odd_addresses(device, dtype):
    width = np.dtype(dtype).itemsize
    raw, host = sample(device, 50 * 60 * width + 5, np.uint8)
    x = srt.DeviceArray(raw.storage.subspan(3, raw.nbytes - 5), (50, 60), dtype)
    values = host[3:-2].view(dtype).reshape(50, 60)
    x[:, :50] = x[:, 10:].T
    values[:, :50] = values[:, 10:].T.copy()
    x[::2, ::3] = values[::2, ::3] = 7
    same(raw, host)


def test_offsets_past_what_32_bits_or_one_binding_reach(device):
    # Vulkan promises no allocation of 4 GiB, and binds only 128 MiB. Few of these pages are ever touched.
    row = (40 << 20 if device.uri.startswith("vulkan") else 600 << 20) + 8
    x = srt.empty((9, row), np.uint8, device=device)[:, -(1 << 18) :]
    source, host = sample(device, (1 << 18, 9), np.uint8)
    x.T[::-1] = source
    same(x.T[::-1].contiguous(), host)
    same(x[8], host[::-1, 8])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
class TestNibbles:
    @pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 3), (2, 5), (50, 101)])
    def test_round_trip(self, device, dtype, shape):
        host = (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 16).astype(np.uint8).view(dtype)
        x = srt.asarray(host, device=device)
        assert x.nbytes == (host.size + 1) // 2
        same(x.copy(), host)
        x.fill(5)
        same(x, np.full(shape, 5, dtype))

    @pytest.mark.parametrize("take", [lambda x: x[::-2, 2:6], lambda x: x[3], lambda x: x.T, lambda x: x[:, ::-1]])
    def test_views(self, device, dtype, take):
        x, host = sample(device, (40, 8), dtype)
        same(take(x), take(host))
        same(take(x).contiguous(), take(host))
        source, values = sample(device, take(host).shape, dtype, 1)
        for ours, theirs in (source, values), (3, 3), (values, values), (values[0], values[0]):
            take(x)[...], take(host)[...] = ours, theirs
            same(x, host)

    def test_an_odd_count_leaves_the_other_half_of_its_last_byte(self, device, dtype):
        raw = srt.full(4, 0xFF, np.uint8, device=device)
        x = srt.DeviceArray(raw.storage, (5,), dtype)
        x.fill(1)
        assert raw.numpy().tolist() == [0x11, 0x11, 0xF1, 0xFF]
        x[...] = srt.asarray(np.arange(5).astype(dtype), device=device)
        assert raw.numpy().tolist() == [0x10, 0x32, 0xF4, 0xFF]

    @pytest.mark.parametrize("key", [np.s_[:, 1:], np.s_[:, :3], np.s_[:, ::2], np.s_[0, 0]])
    def test_a_view_that_splits_a_byte_raises(self, device, dtype, key):
        with pytest.raises(ValueError, match="split a byte"):
            srt.zeros((4, 8), dtype, device=device)[key]


@contextmanager
def being_written(x):
    """Make `x` wait for a writer that ends after the block. A timer ends it too, so that a wait fails the test."""
    semaphore = backend_of(x.device).hal.create_semaphore(0)
    x.wait()._allocation.writer = writer = Event("A slow writer", semaphore, (), False, None)
    timer = threading.Timer(60, semaphore.signal, [1])
    timer.start()
    try:
        yield
        assert not writer.poll(), "the host waited"
    finally:
        timer.cancel()
        semaphore.signal(1)


@pytest.mark.parametrize("side", [3, 20, 600])
def test_copies_queue_behind_unfinished_work(device, side):
    if not queues_calls(device):
        pytest.skip("a copy on this driver waits for its operands")
    find_kernels(backend_of(device), may_compile=True)
    x, host = sample(device, (side, side))
    row = np.arange(side, dtype=np.float32)
    with being_written(x):
        before = x.T.contiguous()
        x[:, ::2] = -1
        x.T[1:] = row
        row += 1
        after = x[::-1].contiguous()
    same(before, host.T)
    host[:, ::2] = -1
    host.T[1:] = row - 1
    same(after, host[::-1])


def test_threads_write_interleaved_bytes(device):
    x = srt.zeros((2000, 4), np.uint8, device=device)

    def count(lane):
        for value in range(20):
            x[:, lane] = srt.full(2000, 50 * lane + value, np.uint8, device=device)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    same(x, np.tile(np.array([19, 69, 119, 169], np.uint8), (2000, 1)))


def test_without_a_compiler_or_a_cache(device, run_python, tmp_path):
    done = run_python(
        f"""
        import sys
        sys.modules["iree.compiler"] = None
        import numpy as np, shortrt as srt

        host = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
        x = srt.asarray(host, device={device.uri!r})
        assert (x.T.contiguous().numpy() == host.T).all()
        assert (x[::-1, ::2].numpy() == host[::-1, ::2]).all()
        for a in x, host:
            a[:, 1:] = a.T[:, :-1]
            a[5:, 3:900] = 7
            a[::9, ::20] = a[1::9, 1::20]
        assert (x.numpy() == host).all()
        """,
        env={"SHORTRT_CACHE": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.rglob("*.vmfb"))


@pytest.mark.needs_compiler
@pytest.mark.slow
def test_small_copies_compile_nothing_and_large_ones_compile_once(run_python, tmp_path):
    done = run_python(
        f"""
        import pathlib, numpy as np, shortrt as srt

        for shape in (30, 30), (1024, 1024), (7, 300, 501):
            srt.zeros(shape, np.float32).T.copy().wait()
            print(len(list(pathlib.Path({str(tmp_path)!r}).rglob("*.vmfb"))))
        """,
        env={"SHORTRT_CACHE": str(tmp_path)},
    )
    assert done.stdout.split() == ["0", "1", "1"], done.stderr
