"""Models on a GPU's schedules: many workgroups, long loops, empty axes, faults, and targets that lack some types."""

import json

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, contracts, resolve_target
from shortrt.compiler.driver.targets import vulkan_target
from shortrt.hal.chips import vulkan_chip

from onnx_support import assert_agrees, floats, parse, reference
from support import check_shaders

pytestmark = pytest.mark.needs_compiler

# One of each primitive, with control flow, a size that the host reads back, and a check of indices.
EVERYTHING = parse(
    """(float[n, 5] x, int64[m, 1] at) => (float[n, 5] y, float[5] sums, int64[2, ?] found, float[m, 1, 5] rows) {
        running = CumSum(x, zero)
        rows = Gather(running, at)
        flat = Squeeze(rows, one)
        added = ScatterND<reduction = "add">(x, at, flat)
        sums = ReduceSum<keepdims = 0>(added, first)
        positive = Greater(x, nothing)
        found = NonZero(positive)
        y = Loop(three, yes, added) <body = step (int64 i, bool on, float[n, 5] a) => (bool still, float[n, 5] b) {
            still = Identity(on)
            total = ReduceSum<keepdims = 0>(a)
            is_high = Greater(total, nothing)
            b = If(is_high) <
                then_branch = down () => (float[n, 5] lower) { lower = Sub(a, half) },
                else_branch = up () => (float[n, 5] higher) { higher = Abs(a) }>
        }>
    }""",
    **{"zero": 0, "first": [0], "one": [1], "three": 3, "yes": True, "nothing": np.float32(0), "half": np.float32(0.5)},
)


def test_any_sizes_and_a_fault(gpu):
    def arguments(n, m):
        return np.round(floats(n, 5)), np.random.default_rng(0).integers(-n, max(n, 1), (m, 1))

    program = assert_agrees(EVERYTHING, arguments(1, 1), arguments(7, 0), arguments(700, 90), device=gpu)
    assert [y.numpy().shape for y in program(*arguments(0, 0))] == [(0, 5), (5,), (2, 0), (0, 1, 5)]
    with pytest.raises(srt.Error, match="an index is out of range in Gather"):
        program(floats(7, 5), np.array([[7]]))[3].numpy()
    assert program(*arguments(7, 3))[0].numpy().shape == (7, 5)


def test_a_scatter_with_a_fault_leaves_the_state(gpu):
    text = """(int64[n] at, float[n] more, float[9] counts) => (float[9] y, float[9] new) {
        new = ScatterElements<reduction = "add">(counts, at, more)
        y = Neg(new)
    }"""
    model, contract = parse(text, start=np.zeros(9, np.float32)), contracts.Contract("", ["y"], state=["start"])
    model.metadata_props.add(key=contracts.KEY, value=json.dumps(contract))
    program = srt.loads(model.SerializeToString(), gpu, check=False)
    at, ones = np.arange(900) % 9, np.ones(900, np.float32)
    assert program(at, ones).numpy().tolist() == [-100] * 9
    with pytest.raises(srt.Error, match="an index is out of range in ScatterElements"):
        program(np.append(at[1:], 9), ones).numpy()
    assert program(at, ones).numpy().tolist() == [-200] * 9


def test_parts_that_are_read_alike(gpu):
    model = parse("(float[1, 5] a, float[1, 5] b) => (float[2, 5] y) { y = Concat<axis = 0>(a, b) }")
    assert_agrees(model, (floats(1, 5), -floats(1, 5)), device=gpu)


def test_long_sums_scans_and_windows(gpu):
    text = """(float[n] x, int32[m] steps, float[1, 1, 200000] wave) => (float mean, int32[m] sums, float[1, 1, 2] y) {
        mean = ReduceMean<keepdims = 0>(x)
        sums = CumSum(steps, zero)
        y = AveragePool<kernel_shape = [100000], strides = [90000], pads = [7, 0]>(wave)
    }"""
    program = srt.loads(parse(text, zero=0).SerializeToString(), gpu, check=False)
    steps, signal = np.arange(1_000_003, dtype=np.int32) % 5, np.arange(200_000, dtype=np.float32)
    mean, sums, y = program(np.ones(30_000_000, np.float32), steps, signal[None, None])
    assert mean.item() == 1
    np.testing.assert_array_equal(sums.numpy(), steps.cumsum())
    np.testing.assert_allclose(y.numpy()[0, 0], [signal[:99_993].mean(), signal[89_993:189_993].mean()], rtol=1e-5)


def test_tiles_that_hang_over_the_edge(gpu):
    text = """(float[n, 37] a, float[1, 3, 95, 97] image) => (float[n, 2051] y, float[1, 9, 95, 97] z) {
        product = MatMul(a, b)
        y = Relu(product)
        z = Conv<pads = [1, 1, 1, 1]>(image, w)
    }"""
    model = parse(text, b=floats(37, 2051), w=floats(9, 3, 3, 3))
    assert_agrees(model, *((floats(n, 37), floats(1, 3, 95, 97)) for n in (1, 130)), device=gpu)


def test_a_tensor_beyond_the_device_is_refused(gpu):
    if not gpu.uri.startswith("vulkan"):
        pytest.skip("only Vulkan has such limits")
    text = """(float[n] x, int64[2] shape) => (float[n] y, float z) {
        y = Neg(x)
        wide = Expand(x, shape)
        z = ReduceMax<keepdims = 0>(wide)
    }"""
    small = vulkan_target(vulkan_chip(gpu)._replace(binding_bytes=1 << 20))
    program = srt.load(build(parse(text).SerializeToString(), small), gpu)
    with pytest.raises(srt.Error, match="Neg y needs a tensor of over 1,048,576 bytes"):
        program(floats(300_000), np.array([1, 1]))
    with pytest.raises(srt.Error, match=r"ReduceMax z needs a tensor of over 2,139,095,040 elements"):
        program(floats(3000), np.array([1_000_000, 1]))
    assert program(floats(3000), np.array([9, 1]))[1].item() == floats(3000).max()


def test_a_target_with_only_32_bit_integers(gpu):
    """IREE's default is such a one. Each sum here overflows before it is compared or divided."""
    if not gpu.uri.startswith("vulkan"):
        pytest.skip("only Vulkan has such targets")
    text = """(int8[n] a, uint16[n] b, int64[n] c, int64[n] d) =>
        (bool[n] less, int8[n] most, uint16[n] part, int64[n] quotient, int64[n] sums, int64[?] both, int64[n] order) {
        aa = Add(a, a) less = Less(aa, a) most = Max(aa, a)
        bb = Add(b, b) part = Div(bb, seven)
        quotient = Div(c, d) sums = CumSum(c, zero) both = Concat<axis = 0>(c, d)
        count = Shape(c) sorted, order = TopK(c, count)
    }"""
    source, rng = parse(text, zero=0, seven=np.uint16(7)).SerializeToString(), np.random.default_rng(0)
    feed = {name: np.frombuffer(rng.bytes(800), t)[:100] for name, t in zip("abc", ("i1", "u2", "i8"), strict=True)}
    feed["d"] = feed["c"][::-1] >> rng.integers(0, 62, 100) | 1
    vmfb = build(source, resolve_target("vulkan:vp_android_baseline_2022"))
    for got, expected in zip(srt.load(vmfb, gpu)(**feed), reference(source).run(None, feed), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected, strict=True)
    check_shaders(vmfb)
