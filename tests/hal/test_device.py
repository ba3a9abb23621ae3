import pickle

import numpy as np
import pytest

import shortrt as srt

from support import floats, pending


def test_one_object_for_each_uri_and_options(device):
    assert srt.device(device.uri) is device is srt.device(device) is pickle.loads(pickle.dumps(device))
    assert srt.device("local-task://0") is srt.device() is srt.zeros(1).device
    assert srt.device(workers=1) is srt.device("local-task", workers=1) is not srt.device()
    assert device in srt.devices()


def test_listed_devices_all_work():
    for device in srt.devices():
        assert srt.asarray([1, 2], device=device).numpy().tolist() == [1, 2]


def test_listing_leaves_no_gpu_open(run_python):
    done = run_python("""
        import time, shortrt as srt
        found = srt.devices()
        assert [srt.device(device.uri) for device in found] == found
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.05  # an open lavapipe device spins
        assert all(srt.zeros(3, device=device).numpy().tolist() == [0, 0, 0] for device in found)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_workers_sets_the_thread_count(run_python):
    done = run_python("""
        import os, shortrt as srt
        srt.device("local-sync")
        for workers in (3, 1, 5):
            before = set(os.listdir("/proc/self/task"))
            srt.zeros(4, device=srt.device(workers=workers))
            print(len(set(os.listdir("/proc/self/task")) - before) - workers)
    """)
    assert len(set(done.stdout.split())) == 1, done


@pytest.mark.parametrize(
    ("uri", "why"), [("tpu", "no driver named 'tpu'"), ("local-task://7", "finds 1 device"), ("hip://99", "hip://99")]
)
def test_a_missing_device_says_why_and_what_there_is(uri, why):
    with pytest.raises(srt.DeviceError, match=f"(?s){why}.*These open here: local-task, local-sync"):
        srt.device(uri)


@pytest.mark.parametrize(("uri", "workers"), [("local-task", 0), ("local-task", 1.5), ("local-sync", 2), (3, None)])
def test_bad_options(uri, workers):
    with pytest.raises(srt.ArgumentError):
        srt.device(uri, workers=workers)


def test_memory_follows_allocations_but_not_views(device, kit):
    before = device.memory()
    x = srt.zeros(1 << 18, np.float32, device=device)
    views = [x[at:] for at in range(100)]
    y = kit.add(x, x).wait()
    during = device.memory()
    assert during.live_bytes - before.live_bytes == 2 << 20
    assert during.staged_bytes == before.staged_bytes
    assert {"zeros()", "add()"} <= {row.origin for row in during.allocations if row.nbytes == 1 << 20}
    assert "1,048,576  add()" in str(during)
    kit.add(x[1:], x[:-1]).wait()
    assert device.memory().staged_bytes - before.staged_bytes == (1 << 20) - 4
    del x, y, views
    after = device.memory()
    assert after.live_bytes <= before.live_bytes
    assert after.peak_bytes >= during.live_bytes


def test_memory_shows_pending_work(async_device, kit):
    x = srt.asarray(floats(777), device=async_device)
    with pending(x):
        y = kit.add(x, x)
        rows = {row.origin: row.pending for row in async_device.memory().allocations if row.nbytes == y.nbytes}
    assert rows == {"asarray()": ("gate()", "add()"), "add()": ("add()",)}


def test_more_than_a_gpu_has_is_refused_in_our_words(device):
    if device.uri.startswith("local"):
        pytest.skip("the next test has the CPU")
    with pytest.raises(srt.DeviceError, match=r"1,099,511,627,776 bytes .*(more memory than it has|that much memory)"):
        srt.empty(1 << 40, np.uint8, device=device)


@pytest.mark.parametrize("shape", [1 << 45, (1 << 40, 1 << 40), 1 << 70, (1,) * 65])
def test_an_impossible_array_is_refused_at_once(device, shape):
    with pytest.raises(srt.Error, match=r"Cannot allocate|at most 64 axes|fewer than 2"):
        srt.empty(shape, np.float32, device=device)
    assert srt.zeros(2, device=device).numpy().tolist() == [0, 0]
