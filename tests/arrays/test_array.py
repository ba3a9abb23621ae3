import copy
import pickle
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt
from shortrt.dtypes import TO_HAL

from support import floats, pending


@pytest.mark.parametrize("dtype", TO_HAL, ids=str)
def test_every_dtype_round_trips_and_fills(device, dtype):
    for shape in [(), (0,), (3, 0, 2), (7,), (3, 5)]:
        data = np.resize([1, 2, 4], shape).astype(dtype)
        x = srt.asarray(data, device=device)
        assert (x.shape, x.dtype, x.ndim, x.size) == (shape, dtype, len(shape), data.size)
        assert x.numpy().dtype == dtype
        assert x.numpy().tobytes() == x.copy().numpy().tobytes() == data.tobytes()
        x.fill(1)
        assert_array_equal(x.numpy(), np.ones(shape, dtype))
        assert srt.zeros(shape, dtype, device=device).numpy().tobytes() == np.zeros(shape, dtype).tobytes()


@pytest.mark.parametrize("value", [np.int64(2**40 + 5), np.float64(0.1), 1 + 2j, np.uint64(2**64 - 2), -0.0])
def test_wide_fill_values_are_whole(device, value):
    assert srt.full(9, value, device=device).numpy().tobytes() == np.full(9, value).tobytes()


def test_a_view_is_exactly_its_window(device):
    x = srt.DeviceArray(srt.Storage.allocate(1024, device=device), (4, 4), np.float32)
    x.copy_from(floats(16).reshape(4, 4))
    assert x.storage.nbytes == 1024
    row = x.view([1], [1])
    assert (row.shape, row.storage.offset, row.storage.nbytes, row.layout) == ((1, 4), 16, 16, srt.Layout((1, 4)))
    assert "16 bytes (at offset 16 into" in repr(row.buffer_view)
    assert x.buffer_view.byte_length == 64
    part = x.view([2, 1], [1, 2]).expand_dims(0)
    assert (part.shape, part.storage.offset, part.storage.nbytes) == ((1, 1, 2), 36, 8)
    part.fill(-1)
    assert x.numpy().ravel().tolist() == [*range(9), -1, -1, *range(11, 16)]
    assert x.view([4], [0]).numpy().shape == (0, 4)
    assert x.view([], []).shape == (4, 4)
    assert str(x[::-1, 1].layout) == "(4):(-4)+12"


def test_windows_that_view_refuses(device):
    x = srt.zeros((4, 4, 2), np.float32, device=device)
    for offsets, sizes in [([3], [2]), ([-1], [1]), ([5], [0]), ([0, 4], [1, 1])]:
        with pytest.raises(IndexError, match="out of bounds for axis"):
            x.view(offsets, sizes)
    with pytest.raises(ValueError, match="not one run of memory: it takes part of axis 1"):
        x.view([0, 1], [2, 2])
    with pytest.raises(ValueError, match="part of axis 2"):
        x.view([0, 0, 0], [1, 2, 1])
    with pytest.raises(ValueError, match="axis 0 is strided"):
        x[::2].view([0], [2])
    with pytest.raises(ValueError, match="as many offsets as sizes"):
        x.view([0], [1, 1])
    with pytest.raises(srt.ArgumentError, match="contiguous"):
        _ = x.T.buffer_view


def test_storage_that_is_too_small_names_both_sizes(device):
    with pytest.raises(srt.ArgumentError, match=r"float32\[4, 4\] needs 64 bytes, but the storage has 60"):
        srt.DeviceArray(srt.Storage.allocate(60, device=device), (4, 4), np.float32)


def test_host_data_is_copied_both_ways(device):
    data = floats(8)
    x = srt.asarray(data, device=device)
    data[:] = 0
    x.numpy()[:] = 0
    np.asarray(x)[:] = 0
    assert_array_equal(x.numpy(), floats(8))
    assert srt.asarray(x) is x is x.to(device) is x.contiguous()
    for other in (srt.asarray(x, copy=True), copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert other.device is device
        assert_array_equal(other.numpy(), floats(8))
        other.fill(0)
    assert x[3].item() == 3
    assert srt.asarray(x, np.int8).numpy().tolist() == list(range(8))


def test_moving_between_any_two_devices(device):
    for other in srt.devices():
        moved = srt.asarray(floats(12).reshape(3, 4), device=device).T[::-1].to(other)
        assert moved.device is other
        assert_array_equal(moved.numpy(), floats(12).reshape(3, 4).T[::-1])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.int8, 300),
        (np.uint8, -1),
        (np.int32, 2.5),
        (np.int32, float("nan")),
        (np.int64, 2**63),
        (np.uint64, 2**64),
        (np.float16, 1e9),
        (np.float32, 2**24 + 1),
        (np.float32, 1j),
        (np.bool_, 2),
        (ml_dtypes.int4, 8),
        (ml_dtypes.float8_e4m3fn, float("inf")),
        (np.float32, np.array([0.1, 0.2])),
        (np.int8, np.array([1, 200], np.uint8)),
        (np.float32, "1"),
        (np.float32, None),
        (np.float32, np.ma.array([1, 2], np.float32, mask=[0, 1])),
    ],
    ids=repr,
)
def test_a_value_that_does_not_fit_is_not_written(dtype, value):
    x = srt.zeros(2, dtype)
    with pytest.raises(srt.ArgumentError):
        x[...] = value
    assert not x.numpy().any()


def test_values_that_fit_are_exact():
    assert srt.asarray([2**64 - 1, 1], np.uint64).numpy().tolist() == [2**64 - 1, 1]
    assert srt.asarray([2**53 + 1, 2.0], np.int64).numpy().tolist() == [2**53 + 1, 2]
    x = srt.zeros((2, 3), np.float32)
    x[0], x[1] = 0.1, np.arange(3)[None]
    assert_array_equal(x.numpy(), np.array([[0.1] * 3, [0, 1, 2]], np.float32))
    with pytest.raises(ValueError, match="could not broadcast"):
        x[...] = floats(2)
    with pytest.raises(srt.ArgumentError, match=r"Cannot copy int32\[3\] into float32\[2, 3\]"):
        x[...] = srt.zeros(3, np.int32)
    with pytest.raises(srt.ArgumentError, match="cannot hold"):
        srt.zeros(1, "U3")


@pytest.mark.parametrize("host", [False, True])
def test_map(device, host):
    x = srt.empty((4, 6), np.float32, device=device, host=host)
    expected = floats(24).reshape(4, 6)
    with x.map("w") as a:
        a[...] = expected
    with x[:2, ::-2].map("rw") as a, x[2:].map("r") as b, x[2:].map() as again:
        a += b[:, :3]
        assert np.shares_memory(b, again) == x.storage.mappable
        with pytest.raises(ValueError, match="read-only"):
            b[0, 0] = 1
    expected[:2, ::-2] += expected[2:, :3]
    with pytest.raises(ValueError, match="read-only"):
        a[0, 0] = 1
    assert_array_equal(x.numpy(), expected)


def test_mapped_memory_is_off_limits_on_every_driver(device, kit):
    x = srt.asarray(floats(32), device=device)
    head = x[:8]
    kit.add8(head, head)
    with head.map("rw") as a:
        for use in (head.numpy, lambda: x.fill(0), lambda: kit.add8(head, head), lambda: kit.add(x, x)):
            with pytest.raises(srt.ArgumentError, match="is mapped"):
                use()
        a[:] = kit.add(x[16:24], x[24:]).numpy()
    with x.map("r"):
        assert_array_equal(kit.add8(head, head).numpy(), 2 * (floats(8, 16) + floats(8, 24)))
    with pytest.raises(srt.ArgumentError, match="'r', 'rw' or 'w'"), x.map("x"):
        pass


def test_a_queued_write_keeps_the_values_it_was_given(async_device):
    x, data = srt.zeros(64, np.float32, device=async_device), floats(64)
    with pending(x):
        x.copy_from(data)
        data[:] = -1
        x[:2] = 7
    assert x.numpy().tolist() == [7, 7, *range(2, 64)]


def test_python_protocols(device):
    x = srt.asarray([[1, 2], [3, 0]], np.int32, device=device)
    assert (len(x), [row.numpy().tolist() for row in x]) == (2, [[1, 2], [3, 0]])
    assert (int(x[0, 1]), float(x[1, 0]), bool(x[1, 1]), 3 in x, 9 in x) == (2, 3.0, False, True, False)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError):
        len(x[0, 0])
    with pytest.raises(ValueError, match="size 1"):
        x.item()


def test_an_integer_for_every_axis_gives_a_copy_as_in_numpy(device):
    data = np.arange(12).reshape(3, 4)
    x = srt.asarray(data, device=device)
    for a in (x, data):
        a[0, 0], a[-1, np.int8(1)] = a[-1, np.int8(1)], a[0, 0]
        a[1][0], a[1][2] = a[1][2], a[1][0]
        a[2, 3] += 100
        random.Random(0).shuffle(a[:, 2])
        a[0, ::-1] = list(a[0])
        element, view, whole = a[1, 1], a[1, 1, ...], a[1, 1, ...][()]
        view.fill(-1)
        element += 1
        assert (element, a[1, 1], whole) == (6, -1, 5)
        a[...] = np.random.default_rng(0).permutation(a)
    assert_array_equal(x.numpy(), data)
