"""DLPack with the memory of CUDA and HIP. The tests whose names have "computes" need a device that runs kernels."""

import gc

import ml_dtypes
import numpy as np
import pytest
from call_models import DIVISION, load_model, operands
from gpu_library import Library

import shortrt as srt
from shortrt.arrays.array import wrap
from shortrt.hal.allocation import Allocation
from shortrt.hal.device import backend_of

from support import floats

READ_ONLY, IS_COPIED = 1, 2


@pytest.fixture
def other(device):
    if device.uri not in ("cuda", "hip"):
        pytest.skip("only CUDA and HIP share their memory")
    srt.zeros(1, device=device).wait()
    library = Library(device.uri)
    yield library
    library.wait()


def test_an_import_is_the_same_memory_and_stays_in_order(device, other):
    tensor = other.tensor(floats(32))
    x = srt.from_dlpack(tensor)
    assert x.device is device and x.tolist() == floats(32).tolist()
    tensor.write(floats(32, 100))
    assert x.tolist() == floats(32, 100).tolist()
    before = tensor.start_reading()
    x[3:].fill(7)
    assert tensor.tolist() == [100, 101, 102] + [7] * 29
    assert before.tolist() == floats(32, 100).tolist()


def test_an_export_is_the_same_memory_and_stays_in_order(device, other):
    x = srt.zeros(1 << 20, np.float32, device=device)
    x.fill(2)
    tensor = other.from_dlpack(x[-4:])
    assert tensor.tolist() == [2] * 4
    tensor.write(floats(4))
    assert x[-5:].tolist() == [2, 0, 1, 2, 3]
    before = tensor.start_reading()
    x.fill(5)
    assert (tensor.tolist(), before.tolist()) == ([5] * 4, [0, 1, 2, 3])


def test_views_keep_their_offsets_and_strides(device, other):
    data = floats(24).reshape(4, 6)
    x, tensor = srt.asarray(data, device=device), other.tensor(data)
    for key in (np.s_[1:], np.s_[1::2, 1::3], np.s_[2, 3, ...], np.s_[:, None, 5]):
        view = data[key]
        exported = other.from_dlpack(x[key], copy=False)
        assert (exported.tolist(), exported.flags) == (view.tolist(), 0)
        strides = [stride // 4 for stride in view.strides]
        assert srt.from_dlpack(tensor.view(int(view.flat[0]), view.shape, strides)).tolist() == view.tolist()
    assert other.from_dlpack(x.T).tolist() == data.T.tolist()
    assert other.from_dlpack(x[:0]).shape == [0, 6]
    assert srt.from_dlpack(tensor.view(0, (0, 6), (6, 1))).shape == (0, 6)


def test_a_type_that_numpy_lacks_goes_there_and_back(device, other):
    x = srt.asarray(floats(5).astype(ml_dtypes.bfloat16), device=device)
    back = srt.from_dlpack(tensor := other.from_dlpack(x))
    assert (tensor.code, back.dtype, back.tolist()) == (4, x.dtype, [0, 1, 2, 3, 4])
    assert np.shares_memory(x, back) and not np.shares_memory(x[:2], back[2:])


def test_two_imports_of_one_memory_know_that_they_overlap(other):
    tensor = other.tensor(floats(64))
    srt.from_dlpack(tensor.view(1, (63,), (1,))).copy_from(srt.from_dlpack(tensor.view(0, (63,), (1,))))
    assert tensor.tolist() == [0, *range(63)]


def test_copies_are_apart(device, other):
    tensor, x = other.tensor(floats(8)), srt.asarray(floats(8), device=device)
    copies = [srt.asarray(tensor, device=device), srt.from_dlpack(tensor, copy=True)]
    exported = other.from_dlpack(x, copy=True)
    on_host = [np.from_dlpack(x), np.from_dlpack(x, device="cpu")]
    tensor.write(floats(8, 9))
    x.fill(9)
    assert exported.flags == IS_COPIED
    assert all(each.tolist() == floats(8).tolist() for each in (*copies, exported, *on_host))
    assert srt.asarray(tensor, device=device, copy=False).tolist() == floats(8, 9).tolist()


def test_what_cannot_be_done_raises(device, other):
    x, tensor = srt.asarray(floats(8), device=device), other.tensor(floats(8))
    with pytest.raises(BufferError, match="Allow a copy"):
        other.from_dlpack(x[::-1], copy=False)
    with pytest.raises(BufferError, match="cannot be exported to"):
        x.__dlpack__(dl_device=(other.place[0], 5))
    for stream in (-2, "default", 1 - other.default_stream):
        with pytest.raises(ValueError, match="no stream"):
            x.__dlpack__(stream=stream)
    with pytest.raises(srt.ArgumentError, match="needs a copy"):
        srt.asarray(tensor, np.int32, device=device, copy=False)
    tensor.flags = READ_ONLY
    with pytest.raises(srt.ArgumentError, match="read-only"):
        srt.from_dlpack(tensor).fill(0)
    assert other.from_dlpack(srt.from_dlpack(tensor)).flags == READ_ONLY


def test_an_import_is_given_back_with_its_last_user(other):
    view = srt.from_dlpack(other.tensor(floats(8)))[2:]
    again = other.from_dlpack(view)
    del view
    assert len(other.lent) == 1 and again.tolist() == floats(6, 2).tolist()
    again.give_back()
    assert not other.lent


def test_an_export_lives_until_it_is_given_back(device, other):
    device.synchronize()
    gc.collect()  # what earlier tests have left
    live = device.memory().live_bytes
    tensor = other.from_dlpack(srt.asarray(floats(1000), device=device))
    srt.asarray(floats(1000), device=device).__dlpack__()  # which nobody takes
    assert device.memory().live_bytes == live + 4000
    assert tensor.tolist() == floats(1000).tolist()
    tensor.give_back()
    assert device.memory().live_bytes == live


def test_what_a_replay_computes_is_not_overwritten_while_anything_reads_it(device, other):
    divide, (a, ones, _) = load_model(DIVISION, device), operands(16)
    for _ in range(3):
        divide(a, ones).wait()
    tensor, view = other.from_dlpack(divide(a, ones)), divide(a, ones).buffer_view
    values = tensor.start_reading()
    tensor.give_back()
    later = [divide(-a, ones).wait() for _ in range(4)]
    other.wait()
    assert values.tolist() == a.tolist() and later[-1].tolist() == (-a).tolist()
    held = wrap(Allocation(backend_of(device), view.get_buffer(), a.nbytes, "a view"), 0, later[0].layout, a.dtype)
    assert held.tolist() == a.tolist()


def test_a_model_computes_on_tensors_where_they_lie(device, other):
    divide, (a, ones, with_zero) = load_model(DIVISION, device), operands(16)
    tensor, staged = other.tensor(a), device.memory().staged_bytes
    for step in range(5):  # the later calls are replays
        y = other.from_dlpack(divide(tensor, ones), copy=False)
        tensor.write(a + step + 1)
        assert y.tolist() == (a + step).tolist()
    assert device.memory().staged_bytes == staged and not other.lent
    assert divide(tensor.view(1, (5,), (3,)), ones[:5]).tolist() == (a + 5)[1::3].tolist()
    with pytest.raises(srt.ArgumentError, match="Div ratio"):
        other.from_dlpack(divide(tensor, with_zero))
    with pytest.raises(srt.ArgumentError, match=r"must be int32\[\?\], but got float32\[16\]"):
        divide(other.tensor(floats(16)), ones)


def test_a_program_computes_without_changing_a_tensor(any_kit, other):
    tensor = other.tensor(floats(8))
    patched = any_kit.patch(tensor, [9, 9])
    any_kit.accumulate(tensor, floats(8))
    assert other.from_dlpack(patched, copy=False).tolist() == [0, 1, 9, 9, 4, 5, 6, 7]
    assert tensor.tolist() == floats(8).tolist()

    shared = srt.from_dlpack(tensor)
    tensor.write(floats(8, 1))
    any_kit.accumulate(shared, floats(8))
    assert tensor.tolist() == (2 * floats(8) + 1).tolist()
    assert other.from_dlpack(shared[::-1]).tolist() == (2 * floats(8) + 1)[::-1].tolist()
