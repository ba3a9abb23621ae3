"""Only IREE's own thread may make a Vulkan device's work ready."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt
from shortrt.hal import single_queue
from shortrt.hal.device import backend_of
from shortrt.hal.runtime import rt


@pytest.mark.needs_compiler
def test_more_transfers_than_iree_has_slots(device, monkeypatch):
    """The race is too rare to wait for, so this also checks that none of the calls that cause it is made."""

    def scatter(x, rows):
        for at in range(0, len(rows), 2):
            rows[at] = x
            rows[at + 1].fill(at)

    host, expected = np.arange(8, dtype=np.float32), np.empty((200, 8), np.float32)
    scatter(host, expected)
    x = srt.asarray(host, device=device)
    direct, replayed = (srt.zeros(expected.shape, np.float32, device=device) for _ in range(2))
    command = srt.record(scatter, x, replayed)
    prepare, names = backend_of(device).prepare_hal, []
    monkeypatch.setattr(
        backend_of(device), "prepare_hal", lambda name, *rest: names.append(name) or prepare(name, *rest)
    )
    for run, rows in ((scatter, direct), (command, replayed)):
        names.clear()
        run(x, rows)
        if backend_of(device).driver == "vulkan":
            assert [name for name in names if name.startswith("device.queue")] == ["device.queue.execute"] * len(rows)
        assert_array_equal(rows.numpy(), expected)


@pytest.mark.parametrize("nbytes", [3, 100, 70_001])
def test_an_update_from_a_programs_own_memory(device, nbytes):
    x, source = srt.zeros(nbytes + 12, np.uint8, device=device).wait(), rt.VmBuffer(nbytes + 4)
    data = np.frombuffer(source, np.uint8)
    data[:] = np.arange(len(data)) % 251
    done = rt.HalFence.create_at(backend_of(device).hal.create_semaphore(0), 1)
    where = source, 4, x.storage._allocation.buffer, 8, nbytes, 0
    native, *arguments = single_queue.prepare_transfer(
        backend_of(device), "device.queue.update", backend_of(device).queue.no_fence, done, *where
    )
    native(*arguments)
    done.wait()
    assert_array_equal(x.numpy(), np.pad(data[4:], (8, 4)))
