import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shortrt as srt

from support import compile_elsewhere, floats


def on(program, data):
    return srt.asarray(data, device=program.device)


@pytest.mark.parametrize("key", [np.s_[:8], np.s_[16:24], np.s_[1:9], np.s_[4:12], np.s_[1::4], np.s_[9:1:-1]], ids=str)
def test_any_view_can_be_read_and_written(any_kit, key):
    data = floats(32)
    x = on(any_kit, data)
    for add in (any_kit.add, any_kit.add8, any_kit.add8):
        assert_array_equal(add(x[key], x[3].broadcast_to(8)).numpy(), data[key] + 3)
        assert_array_equal(add(x[key], x[key]).numpy(), 2 * data[key])
    result = any_kit.accumulate(x[key], floats(8))
    data[key] += floats(8)
    assert_array_equal(x.numpy(), data)
    result.fill(-1)
    data[key] = -1
    assert_array_equal(x.numpy(), data)


@pytest.mark.parametrize(
    ("into", "source"), [(np.s_[:16], np.s_[15::-1]), (np.s_[1:17], np.s_[:16]), (np.s_[:64], np.s_[16:])]
)
def test_a_written_argument_may_overlap_another(any_kit, into, source):
    data = floats(80)
    x = on(any_kit, data)
    any_kit.accumulate(x[into], x[source])
    data[into] += data[source]
    assert_array_equal(x.numpy(), data)


def test_two_written_arguments_must_be_apart(any_kit):
    x = on(any_kit, floats(16))
    with pytest.raises(srt.ArgumentError, match="both written, but share memory"):
        any_kit.swap(x[:8], x[4:12])
    with pytest.raises(srt.ArgumentError, match="broadcast view"):
        any_kit.swap(x[:8], x[9].broadcast_to(8))
    any_kit.swap(x[::2], x[1::2])
    assert_array_equal(x.numpy(), -floats(16))


def test_numpy_arguments_stay_intact_and_results_are_independent(any_kit):
    data, results = floats(8), []
    for _ in range(3):
        results += [any_kit.same(data), any_kit.patch(data, [9, 9]), any_kit.accumulate(data, data)]
        results.append(any_kit.add8(data, data))
        assert_array_equal(data, floats(8))
    data[:] = 0
    for function in (any_kit.same, lambda x: any_kit.add8(x, x)):
        function(data)
    expected = [floats(8), [0, 1, 9, 9, 4, 5, 6, 7], 2 * floats(8), 2 * floats(8)] * 3
    assert_array_equal([result.numpy() for result in results], expected)


def test_undeclared_writes_never_reach_an_argument(kit):
    x = on(kit, floats(8))
    for _ in range(2):
        assert kit.patch(x, [9, 9]).numpy().tolist() == [0, 1, 9, 9, 4, 5, 6, 7]
        kit.patch(srt.write_barrier(x), [9, 9])
        kit.same(x).fill(0)
    assert_array_equal(x.numpy(), floats(8))


def test_declared_writes_are_not_copied(any_kit):
    x = on(any_kit, floats(64).reshape(4, 16))
    staged = any_kit.device.memory().staged_bytes
    assert any_kit.accumulate(x[2], x[1]).storage == x[2].storage
    assert any_kit.device.memory().staged_bytes == staged


def test_results_that_are_one_memory_share_their_barriers(any_kit):
    x = on(any_kit, floats(8))
    for _ in range(2):
        for a, b in [(x, any_kit.same(x)), any_kit.twice(x)]:
            before = b.numpy()
            any_kit.accumulate(a, any_kit.slow(np.ones(8, np.float32), 1.0, 30_000))
            assert_array_equal(b.numpy(), before + np.shares_memory(a, b))


def test_a_foreign_write_to_an_overlapping_view_is_kept(device):
    text = """func.func @f(%a: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<8xf32> {
      %part = tensor.extract_slice %b[0] [2] [1] : tensor<8xf32> to tensor<2xf32>
      %0 = tensor.insert_slice %part into %a[4] [2] [1] : tensor<2xf32> into tensor<8xf32>
      return %0 : tensor<8xf32>
    }"""
    f, x = srt.load(compile_elsewhere(text, device), device), srt.asarray(floats(16), device=device)
    assert f(x[:8], x[1:9]).numpy().tolist() == x[:8].numpy().tolist() == [0, 1, 2, 3, 1, 2, 6, 7]


def test_storage_in_and_out(any_kit):
    storage = srt.Storage.allocate(256, device=any_kit.device)
    everything = srt.DeviceArray(storage, 64, np.float32)
    everything.fill(-1)
    for offset in (64, 4):
        result = any_kit.double_into(floats(8), storage.subspan(offset, 40))
        assert result.storage == storage.subspan(offset, 32)
    assert everything.numpy().tolist() == [-1, *range(0, 16, 2), *[-1] * 7, *range(0, 16, 2), *[-1] * 40]
    assert any_kit.second_line(storage.subspan(64, 192)) == storage.subspan(128, 64)
    with pytest.raises(srt.ArgumentError, match="double_into"):
        any_kit.double_into(floats(8), storage.subspan(0, 16))


def test_host_arrays_of_every_make(any_kit, tmp_path):
    data = floats(16)
    read_only = data[:8].copy()
    read_only.flags.writeable = False
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", offset=2, shape=8)
    mapped[:] = data[:8]
    records = np.zeros(8, [("flag", "u1"), ("value", "f4")])
    records["value"] = data[8:]
    makes = [data[::-2], data.reshape(8, 2).T[1], np.broadcast_to(data[3], 8), read_only, data[:8].astype(">f4")]
    for x in [*makes, mapped, records["value"], list(range(8)), tuple(data[:8]), range(8)]:
        for add in (any_kit.add, any_kit.add8, any_kit.add8):
            assert_array_equal(add(x, x).numpy(), 2 * np.asarray(x))


def test_empty_dynamic_axes_work(kit):
    assert kit.add(floats(0), on(kit, floats(0))).numpy().shape == (0,)
    assert kit.repeat(floats(1), 0).numpy().shape == (0,)
    assert kit.add([1], [2]).item() == 3


@pytest.mark.slow
def test_empty_dynamic_axes_in_another_compilers_program_work_or_say_why_not(run_on):
    run_on("""
        kit = load_kit(device, "fenced")
        try:
            assert kit.add(floats(0), floats(0)).numpy().shape == (0,)
        except srt.DeviceError as error:
            assert not device.uri.startswith("local") and "add() failed" in str(error) and "empty array" in str(error)
        assert kit.add([1], [2]).item() == 3
    """)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([np.zeros(3), [1] * 3], {}, r"add\(\): argument 'a' must be float32\[\?\], but got float64\[3\]"),
        ([np.zeros(3), [1] * 3], {}, r"\.\nConvert it with \.astype\(np.float32\)\.$"),
        ([[1], [[1]]], {}, r"argument 'b' must be float32\[\?\], but got float32\[1, 1\]"),
        ([[1]], {}, r"add\(\) takes 2 arguments, but got 1; it lacks 'b'"),
        ([[1], [1], [1]], {}, "takes 2 arguments, but got 3"),
        ([[1]], {"c": [1]}, "no argument named 'c'"),
        ([[1]], {"a": [1]}, "'a' twice"),
        ([[1], None], {}, "argument 'b' must hold numbers, but got None"),
        ([[1], "text"], {}, "must hold numbers"),
        ([[1], [[1], [1, 2]]], {}, "cannot be read as an array"),
        ([[1], [1e39]], {}, "1e.39 does not fit"),
    ],
)  # fmt: skip
def test_mistakes_are_named_and_harmless(any_kit, args, named, message):
    with pytest.raises(srt.ArgumentError, match=message):
        any_kit.add(*args, **named)
    assert any_kit.add(b=[2], a=[1]).item() == 3


def test_the_short_path_checks_as_much(any_kit):
    x = on(any_kit, floats(8))
    for good in (x, floats(8)):
        for bad in (floats(7), floats(8).astype(np.int32), floats(8)[None], 1.0):
            for wrong in (bad, on(any_kit, bad)):
                any_kit.add8(good, good)
                any_kit.add8(good, good)
                with pytest.raises(srt.ArgumentError, match=r"must be float32\[8\]"):
                    any_kit.add8(good, wrong)


def test_dynamic_axes_that_must_agree(kit):
    with pytest.raises(srt.ArgumentError, match="argument 'b' must have 100000 elements on axis 0, as argument 'a'"):
        kit.add(floats(100_000), on(kit, floats(4)))


def test_an_argument_on_another_device_names_both(kit):
    x = srt.zeros(8, np.float32, device=srt.device(workers=1))
    with pytest.raises(srt.ArgumentError, match=rf"on local-task \(workers=1\), but the program is on {kit.device}"):
        kit.add8(x, x)
    with pytest.raises(srt.ArgumentError, match="takes a DeviceArray or a Storage"):
        srt.write_barrier(floats(8))


TORCH = """
func.func @add_(%x: !torch.tensor<[8],f32>, %y: !torch.vtensor<[8],f32>) -> !torch.vtensor<[8],f32> {
  %one = torch.constant.int 1
  %old = torch.copy.to_vtensor %x : !torch.vtensor<[8],f32>
  %new = torch.aten.add.Tensor %old, %y, %one : !torch.vtensor<[8],f32>, !torch.vtensor<[8],f32>, !torch.int -> !torch.vtensor<[8],f32>
  torch.overwrite.tensor.contents %new overwrites %x : !torch.vtensor<[8],f32>, !torch.tensor<[8],f32>
  %negated = torch.aten.neg %new : !torch.vtensor<[8],f32> -> !torch.vtensor<[8],f32>
  return %negated : !torch.vtensor<[8],f32>
}
"""  # noqa: E501


@pytest.mark.parametrize("ours", [True, False])
def test_mutable_torch_tensors_on_views(device, ours):
    program = srt.loads(TORCH, device) if ours else srt.load(compile_elsewhere(TORCH, device), device)
    assert list(program.functions) == ["add_"]
    data = floats(32)
    x = srt.asarray(data, device=device)
    for key in (np.s_[16:24], np.s_[1:9], np.s_[::4]):
        data[key] += floats(8)
        assert_array_equal(program(x[key], floats(8)).numpy(), -data[key])
    assert_array_equal(x.numpy(), data)
    with pytest.raises(srt.ArgumentError, match="add_"):
        program(x[:8], floats(9))


def test_mlp(device, programs):
    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 32), "b1": 32, "w2": (32, 4), "b2": 4}
    w = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    mlp = srt.load(programs / "mlp.mlir", device, parameters={"model": w})
    for batch in (1, 5):
        x = rng.standard_normal((batch, 16), np.float32)
        assert_allclose(mlp(x=x).numpy(), np.maximum(x @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"], atol=1e-4)


def test_counter(device, programs):
    counter = srt.load(programs / "counter.mlir", device)
    other = counter.instance()
    counts = [counter.step(2), other.step(10), counter.step(by=3), counter.reset(), counter.step(1)]
    assert [count and count.item() for count in counts] == [2, 10, 5, None, 1]


def test_cache_update(device, programs):
    update = srt.load(programs / "cache_update.mlir", device)
    cache, expected = srt.zeros((3, 5, 4), np.float32, device=device), np.zeros((3, 5, 4), np.float32)
    for at, (key, position) in enumerate([(0, 4), (1, 0), (np.s_[:, 2], 2), (np.s_[2, ::-1], 1)]):
        update(cache[key], floats(4, at), position)
        expected[key][position] = floats(4, at)
    for position in (5, -1):
        with pytest.raises(srt.Error, match=r"update\(\)"):
            update(cache[0], floats(4), position)
    assert_array_equal(cache.numpy(), expected)


def test_small_calls_with_a_dynamic_axis_follow_their_shapes(device):
    source = """func.func @f(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
      %y = arith.subf %a, %b : tensor<?xf32>
      return %y : tensor<?xf32>
    }"""
    subtract, kept = srt.loads(source, device).f, []
    for length in (3, 3, 5, 3, 70000, 70000, 5, 5):
        a = np.arange(length, dtype=np.float32) + len(kept)
        kept.append((subtract(subtract(a, a * 3), srt.asarray(a, device=device)), -3 * a))
    assert all(srt.compare(*pair) for pair in kept)
    for wrong in ((a, a[:3]), (a, a.astype(np.int32))):
        with pytest.raises(srt.ArgumentError, match="argument 'b' must"):
            subtract(*wrong)
