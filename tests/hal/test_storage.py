import pickle

import numpy as np
import pytest

import shortrt as srt
from shortrt.hal import copies
from shortrt.hal.spans import buffer

from support import pending


def as_array(storage):
    return srt.DeviceArray(storage, storage.nbytes, np.uint8)


def test_subspans_are_real_and_nest(device):
    storage = srt.Storage.allocate(1024, device=device)
    inner = storage.subspan(64, 512).subspan(16, 32)
    assert (inner.offset, inner.nbytes, inner.device) == (80, 32, device)
    assert "32 bytes (at offset 80 into" in repr(buffer(inner))
    assert inner == storage.subspan(80, 32) != storage
    for offset, nbytes in [(-1, 4), (0, -1), (1021, 4), (1025, 0)]:
        with pytest.raises(srt.ArgumentError, match="do not lie in 1024 bytes"):
            storage.subspan(offset, nbytes)


def test_facts(device):
    on_device, on_host = (srt.Storage.allocate(8, device=device, host=host) for host in (False, True))
    assert on_host.mappable
    assert on_device.mappable == device.uri.startswith("local")
    assert "DEVICE_LOCAL" in on_device.memory_type
    assert "DISPATCH_STORAGE" in on_device.usage
    assert "MAPPING" in on_host.usage
    assert on_device.access == "ALL"


def test_hexdump_and_pickle(device):
    storage = srt.asarray(np.frombuffer(b"shortrt\0" * 3, np.uint8), device=device).storage
    assert pickle.loads(pickle.dumps(storage)).hexdump(18).splitlines() == [
        "00000000  73 68 6f 72 74 72 74 00 73 68 6f 72 74 72 74 00  |shortrt.shortrt.|",
        "00000010  73 68                                            |sh|",
        "... 6 more bytes",
    ]


@pytest.mark.parametrize("pattern", [b"a", b"ab", b"abcd", b"abab", b"abcdefgh", bytes(range(16))])
def test_queued_fills_of_any_pattern_and_alignment(async_device, pattern):
    x = srt.zeros(4096, np.uint8, device=async_device)
    expected = np.zeros(4096, np.uint8)
    with pending(x):
        for at, (skip, count) in enumerate((skip, count) for skip in range(4) for count in (1, 3, 9, 13)):
            start, nbytes = at * 256 + skip, count * len(pattern)
            copies.fill(x.storage.subspan(start, nbytes), pattern)
            expected[start : start + nbytes] = np.frombuffer(pattern * count, np.uint8)
    np.testing.assert_array_equal(x.numpy(), expected)


def test_transfers_larger_than_a_staging_buffer(device, monkeypatch):
    monkeypatch.setattr(copies, "CHUNK", 1000)
    data = np.random.default_rng(0).integers(0, 255, (3, 700, 5), np.uint8)[:, ::-1]
    storage = srt.Storage.allocate(data.nbytes, device=device)
    copies.upload(storage, data)
    np.testing.assert_array_equal(as_array(storage).numpy(), data.ravel())
