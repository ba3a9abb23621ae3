"""Whole operators against ONNX Runtime, with their attributes and on dynamic axes. Each test is one model."""

import itertools

import numpy as np
import onnx
import pytest

import shortrt as srt

from onnx_support import MS, Net, agree, parse

pytestmark = pytest.mark.needs_compiler


@pytest.fixture
def on(device):
    """On a CPU many of these are kernels, and on a GPU other operators."""
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    return device


def test_suppression(on):
    net = Net()
    boxes, scores = net.input("b", "n", 4), net.input("b", 3, "n")
    limits = [(np.int64([5]), np.float32([0.3]), np.float32([0.5])), (np.int64([1000]), np.float32([0.1]))]
    outputs = [net.NonMaxSuppression(boxes, scores, *each, center_point_box=at) for at, each in enumerate(limits)]
    outputs.append(net.NonMaxSuppression(boxes, scores, *limits[0][:2], np.float32([99])))
    agree(net, outputs, {"b": 2, "n": 70}, {"b": 1, "n": 3}, device=on)


def test_picking_by_value(on):
    net = Net()
    x, mask = net.input(3, "n"), net.input("n", dtype=bool)
    whole = net.Cast(net.Mul(x, 2.0), to=onnx.TensorProto.INT64)
    outputs = [net.TopK(x, np.int64([3]), results=2), net.TopK(whole, np.int64([2]), axis=0, largest=0, results=2)]
    outputs += [net.NonZero(whole), net.Compress(x, mask, axis=1), net.CumSum(x, np.int64(1), exclusive=1, reverse=1)]
    outputs += [net.Unique(whole, results=4), net.Unique(net.Sign(whole), axis=1, sorted=0, results=4)]
    agree(net, outputs, {"n": 40}, {"n": 5}, device=on)


@pytest.mark.parametrize("batch", [1, "b"])
def test_recurrent_layers(on, batch):
    net, outputs = Net(), []
    x, lengths, state = net.input("t", batch, 5), net.input(batch, dtype=np.int32), net.input(2, batch, 11)
    for name, gates, results, options in (
        ("LSTM", 4, 3, {}),
        ("GRU", 3, 2, {"linear_before_reset": 1}),
        ("RNN", 1, 2, {}),
    ):
        for directions, direction in ((2, "bidirectional"), (1, "reverse"))[: 1 + (gates == 4)]:
            weights = [net.weights(directions, gates * 11, depth) * 4 for depth in (5, 11)]
            weights.append(net.weights(directions, gates * 22))
            starts = [state] * (results - 1) * (directions - 1)
            layer = getattr(net, name)
            outputs.append(
                layer(x, *weights, lengths, *starts, hidden_size=11, direction=direction, results=results, **options)
            )
    sizes = [{"t": 7, "b": 1}, {"t": 2, "b": 1}] if batch == 1 else [{"t": 7, "b": 9}, {"t": 1, "b": 2}]
    agree(net, outputs, *sizes, device=on, **{lengths: lambda t, b: np.maximum(t - 1 - np.arange(b), b < 3)})


def test_a_recurrent_layer_that_threads_share():
    net = Net()
    y = net.LSTM(
        net.input("t", 3, 8), net.weights(1, 600, 8) * 20, net.weights(1, 600, 150) * 20, hidden_size=150, results=3
    )
    for workers in (2, 7):
        agree(net, [y], {"t": 60}, device=srt.device(workers=workers))


def test_recurrent_options():
    net = Net()
    x, peepholes = net.input("t", "b", 5), net.weights(1, 18)

    def weights(gates):
        return [net.weights(1, gates * 6, 5) * 9, net.weights(1, gates * 6, 6) * 4, net.weights(1, gates * 12)]

    outputs = [
        net.LSTM(x, *weights(4), "", "", "", peepholes, hidden_size=6, clip=0.7, results=3),
        net.LSTM(x, *weights(4), hidden_size=6, input_forget=1),
        net.GRU(
            x,
            *weights(3),
            hidden_size=6,
            activations=["HardSigmoid", "Relu"],
            activation_alpha=[0.3],
            activation_beta=[0.4],
        ),
    ]
    agree(net, outputs, {"t": 4, "b": 3})


def test_transposed_convolutions(on):
    net = Net()
    x, line = net.input("b", 4, "h", "w"), net.input("b", 4, "w")
    cases = [
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"dilations": [2, 1], "strides": [1, 4]},
    ]
    outputs = [net.ConvTranspose(x, net.weights(4, 3, 3, 3), net.weights(3 * c.get("group", 1)), **c) for c in cases]
    outputs.append(net.ConvTranspose(line, net.weights(4, 2, 16), strides=[8], pads=[4, 4]))
    agree(net, outputs, {"b": 2, "h": 5, "w": 4}, {"b": 1, "h": 2, "w": 7}, device=on)


def test_negated_columns_are_not_taken_for_a_rotation(on):
    net = Net()
    first = net.Slice(net.input("n", 2), np.int64([0]), np.int64([1]), np.int64([1]))
    agree(net, [net.Concat(net.Neg(first), first, axis=1)], {"n": 3}, {"n": 1}, device=on)


@pytest.mark.parametrize("length", ["n", 5000])
def test_two_writes_into_one_computed_tensor(on, length):
    net = Net()
    x, y = net.input(length), net.input(length)
    start = net.Range(0.0, net.Cast(net.Size(x), to=1), 1.0)
    first, second = (net.ScatterElements(start, np.int64([at]), net.ReduceMax(each)) for at, each in enumerate((x, y)))
    agree(
        net,
        [net.Mul(first, second), net.Add(start, x), net.NonZero(net.Relu(x)), net.NonZero(net.Relu(y))],
        {"n": 9},
        device=on,
    )


def test_walks_along_dynamic_axes(on):
    net = Net()
    x = net.Round(net.input("a", "b", "c"))  # with ties
    outputs = [net.ArgMax(x, axis=1, select_last_index=1), net.ArgMin(x, axis=0, keepdims=0, select_last_index=1)]
    outputs += [net.ArgMin(x, axis=-1), net.CumSum(x, np.int64(1), exclusive=1)]
    agree(net, outputs, {"a": 5, "b": 9, "c": 3}, {"a": 1, "b": 1, "c": 17}, device=on)


def test_products_of_two_tensors(on):
    net = Net()
    scores = net.LogSoftmax(net.input(4, 7, 7))
    outputs = [net.MatMul(scores, net.input(4, 7, 3)), net.MatMul(net.input("b", 1, "m", "k"), net.input(3, "k", "n"))]
    agree(net, outputs, {"b": 2, "m": 13, "k": 5, "n": 37}, {"b": 1, "m": 1, "k": 1, "n": 1}, device=on)


def test_a_negative_real_bin_has_the_angle_pi():
    model = parse("(float[1, 20, 1] x) => (float[1, 11, 2] y) { y = DFT<onesided = 1, axis = 1>(x) }", opset=17)
    real, imaginary = srt.loads(model.SerializeToString())(np.full((1, 20, 1), -1, np.float32)).numpy()[0, 0]
    assert real == -20 and 0 < imaginary < 1e-9


def test_pools(on):
    net = Net()
    x, window = net.input("b", 3, "h", "w"), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    values, places = net.MaxPool(x, **window, results=2)
    outputs = [
        values,
        places,
        net.MaxPool(x, **window, storage_order=1, ceil_mode=1, results=2),
        net.AveragePool(x, **window),
    ]
    outputs += [
        net.AveragePool(x, **window, ceil_mode=1, count_include_pad=1),
        net.LpPool(x, **window, p=3, dilations=[1, 1]),
    ]
    outputs += [net.AveragePool(x, kernel_shape=[2, 3], auto_pad="SAME_LOWER", strides=[1, 2])]
    agree(net, outputs, {"b": 2, "h": 7, "w": 6}, {"b": 1, "h": 2, "w": 2}, device=on)


def test_resize(on):
    net, outputs = Net(), []
    x, scales, wanted = net.input("b", 2, "h", "w"), np.float32([1, 1, 0.6, 2.5]), np.int64([7, 3])
    modes = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric", "half_pixel"]
    for at, (mode, rule) in enumerate(zip(itertools.cycle(["nearest", "linear", "cubic"]), modes, strict=False)):
        size = {"axes": [2, 3]} if at % 2 else {}
        outputs.append(
            net.Resize(
                x, "", *(("", wanted) if size else (scales,)), mode=mode, coordinate_transformation_mode=rule, **size
            )
        )
    outputs.append(net.Resize(x, "", "", wanted, axes=[2, 3], mode="linear", antialias=1))
    agree(net, outputs, {"b": 2, "h": 11, "w": 8}, {"b": 1, "h": 4, "w": 13}, device=on)


def test_sampling():
    net = Net()
    x, grid, boxes, images = (
        net.input(2, 3, "h", "w"),
        net.input(2, "w", 3, 2),
        net.input("n", 4),
        net.input("n", dtype=np.int64),
    )
    cases = [
        ("linear", "reflection", 0),
        ("nearest", "reflection", 1),
        ("cubic", "zeros", 0),
        ("cubic", "reflection", 1),
    ]
    outputs = [
        net.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)
        for mode, padding, corners in cases
    ]
    outputs += [
        net.RoiAlign(x, boxes, images, output_height=2, output_width=3, spatial_scale=0.5, sampling_ratio=r)
        for r in (0, 2)
    ]
    corners = {boxes: lambda n, **_: np.arange(n)[:, None] + [-3, 0.5, 9.7, 6], images: lambda n, **_: np.arange(n) % 2}
    agree(net, outputs, {"h": 6, "w": 5, "n": 4}, **corners)


def test_transforms(on):
    net = Net()
    x, z, long = net.input("b", "n", 1), net.input("b", 12, 2), net.input("b", 1500, 1)
    outputs = [net.DFT(x, onesided=1), net.DFT(z, inverse=1), net.DFT(x, np.int64(16)), net.DFT(net.Mul(long, 0.03))]
    outputs += [
        net.STFT(x, np.int64(3), np.hanning(8).astype(np.float32)),
        net.STFT(z, np.int64(2), "", np.int64(5), onesided=0),
    ]
    agree(net, outputs, {"b": 2, "n": 21}, {"b": 1, "n": 10}, device=on, tolerance=2e-3)


def test_einsum(on):
    net = Net()
    a, b, c = net.input("b", "n", 4), net.input("b", 4, "n"), net.input(4, 5)
    cases = {
        "bij,bjk->bki": (a, b),
        "...ij,jk": (a, c),
        "bij,bji,jk->k": (a, b, c),
        "bij,jk->ijkb": (a, c),
        "bii->ib": (net.MatMul(a, b),),
    }
    outputs = [net.Einsum(*operands, equation=equation) for equation, operands in cases.items()]
    agree(net, outputs, {"b": 2, "n": 3}, {"b": 3, "n": 7}, device=on)


def test_a_sum_of_more_tensors_than_a_dispatch_has_bindings(on):
    net = Net()
    first, *others = (net.input("n") for _ in range(70))
    agree(net, [list(itertools.accumulate(others, net.Add, initial=first))[-1], net.Max(*others)], {"n": 5}, device=on)


def test_fused_transformer_layers():
    net = Net()
    x, ids, mask = net.input("b", "n", 16), net.input("b", "n", dtype=np.int32), net.input("b", "n", dtype=np.int32)
    gain, bias, past = net.weights(16) + 1, net.weights(16), net.input(2, "b", 2, 3, 8)
    tables = [net.weights(20, 16) for _ in range(3)]
    embedded, lengths = net.EmbedLayerNormalization(ids, mask, *tables, gain, bias, mask, domain=MS, results=2)
    qkv = net.weights(16, 48) * 3, net.weights(48)
    outputs = [embedded, lengths, *(net.Attention(x, *qkv, each, num_heads=2, domain=MS) for each in (mask, lengths))]
    outputs += [
        net.Attention(x, *qkv, "", past, num_heads=2, unidirectional=1, domain=MS, results=2),
        net.MultiHeadAttention(x, embedded, x, qkv[1], mask, num_heads=4, domain=MS),
        net.SkipLayerNormalization(x, embedded, gain, bias, bias, domain=MS),
        net.SkipSimplifiedLayerNormalization(x, embedded, gain, domain=MS, results=4)[::3],
        net.SimplifiedLayerNormalization(x, gain, axis=-1),
        net.BiasGelu(x, bias, domain=MS),
        net.FastGelu(x, bias, domain=MS),
        net.QuickGelu(x, domain=MS),
        net.FusedMatMul(x, x, transB=1, alpha=0.5, domain=MS),
    ]
    given = {
        ids: lambda b, n: np.arange(b * n).reshape(b, n) % 20,
        mask: lambda b, n: np.arange(n) < n - np.arange(b)[:, None],
    }
    agree(net, outputs, {"b": 2, "n": 7}, {"b": 3, "n": 4}, **given)


def test_quantised_operators():
    net, scale, zero = Net(), np.float32(0.05), np.uint8(120)
    x, random = net.input("n", 40), np.random.default_rng(0)
    packed, scales = random.integers(0, 256, (6, 3, 8), np.uint8), net.weights(6, 3)
    outputs = [
        net.MatMulNBits(x, packed, scales.ravel(), *zeros, K=40, N=6, bits=4, block_size=16, domain=MS)
        for zeros in ((), (random.integers(0, 256, 12, np.uint8),))
    ]
    weights, q = random.integers(-63, 63, (40, 6), np.int8), net.QuantizeLinear(x, scale, zero)
    outputs += [
        net.DynamicQuantizeMatMul(x, weights, np.abs(net.weights(6)) / 50, domain=MS),
        net.QGemm(q, scale, zero, weights, scale, np.int8(0), np.arange(6, dtype=np.int32), domain=MS),
        net.QLinearAdd(q, scale, zero, q, scale * 2, zero, np.float32(0.173), zero, domain=MS),
        net.QLinearSigmoid(q, scale, zero, np.float32(1 / 251), np.uint8(0), domain=MS),
        net.QLinearConcat(np.float32(0.0713), zero, q, scale, zero, q, scale * 2, zero, axis=0, domain=MS),
    ]
    agree(net, outputs, {"n": 5}, {"n": 2})


def test_images_stay_channels_last_through_other_operators():
    net, same = Net(), {"pads": [1] * 4}
    x = net.Conv(net.input("b", 8, "h", "w"), net.weights(24, 8, 3, 3), net.weights(24) + 30, **same)
    groups = net.InstanceNormalization(net.Reshape(x, [0, 3, -1]), np.ones(3, np.float32), np.zeros(3, np.float32))
    y = net.Relu(net.Mul(net.Reshape(groups, net.Shape(x)), net.weights(24, 1, 1)))
    y = net.Mul(net.InstanceNormalization(y, net.weights(24), net.weights(24)), net.ReduceMean(x, [2, 3]))
    wide = net.Concat(y, net.Slice(x, [2], [13], [1]), axis=1)
    outputs = [net.Pad(wide, [0, 0, 1, 2, 0, 0, 2, 1], mode=mode) for mode in ("reflect", "constant")]
    for mode in ("nearest", "linear", "cubic"):
        outputs.append(net.Tanh(net.Resize(wide, "", np.float32([1, 1, 1.5, 2]), mode=mode)))
    outputs += [net.Slice(wide, [0], [99], [3], [2]), net.Transpose(net.Reshape(y, [0, 0, -1]), perm=[0, 2, 1])]
    agree(net, outputs, {"b": 2, "h": 19, "w": 14}, {"b": 1, "h": 3, "w": 4}, tolerance=2e-3)
