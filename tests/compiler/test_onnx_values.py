"""What the back end promises of every model: long sums, faults, broadcasting, repeatable scatters and large kernels."""

import functools
import math

import numpy as np
import pytest

import shortrt as srt

from onnx_support import Net, agree, assert_agrees, floats, parse

pytestmark = pytest.mark.needs_compiler


def loaded(model, device):
    return srt.loads(model.SerializeToString(), device, check=False)


def test_long_sums_keep_their_digits(device):
    """Added one by one in float32, these totals would stop growing at 2^24."""
    model = parse(
        """(float[n, 2] x) => (float mean, float[2] columns, float norm, float[n, 2] shares, float[n, 2] running) {
            mean = ReduceMean<keepdims = 0>(x)
            columns = ReduceSum<keepdims = 0>(x, first)
            norm = ReduceL2<keepdims = 0>(x)
            shares = Softmax<axis = 0>(x)
            running = CumSum(x, zero)
        }""",
        first=[0],
        zero=0,
    )
    count, value = 18_000_000 if device.uri.startswith("local") else 1_000_000, float(np.float32(1.1))
    mean, columns, norm, shares, running = loaded(model, device)(np.full((count, 2), value, np.float32))
    found = [mean, columns[1], norm, shares[-1, 0], running[-1, 1]]
    exact = [value, count * value, math.sqrt(2 * count) * value, 1 / count, count * value]
    np.testing.assert_allclose([each.item() for each in found], exact, rtol=5e-6)


def test_long_products_keep_their_digits():
    """The CPU has kernels of its own for these. Added one by one in float32, each sum would be off by over 0.1%."""
    length, value = 1_000_003, np.float32(1.1)
    model = parse(
        f"""(float[1, n] a, float[n, 3] b, float[1, {length}] x, float[1, 1, 1, 8] one, float[1, 1, 40, 8] many,
            float[1, 1, n, 8] keys) => (float[] p, float[] q, float[] r, float[] s, float[] t, float[] u) {{
            p = MatMul(a, b)
            q = MatMul(x, weights)
            signal = Unsqueeze(x, first)
            r = Conv<pads = [1, 0]>(signal, taps)
            turned = Transpose<perm = [0, 1, 3, 2]>(keys)
            few_scores = MatMul(one, turned) few_shares = Softmax(few_scores) s = MatMul(few_shares, keys)
            scores = MatMul(many, turned) shares = Softmax(scores) t = MatMul(shares, keys)
            u = LayerNormalization<epsilon = 1.0>(x, gain)
        }}""",
        weights=np.full((length, 2), value),
        taps=np.full((2, 1, length + 1), value),
        gain=np.ones(length, np.float32),
        first=[0],
    )
    shapes = (1, length), (length, 3), (1, length), (1, 1, 1, 8), (1, 1, 40, 8), (1, 1, length, 8)
    *products, one, many, normal = loaded(model, "local-task")(*(np.full(shape, value) for shape in shapes))
    for each in products:
        np.testing.assert_allclose(each.numpy(), length * float(value) ** 2, rtol=1e-4)
    for each in (one, many):
        np.testing.assert_allclose(each.numpy(), value, rtol=1e-4)
    np.testing.assert_allclose(normal.numpy(), 0, atol=1e-4)


FAULTY = """(float[n, 3] x, int64[2] rows, int32[2, 3] cells, int64[1, 2] points, int64[2, 3] places, int64[1, 1] lines,
    int32[4] divisors, uint8[4] moduli)
    => (float[] a, float[] b, float[] c, float[] d, float[] e, int32[] f, uint8[] g) {
    [rows] gathered = Gather(x, rows)
    a = Tanh(gathered)
    [cells] b = GatherElements(x, cells)
    [points] c = GatherND(x, points)
    [places] d = ScatterElements<reduction = "add">(x, places, updates)
    [lines] e = ScatterND(x, lines, line)
    [divisors] f = Div(hundred, divisors)
    [moduli] g = Mod(nine, moduli)
}"""


def test_a_bad_index_or_divisor_raises_with_its_nodes_name(device):
    model = parse(FAULTY, updates=floats(2, 3), line=floats(1, 3), hundred=np.int32(100), nine=np.uint8(9))
    feed = {
        "x": floats(4, 3),
        "rows": np.int64([3, -4]),
        "cells": np.int32([[0, 3, -1], [-4, 1, 2]]),
        "points": np.int64([[-4, 2]]),
        "places": np.int64([[0, 3, -1], [-4, 1, 2]]),
        "lines": np.int64([[-1]]),
        "divisors": np.int32([1, -1, 7, -3]),
        "moduli": np.uint8([1, 255, 7, 3]),
    }
    program = assert_agrees(model, feed.values(), device=device)
    for at, name in enumerate(list(feed)[1:]):
        divides, limits = name in ("divisors", "moduli"), np.iinfo(feed[name].dtype)
        words = "an integer is divided by zero" if divides else "an index is out of range"
        for bad in [0] if divides else [4, -5, limits.max, limits.min, 2 ** (limits.bits // 2)]:
            changed = feed[name].copy()
            changed.flat[-1] = bad
            with pytest.raises(srt.Error, match=rf"{words} in \w+ {name}"):
                program(**feed | {name: changed})[at].numpy()
    with pytest.raises(srt.Error, match="an index is out of range"):
        program(**feed | {"x": floats(0, 3)})[0].numpy()
    np.testing.assert_allclose(program(**feed)[0].numpy(), np.tanh(feed["x"][[3, 0]]), atol=1e-6)


def test_a_sequences_length_must_be_within_its_steps(device):
    text = "(float[2, 1, 1] x, int32[1] n) => (float[] y) { [cell] y = LSTM<hidden_size = 1>(x, w, w, , n) }"
    x = floats(2, 1, 1)
    program = assert_agrees(parse(text, w=floats(1, 4, 1)), [x, np.int32([2])], device=device)
    for bad in (3, -1):
        with pytest.raises(srt.ArgumentError, match="out of range in LSTM cell"):
            program(x, np.int32([bad])).numpy()


def test_a_dynamic_axis_of_one_broadcasts(device):
    net = Net()
    x, y = net.input("a", "b", 4), net.input("c", "d", 4)
    p, q = net.Greater(x, 0.0), net.Greater(y, 0.0)
    i, j = (net.Cast(net.Add(net.Abs(each), 1.0), to=2) for each in (x, y))
    on_floats = "Add Sub Mul Div Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual PRelu"
    outputs = [getattr(net, name)(x, y) for name in on_floats.split()]
    outputs += [getattr(net, name)(p, q) for name in ("And", "Or", "Xor")]
    outputs += [getattr(net, name)(i, j) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod")]
    outputs += [net.BitShift(i, j, direction="LEFT"), net.Pow(net.Abs(x), y), net.Where(p, y, x), net.Where(q, 1.0, x)]
    outputs += [net.Expand(x, net.Shape(y)), net.Einsum(x, y, equation="...i,...i->...")]
    outputs.append(net.MatMul(net.Unsqueeze(x, [2]), net.Unsqueeze(y, [3])))
    # These would otherwise be the epilogues of kernels.
    outputs.append(net.Add(net.MatMul(x, net.weights(4, 4)), y))
    outputs.append(net.Mul(net.LayerNormalization(x, net.weights(4)), y))
    outputs.append(net.Add(net.Conv(net.Transpose(x, perm=[0, 2, 1]), net.weights(4, 4, 1)), net.input("c", 4, "d")))
    outputs.append(net.Gemm(net.input(3, 5), net.weights(5, 4), net.input("c", 4)))
    sizes = [(3, 19, 3, 19), (1, 19, 3, 19), (3, 19, 1, 1), (3, 1, 1, 19), (1, 1, 3, 19), (1, 1, 1, 1)]
    agree(net, outputs, *(dict(zip("abcd", each, strict=True)) for each in sizes), device=device)


def test_scatters_apply_repeated_indices_in_order(device):
    model = parse("""(float[9, 40] x, int64[n, 40] at, int64[n, 1] rows, float[n, 40] new)
        => (float[9, 40] cells, float[9, 40] sums, float[9, 40] last) {
        cells = ScatterElements<reduction = "add">(x, at, new)
        sums = ScatterND<reduction = "add">(x, rows, new)
        last = ScatterND(x, rows, new)
    }""")
    random = np.random.default_rng(0)
    x, at, new = floats(9, 40), random.integers(0, 9, (20_000, 40)), floats(20_000, 40)
    cells, sums, last = x.copy(), x.copy(), x.copy()
    np.add.at(cells, (at, np.arange(40)), new)
    np.add.at(sums, at[:, 0], new)
    last[at[:, 0]] = new
    program = loaded(model, device)
    runs = [[each.numpy() for each in program(x, at, at[:, :1].copy(), new)] for _ in range(4)]
    np.testing.assert_allclose(runs[0], [cells, sums, last], atol=1e-3)
    assert len({np.array(run).tobytes() for run in runs}) == 1


def test_calls_that_overlap_share_the_arena_safely(device):
    """No call is waited for until all are queued, and some need a larger arena than the one before."""
    model = parse(
        """(float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, w)  b = Softmax<axis = 0>(a)  c = CumSum(b, zero)  d = MatMul(c, w)  y = Sub(d, a)
        }""",
        w=floats(64, 64) / 8,
        zero=0,
    )
    program, w = loaded(model, device), floats(64, 64).astype(np.float64) / 8
    inputs = [floats(rows, 64) for rows in (900, 901, 3, 4000, 899, 0, 4001, 50)]
    arguments = [srt.asarray(x, device=device) for x in inputs]
    for x, y in zip(inputs, [program(each) for each in arguments], strict=True):
        powers = np.exp(x @ w)
        np.testing.assert_allclose(y.numpy(), np.cumsum(powers / powers.sum(0), 0) @ w - x @ w, atol=1e-4)


def test_more_buffers_and_sizes_than_a_dispatch_takes(device):
    """A dispatch has room for 32 buffers, or 16 on CUDA and HIP, and for 64 numbers."""
    net = Net()
    parts = [net.input(f"a{at}", f"b{at}") for at in range(40)]
    corners = [net.Reshape(net.Slice(part, [-2, -2], [9, 9]), [2, 2]) for part in parts]
    joined = net.Concat(*(net.Reshape(net.Transpose(part), [-1]) for part in parts), axis=0)
    sizes = {f"{axis}{at}": 2 + (at + ord(axis)) % 5 for at in range(40) for axis in "ab"}
    shapes = net.Concat(*map(net.Shape, parts), axis=0)
    agree(net, [net.Sum(*corners), functools.reduce(net.Sub, corners), joined, shapes], sizes, device=device)
