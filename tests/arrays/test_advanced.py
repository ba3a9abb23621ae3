"""Indexing by lists, arrays and masks, against NumPy."""

import numpy as np
import pytest

import shortrt as srt

HOST = np.arange(60, dtype=np.float32).reshape(4, 3, 5)
KEYS = [[2, 0, 2], [], True, HOST > 40, (slice(None), [1, -1]), ([0, 1], ..., [[4], [3]]), (1, range(2), None)]
KEYS += [np.array([True, False, True, False]), (slice(None, None, -2), np.uint8([2]), 0)]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reading_and_writing_a_view(key, device):
    x, expected = srt.asarray(HOST, device=device)[:, ::-1], HOST.copy()[:, ::-1]
    picked = x[key]
    assert picked.device is device
    x[key] = expected[key] = -1
    np.testing.assert_array_equal(picked.numpy(), HOST[:, ::-1][key], strict=True)
    np.testing.assert_array_equal(x.numpy(), expected)
    x[key] = picked
    np.testing.assert_array_equal(x.numpy(), HOST[:, ::-1])


def test_an_array_as_its_own_index(device):
    x = srt.asarray([2, 0, 1], device=device)
    assert x[x].tolist() == [1, 2, 0]
    x[x] = x
    assert x.tolist() == [0, 1, 2]


def test_what_does_not_fit_changes_nothing(device):
    x = srt.asarray(np.int8([1, 2, 3]), device=device)
    for key, value, error in (([0, 3], 0, IndexError), ([0], 300, srt.ArgumentError), ([0, 1], [1, 2, 3], ValueError)):
        with pytest.raises(error) as caught:
            x[key] = value
        assert not isinstance(caught.value.__context__, IndexError)
    with pytest.raises(srt.ArgumentError, match=r"Cannot copy int32\[1\] into int8"):
        x[[0]] = srt.asarray(np.int32([7]), device=device)
    assert x.tolist() == [1, 2, 3]
