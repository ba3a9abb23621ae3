"""Sorts, and scatters whose indices repeat, against NumPy to the bit. One model holds many cases."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import shortrt as srt

from onnx_support import Net

pytestmark = pytest.mark.needs_compiler

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64]


@pytest.fixture(scope="module")
def threaded(device):
    if device.uri == "local-sync":
        pytest.skip("it runs the same kernels as local-task")
    return device


def loaded(net, outputs, device, types=None):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
        for name, (shape, dtype) in net.inputs.items()
    ]
    types = [helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in types or [np.int64] * len(outputs)]
    results = [helper.make_tensor_value_info(*each, None) for each in zip(outputs, types, strict=True)]
    graph = helper.make_graph(net.nodes, "g", inputs, results, net.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=10)
    return srt.loads(model.SerializeToString(), device, check=False)


def elements(shape, dtype, ties):
    """Any bits, so also subnormals and NaNs of both signs. With `ties`, only the extremes and a few others."""
    rng, dtype = np.random.default_rng([*shape, ties]), np.dtype(dtype)
    if not ties:
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    if dtype.kind in "iu":
        return rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype), shape)
    return rng.choice(np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5]).astype(dtype), shape)


def first_places(x, count, axis, largest):
    with np.errstate(invalid="ignore"):
        ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(count), axis)


def test_every_type_with_any_length_and_count(threaded):
    net, types = Net(), FLOATS + INTEGERS
    inputs, count = [net.input("rows", "length", dtype=dtype) for dtype in types], net.input(1, dtype=np.int64)
    program = loaded(net, [net.TopK(x, count, largest=at % 2, results=2)[1] for at, x in enumerate(inputs)], threaded)
    sizes = [(3, 1, 1), (2, 9, 0), (0, 5, 2), (2, 0, 0), (70, 37, 5), (3, 65, 65), (2, 600, 600), (2, 4100, 130)]
    for ties in (False, True):
        for rows, length, wanted in sizes:
            given = [elements((rows, length), dtype, ties) for dtype in types]
            for at, (x, got) in enumerate(zip(given, program(*given, np.array([wanted])), strict=True)):
                expected = first_places(x, wanted, 1, at % 2)
                np.testing.assert_array_equal(got.numpy(), expected, f"{x.dtype} {x.shape} {wanted}", strict=True)


def test_fixed_sizes_and_other_axes(threaded):
    cases = [((37, 20), np.float32, 4, 1), ((2, 9, 21), np.int64, 8, 1), ((30, 3), np.float16, 12, 0)]
    cases += [((1, 70_000), np.float32, 50, 1), ((70_000,), np.int32, 70_000, 0), ((5, 1), np.uint8, 1, 1)]
    net = Net()
    outputs = [net.TopK(net.input(*shape, dtype=t), [n], axis=axis, results=2)[1] for shape, t, n, axis in cases]
    program = loaded(net, outputs, threaded)
    for ties in (False, True):
        given = [elements(shape, dtype, ties) for shape, dtype, *_ in cases]
        for x, got, (*_, count, axis) in zip(given, program(*given), cases, strict=True):
            np.testing.assert_array_equal(got.numpy(), first_places(x, count, axis, True), str(x.shape), strict=True)


def test_the_places_at_which_a_mask_holds(threaded):
    net, rng = Net(), np.random.default_rng(0)
    program = loaded(net, [net.NonZero(net.input("a", 3, "b", dtype=bool))], threaded)
    for shape, share in [((0, 3, 2), 1), ((2, 3, 0), 1), ((5, 3, 9), 0), ((8, 3, 8), 1), ((31, 3, 757), 0.3)]:
        mask = rng.random(shape) < share
        np.testing.assert_array_equal(program(mask).numpy(), np.array(mask.nonzero()), strict=True)


def test_updates_take_effect_in_their_order(threaded):
    net, rng = Net(), np.random.default_rng(0)
    table, rows, updates = net.input("n", 3), net.input("count", 1, dtype=np.int64), net.input("count", 3)
    flags, places, news = (net.input(size, 2, dtype=t) for size, t in ((9, bool), (300, np.int32), (300, bool)))
    shuffled = rng.permutation(300)[:, None]
    outputs = [net.ScatterND(table, rows, updates, reduction=each) for each in ("add", "none")]
    outputs += [net.ScatterElements(flags, places, news, reduction="mul")]
    outputs += [net.ScatterND(news, each, net.Not(news)) for each in (shuffled, shuffled // 2)]
    program = loaded(net, outputs, threaded, [np.float32] * 2 + [bool] * 3)
    small = np.ones((9, 2), bool), rng.integers(-9, 9, (300, 2), np.int32), rng.random((300, 2)) < 0.97
    others = [small[0].copy(), small[2].copy(), small[2].copy()]
    np.logical_and.at(others[0], (small[1], [0, 1]), small[2])
    others[1][shuffled[:, 0]] = others[2][shuffled[:, 0] // 2] = ~small[2]

    # The last has more updates for one row than lavapipe lets a thread apply.
    for length, count in [(4, 0), (1, 1), (50, 1000), (2, 140_000)]:
        x, y = (rng.standard_normal((size, 3), np.float32) for size in (length, count))
        indices = rng.integers(-length, length, (count, 1))
        sums, lasts = x.copy(), x.copy()
        np.add.at(sums, indices[:, 0], y)
        lasts[indices[:, 0]] = y
        for got, expected in zip(program(x, indices, y, *small), (sums, lasts, *others), strict=True):
            np.testing.assert_array_equal(got.numpy(), expected, f"{count} updates", strict=True)
    with pytest.raises(srt.Error, match="an index is out of range in ScatterND"):
        program(x, np.array([[0], [2], [1]]), y[:3], *small)[0].numpy()
