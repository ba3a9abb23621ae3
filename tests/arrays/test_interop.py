import gc
import weakref

import iree.runtime
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt

from support import floats

VIEWS = [np.s_[...], np.s_[1:], np.s_[::2, 1::3], np.s_[::-1, 2], np.s_[1, 1, ...], np.s_[:0]]


@pytest.fixture
def cpu(device):
    if not device.uri.startswith("local"):
        pytest.skip("only CPU devices share host memory")
    return device


@pytest.mark.parametrize("key", VIEWS, ids=str)
def test_dlpack_both_ways(device, key):
    data, shares = floats(24).reshape(4, 6), device.uri.startswith("local")
    x = srt.asarray(data, device=device)
    exported, copied, imported = (
        np.from_dlpack(x[key]),
        np.from_dlpack(x[key], copy=True),
        srt.from_dlpack(data[key], device=device),
    )
    before = data[key].copy()
    assert_array_equal(exported, before)
    assert_array_equal(imported.numpy(), before)
    x.fill(-1)
    imported.fill(-2)
    assert_array_equal(copied, before)
    assert_array_equal(exported, np.full_like(before, -1) if shares else before)
    expected = floats(24).reshape(4, 6)
    expected[key] = -2 if shares else before
    assert_array_equal(data, expected)


def test_copy_false_shares_or_raises(device):
    x = srt.zeros(4, np.float32, device=device)
    if device.uri.startswith("local"):
        np.asarray(x, copy=False)[0] = np.from_dlpack(x, copy=False)[1] = 5
        assert x.numpy().tolist() == [5, 5, 0, 0]
    else:
        for refused, error in [
            (lambda: np.from_dlpack(x, copy=False), BufferError),
            (lambda: np.asarray(x, copy=False), ValueError),
            (lambda: srt.asarray(floats(4), device=device, copy=False), srt.ArgumentError),
        ]:
            with pytest.raises(error):
                refused()
    for data, dtype in [([1, 2], None), (floats(4), np.int32), (floats(4).astype(">f4"), None), (x, np.int8)]:
        with pytest.raises(srt.ArgumentError):
            srt.asarray(data, dtype, device=device, copy=False)


@pytest.mark.parametrize("skip", [0, 1, 4, 16])
def test_calls_on_shared_memory_are_in_order_at_any_alignment(cpu, kit, skip):
    data = floats(64)
    x = srt.asarray(data[skip : skip + 32], device=cpu, copy=False)
    y = kit.slow(x, 1.0, 20_000)
    data += 1
    kit.accumulate(x, y)
    assert_array_equal(data[skip : skip + 32], 2 * floats(32, skip) + 1)
    assert data[skip + 32] == skip + 33


def test_two_imports_of_one_memory_know_that_they_overlap(cpu):
    data = floats(1 << 18)
    srt.from_dlpack(data[1:], device=cpu).copy_from(srt.from_dlpack(data[:-1], device=cpu))
    assert_array_equal(data[1:], floats((1 << 18) - 1))


def test_read_only_memory_is_never_written(cpu, any_kit):
    data = floats(8)
    data.flags.writeable = False
    x = srt.from_dlpack(data, device=cpu)
    for write in (lambda: x.fill(0), lambda: x.copy_from(x.copy()), lambda: any_kit.accumulate(x, floats(8))):
        with pytest.raises(srt.ArgumentError, match="read-only"):
            write()
    assert any_kit.patch(x, [9, 9]).numpy().tolist() == [0, 1, 9, 9, 4, 5, 6, 7]
    assert not np.from_dlpack(x).flags.writeable
    assert_array_equal(data, floats(8))


def test_the_owner_lives_as_long_as_any_user_and_no_longer(cpu):
    data = floats(1 << 16)
    alive = weakref.ref(data)
    exported = np.from_dlpack(srt.from_dlpack(data, device=cpu)[5:])
    result = np.from_dlpack(srt.asarray(floats(1 << 16), device=cpu))
    del data
    gc.collect()
    srt.zeros(1 << 16, np.float32, device=cpu)
    assert alive() is not None
    assert exported[0] == result[5] == 5
    del exported
    assert alive() is None


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.bool_, np.complex64])
def test_dlpack_keeps_types_that_numpy_cannot_carry(device, dtype):
    class Other:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    data = floats(6).astype(dtype)
    back = srt.from_dlpack(Other(srt.asarray(data, device=device)))
    assert (back.dtype, back.numpy().tobytes()) == (data.dtype, data.tobytes())


@pytest.mark.slow
def test_pytorch(run_on):
    run_on("""
        import ml_dtypes, pytest, torch
        shares = device.uri.startswith("local")
        if device.uri.startswith(("cuda", "hip")) and not torch.cuda.is_available():
            sys.exit()  # this PyTorch cannot take their memory
        for dtype, ours in [(torch.float32, np.float32), (torch.bfloat16, ml_dtypes.bfloat16)]:
            t = torch.arange(24).reshape(4, 6).to(dtype)
            x = srt.from_dlpack(t.T[1::2], device=device)
            assert x.dtype == ours and x.numpy().astype(float).tolist() == t.T[1::2].tolist()
            back = torch.from_dlpack(x[1:])
            assert back.dtype == dtype and back.tolist() == t.T[3::2].tolist()
            x.fill(9)
            assert (t[0, 1] == 9) == shares and (back[0, 0] == 9) == (shares or back.is_cuda)
            assert srt.asarray(t, device=device).numpy().astype(float).tolist() == t.tolist()
            x[...] = t.T[::2]
            assert srt.compare(x, t.T[::2]) and not srt.compare(x, t.T[::2] + 1)
        assert load_kit(device).add(torch.ones(3), torch.ones(6)[::2]).numpy().tolist() == [2, 2, 2]
        data = floats(6).reshape(2, 3)
        for dtype in (np.float32, ml_dtypes.bfloat16):
            x = srt.asarray(data, dtype, device=device)
            for key in (np.s_[::-1], np.s_[:, ::-2], np.s_[1:0:-1, 0], np.s_[0:0:-1]):
                for take in (torch.from_dlpack, torch.as_tensor, lambda view: torch.from_dlpack(view.__dlpack__())):
                    assert take(x[key]).tolist() == data[key].tolist()
        assert torch.from_dlpack(x[::-1], device="cpu", copy=True).tolist() == data[::-1].tolist()
        with pytest.raises(BufferError, match="Allow a copy"):
            torch.from_dlpack(x[::-1], copy=False)
    """)


def test_numpy_computes_on_the_host(device):
    data = floats(6, 1).reshape(2, 3)
    x = srt.asarray(data, device=device)
    for compute in (np.sqrt, np.mean, lambda a: a @ a.T, lambda a: 2 * a - a[0] > 3, lambda a: np.stack([a, data])):
        assert type(compute(x)) is type(compute(data))
        assert_array_equal(compute(x), compute(data))
    for view in (np.reshape(x, 6), np.transpose(x), np.atleast_2d(x)):  # in NumPy, a write to these would reach x
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 99
    assert f"{x[0, 1]:.2f}" == f"{data[0, 1]:.2f}"
    with pytest.raises(srt.ArgumentError, match="bitcast"):
        x.view(np.int32)
    assert np.shape(x) == (2, 3)
    assert np.shares_memory(x, x.T[1])
    assert not np.shares_memory(x[:, ::2], x[:, 1])
    assert not np.shares_memory(x, x.copy())
    assert np.linalg.qr(x).R.shape == (2, 3)
    assert_array_equal(x.numpy(), data)


def test_numpy_writes_reach_the_device(device):
    data = floats(6)
    x = same = srt.asarray(data, device=device)
    for a in (x, data):
        a += 1
        a[::2] *= 2
        assert np.negative(a, out=a) is a
        np.add.at(a, [0, 0], 1)
        np.copyto(a[4:], 7)
    assert x is same
    assert_array_equal(x.numpy(), data)
    with pytest.raises(ValueError, match="read-only"):
        np.cumsum(data, 0, None, x)


def test_iree_runtime_arrays_are_accepted(kit):
    theirs = iree.runtime.asdevicearray(iree.runtime.get_device("local-sync"), floats(8))
    assert_array_equal(srt.asarray(theirs, device=kit.device).numpy(), floats(8))
    assert_array_equal(kit.add8(theirs, theirs).numpy(), 2 * floats(8))
