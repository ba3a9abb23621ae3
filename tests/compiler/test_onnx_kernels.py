"""Each kernel and each pattern that leads to one, against ONNX Runtime. All the cases share one model."""

import functools
import math
import re

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.recipes import Machine, Recipe

from onnx_support import Net, assert_agrees, prepared, reference

pytestmark = pytest.mark.needs_compiler

AVX512, AVX2, NEON = Machine(16, 32), Machine(8, 16, rows_per_block=8), Machine(4, 32, tasks_per_worker=7, winograd=2)
SIZES = [{"b": 2, "n": 37, "m": 150}, {"b": 1, "n": 1, "m": 1}, {"b": 3, "n": 64, "m": 5}]


CASES = {}
SOFTMAX = ["Reduce", "Sub", "ExpOfNegative", "Reciprocal", "Mul"]


def case(*kernels, left=(), quick=False):
    """Register a case, with the kernels that it becomes and the primitives that remain."""
    return lambda function: CASES.setdefault(function.__name__, (function, sorted(kernels), set(left), quick))


@case("dense", quick=True)
def dense_with_gelu_and_residual(net):
    x = net.Add(net.weights(50), net.MatMul((source := net.input("b", "n", 50)), net.weights(50, 50)))
    gelu = net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
    return net.Add(gelu, source)


@case("dense")
def gemm(net):
    return net.Gemm(net.input(300, 8), net.weights(96, 8), net.weights(1, 96), transB=1, alpha=0.5, beta=2.0)


@case("dense")
def vector_times_matrix(net):
    return net.Sigmoid(net.Mul(net.MatMul(net.input(7), net.weights(7, 3)), 200.0))


@case("dense")
def every_activation(net):
    x = net.MatMul(net.input(5, 4), net.weights(4, 16))
    parts = [net.Tanh(x), net.HardSwish(x), net.HardSigmoid(x, alpha=0.7), net.LeakyRelu(x, alpha=0.3), net.Neg(x)]
    parts += [net.Gelu(x), net.Gelu(x, approximate="tanh"), net.Clip(x, -0.2, 0.4), net.PRelu(x, net.weights(16))]
    parts += [net.Elu(x, alpha=0.4), net.Selu(x), net.Celu(x), net.Mish(x), net.Softplus(x), net.Sin(x), net.Cos(x)]
    return functools.reduce(net.Sub, parts)


@case("dense", left=[*SOFTMAX, "Add", "Relu"])
def product_that_is_also_used_elsewhere(net):
    x = net.Add(net.MatMul(net.input(5, 4), net.weights(4, 5)), net.weights(5))
    return net.Add(net.Relu(x), net.Softmax(x))


@case("dense")
def bias_along_the_rows(net):
    return net.Add(net.MatMul(net.input(5, 4), net.weights(4, 5)), net.weights(5, 1))


@case("dense")
def clip_without_a_lower_bound(net):
    return net.Clip(net.MatMul(net.input(5, 4), net.weights(4, 5)), "", 0.3)


@case("normalization", quick=True)
def spelled_out_layer_norm(net):
    x = net.input("n", 21)
    d = net.Sub(x, net.ReduceMean(x, [-1]))
    normal = net.Div(d, net.Sqrt(net.Add(net.ReduceMean(net.Pow(d, 2.0), [-1]), 1e-5)))
    return net.Add(net.Mul(normal, net.weights(21)), net.weights(21))


@case("normalization")
def layer_norm(net):
    return net.Relu(net.LayerNormalization(net.input(2, 3, 32), net.weights(32), net.weights(32), epsilon=0.1))


@case("normalization")
def rms_norm(net):
    x = net.input(3, 5)
    return net.Mul(x, net.Div(1.0, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), [1]), 1e-6))))


def heads(net, length, depth, order=(0, 2, 1, 3)):
    return net.Transpose(net.input("b", length, 3, depth), perm=order)


@case("attention", quick=True)
def cross_attention(net):
    scores = net.MatMul(heads(net, "n", 10), heads(net, "m", 10, (0, 2, 3, 1)))
    weights = net.Softmax(net.Add(net.Div(scores, 3.0), net.input("b", 1, 1, "m")))
    return net.Transpose(net.MatMul(weights, heads(net, "m", 21)), perm=[0, 2, 1, 3])


@case("attention", left=["Cast"])
def attention_as_pytorch_exports_it(net):
    scores = net.MatMul(net.Mul(heads(net, "n", 16), 0.5), net.Mul(heads(net, "m", 16, (0, 2, 3, 1)), 0.5))
    weights = net.Softmax(net.Where(net.input("n", "m", dtype=bool), -np.inf, scores))
    return net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), heads(net, "m", 16))


@case("attention")
def attention_with_a_block_of_keys_all_masked(net):
    mask = np.where(np.arange(140) < 130, -np.inf, 0).astype(np.float32)
    scores = net.Add(net.MatMul(net.input(5, 4), net.input(4, 140)), mask)
    return net.MatMul(net.Softmax(net.Mul(scores, 30.0)), net.input(140, 2))


@case("attention")
def attention_that_broadcasts_its_keys(net):
    return net.MatMul(net.Softmax(net.MatMul(net.input(2, 5, 4), net.input(1, 4, 6))), net.input(1, 6, 3))


@case("convolution", "max_pool", left=["Transpose", "Pad"], quick=True)
def stem(net):
    x = net.Conv(net.input("b", 3, 17, 14), net.weights(20, 3, 5, 5), net.weights(20), strides=[2, 2], pads=[2] * 4)
    return net.MaxPool(net.Sub(x, 9.0), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


@case("winograd", left=["Transpose"], quick=True)
def residual_block(net):
    x = net.input("b", 48, 27, 23)
    return net.Relu(net.Add(net.Conv(x, net.weights(48, 48, 3, 3), net.weights(48), pads=[1] * 4), x))


@case("to_tiles", "dense", "from_tiles", left=["Transpose"])
def many_channels_on_a_small_image(net):
    return net.Relu(net.Conv(net.input(1, 250, 15, 14), net.weights(200, 250, 3, 3), pads=[1] * 4))


@case("winograd", left=["Transpose"])
def unevenly_padded_3x3(net):
    return net.Conv(net.input(1, 64, 21, 26), net.weights(80, 64, 3, 3), pads=[0, 2, 1, 0])


@case("winograd", left=["Transpose"])
def grouped_3x3(net):
    return net.Relu(net.Conv(net.input("b", 192, 19, 22), net.weights(240, 64, 3, 3), group=3, pads=[1] * 4))


def expanded(net, x, channels, columns, taps, activation, first=1, **options):
    wide = net.Conv(x, net.weights(columns, channels, first, first), net.weights(columns), pads=[first // 2] * 4)
    weights = net.weights(columns, 1, *taps)
    return activation(net.Conv(activation(wide), weights, net.weights(columns), group=columns, **options))


@case("convolution_and_depthwise", left=["Transpose"])
def inverted_bottleneck(net):
    return expanded(net, net.input("b", 10, "n", "m"), 10, 72, (3, 3), net.Relu, pads=[1] * 4)


@case(*["convolution_and_depthwise"] * 4, left=["Transpose", "Pad"])
def depthwise_windows_of_every_kind(net):
    def gated(x):
        return net.Mul(x, net.Sigmoid(x))

    x, residual = net.input(2, 24, 28, 14), net.input(2, 96, 28, 14)
    return (
        net.Add(expanded(net, x, 24, 96, (3, 3), net.Relu, dilations=[2, 3], pads=[2, 3, 2, 3]), residual),
        expanded(net, x, 24, 37, (5, 5), gated, strides=[2, 2], pads=[1, 1, 2, 2]),
        expanded(net, x, 24, 16, (1, 2), net.Relu, strides=[3, 1]),
        expanded(net, net.input(1, 3, "n", "m"), 3, 32, (3, 3), net.HardSwish, first=3, strides=[2, 2], pads=[3] * 4),
    )


@case("convolution", "winograd", "convolution", "convolution", "convolution_and_depthwise", left=["Transpose"])
def channels_that_are_split_and_joined(net):
    x = net.Relu(net.Conv(net.input("b", 9, "n", 21), net.weights(96, 9, 1, 1)))
    first, second = net.Split(x, [32, 64], axis=1, results=2)
    third = net.Conv(net.Concat(second, first, axis=1), net.weights(48, 96, 3, 3), pads=[1] * 4)
    whole = net.Concat(third, first, second, axis=1)
    across = net.Slice(whole, [16], [112], [1])
    return (
        net.Conv(whole, net.weights(20, 144, 1, 1)),
        net.Conv(across, net.weights(20, 96, 2, 2), strides=[2, 2], pads=[1] * 4),
        expanded(net, second, 64, 32, (3, 3), net.Relu, pads=[1] * 4),
    )


@case(left=["Concat"])
def list_that_grows(net):
    parts = [net.input("b", width, 3) for width in range(1, 12)]
    return [net.Concat(*parts[:count], axis=1) for count in range(2, 12)]


@case("attention", left=["Reshape"])
def groups_of_queries_that_share_a_head(net):
    def repeated(width):
        spread = net.Expand(net.Unsqueeze(net.input(2, 2, "m", width), [2]), [1, 1, 3, 1, 1])
        return net.Reshape(spread, [2, 6, -1, width])

    scores = net.MatMul(net.input(2, 6, "n", 8), net.Transpose(repeated(8), perm=[0, 1, 3, 2]))
    return net.MatMul(net.Softmax(net.Add(scores, net.input(1, 6, "n", "m"))), repeated(5))


@case("convolution", left=["Transpose"])
def dilated_on_a_dynamic_image(net):
    return net.Conv(net.input(1, 9, "n", "m"), net.weights(5, 9, 3, 2), dilations=[2, 3], strides=[1, 2], pads=[2] * 4)


@case("convolution", left=["Transpose"])
def grouped(net):
    weights = net.weights(18, 4, 2, 3)
    return net.Conv(net.input(2, 12, 7, 8), weights, net.weights(18), group=3, strides=[2, 2], auto_pad="SAME_LOWER")


@case("convolution", "convolution", left=["Transpose"])
def one_and_three_dimensions(net):
    line = net.Conv(net.input(1, 8, 30), net.weights(4, 8, 4), strides=[3], auto_pad="SAME_UPPER")
    return line, net.Conv(net.input(1, 2, 4, 5, 6), net.weights(3, 2, 2, 3, 2))


@case("depthwise", "convolution", left=["Transpose", "Reduce", "Div", "Mul", "Concat"])
def squeeze_and_excite(net):
    x = net.Clip(net.Conv(net.input(2, 20, 6, 5), net.weights(20, 1, 3, 3), group=20, pads=[1] * 4), 0.0, 0.6)
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.weights(20, 20, 1, 1)))
    return net.Concat(net.Mul(x, gate), net.Mul(x, net.weights(5)), axis=1)


@case("convolution", "max_pool", "depthwise", left=["Transpose"])
def pools(net):
    x = net.Conv(net.input(1, 5, 10, 11), net.weights(5, 5, 1, 1))
    x = net.MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
    return net.AveragePool(x, kernel_shape=[2, 3], pads=[1] * 4, count_include_pad=1)


@case("convolution", left=["Transpose"])
def scale_along_the_width(net):
    """It has as many factors as the image has channels."""
    return net.Mul(net.Conv(net.input(1, 4, 3, 4), net.weights(4, 4, 1, 1)), net.weights(4))


@case("convolution", left=["Transpose"])
def padding_and_batch_norm_around_a_convolution(net):
    x = net.Conv(net.Pad(net.input(1, 8, "n", 6), [0, 0, 1, 2, 0, 0, 2, 0]), net.weights(5, 8, 3, 3))
    return net.BatchNormalization(x, net.weights(5), net.weights(5), net.weights(5), abs(net.weights(5)), epsilon=0.1)


@case("convolution", "convolution", left=["Transpose", "Pad"])
def padding_that_a_convolution_cannot_take(net):
    ones = net.Pad(net.input(1, 8, 5, 6), [0, 0, 1, 1, 0, 0, 1, 1], 1.0)
    channels = net.Pad(net.input(1, 7, 5, 6), [0, 1, 0, 0, 0, 0, 0, 0])
    return net.Conv(ones, net.weights(5, 8, 3, 3)), net.Conv(channels, net.weights(5, 8, 3, 3))


@case(left=["Reshape", "Reduce", "Sub", "Div", "Mul", "Add", "Sqrt", "Reciprocal", "Sizes", "Cast"])
def group_norm_as_pytorch_exports_it(net):
    x = net.input("b", 6, "m")
    y = net.InstanceNormalization(net.Reshape(x, [0, 2, -1]), net.weights(2), net.weights(2))
    return net.Reshape(y, net.Shape(x))


@case("dense")
def gemm_between_reshapes(net):
    x = net.input("b", "n", 12)
    y = net.Gemm(net.Reshape(x, [-1, 12]), net.weights(12, 7), net.weights(7))
    return net.Relu(net.Reshape(y, net.Concat(net.Shape(x, end=2), [7], axis=0)))


@case("dense", left=["Reshape", "Relu"])
def gemm_whose_columns_are_regrouped(net):
    y = net.Gemm(net.Reshape(net.input(2, 3, 12), [-1, 12]), net.weights(12, 8), net.weights(8))
    return net.Relu(net.Reshape(y, [2, 6, 4]))


@case("attention")
def keys_transposed_with_their_heads_merged(net):
    flat = net.Transpose(net.Reshape(net.input(2, 3, 5, 4), [6, 5, 4]), perm=[0, 2, 1])
    scores = net.MatMul(net.input(2, 3, 7, 4), net.Reshape(flat, [2, 3, 4, 5]))
    return net.MatMul(net.Reshape(net.Softmax(net.Flatten(scores, axis=3)), [2, 3, 7, 5]), net.input(2, 3, 5, 4))


@case(left=["Reshape", "Transpose", *SOFTMAX])
def reshapes_that_only_look_like_those(net):
    flat = net.Transpose(net.Reshape(net.input(2, 3, 5, 4), [6, 4, 5]), perm=[0, 2, 1])
    softmax = net.Softmax(net.Flatten(net.input(2, 3, 4), axis=1))
    return net.Reshape(flat, [2, 3, 4, 5]), net.Reshape(softmax, [2, 3, 4])


@case("attention", left=["Mul"])
def attention_whose_scale_saves_it_from_overflow(net):
    huge = net.Mul(net.input(4, 4), 1e20)
    x = net.Mul(huge, 1e-20)
    return net.MatMul(net.Softmax(net.MatMul(x, x)), x)


@case("dense", "dense", left=["If", "Greater", "Reduce", "Reshape"])
def products_in_branches(net):
    x = net.input("n", 6)
    then, otherwise = (net.body(lambda: net.Relu(net.MatMul(x, net.weights(6, 3)))) for _ in range(2))
    return net.If(net.Greater(net.ReduceSum(x, keepdims=0), 0.0), then_branch=then, else_branch=otherwise)


def outputs_of(net, name):
    outputs = CASES[name][0](net)
    return [outputs] if isinstance(outputs, str) else list(outputs)


@pytest.mark.parametrize("name", CASES)
def test_what_becomes_a_kernel(name):
    net = Net()
    kernels, others = prepared(net.model(outputs_of(net, name)), Recipe("test", (), True, AVX512))
    assert (sorted(kernels), set(others)) == CASES[name][1:3]


def compiled(names, machine):
    net = Net()
    outputs = {output: name for name in names for output in outputs_of(net, name)}
    source = net.model(outputs).SerializeToString()
    return net, outputs, source, build(source, resolve_target("local-task"), recipe=Recipe("test", (), True, machine))


@pytest.mark.parametrize(
    ("machine", "everything"),
    [(AVX512, True), (AVX2, False), *(pytest.param(m, True, marks=pytest.mark.slow) for m in (AVX2, NEON))],
)
def test_results(machine, everything):
    net, outputs, source, path = compiled([name for name in CASES if everything or CASES[name][3]], machine)
    peer = reference(source)
    for sizes, workers in zip(SIZES, (2, 1, 5), strict=True):
        feed = net.feed(sizes)
        results = srt.load(path, srt.device(workers=workers))(**feed)
        for name, result, expected in zip(outputs.values(), results, peer.run(None, feed), strict=True):
            np.testing.assert_allclose(
                result.numpy(), expected, rtol=1e-4, atol=5e-5, err_msg=f"{name} {sizes}", strict=True
            )


def test_sizes_that_do_not_fit_are_refused_and_empty_ones_are_not():
    net, _, _, path = compiled([name for name in CASES if CASES[name][3]], AVX2)
    program, feed = srt.load(path), net.feed(SIZES[0])
    for name, (shape, _) in net.inputs.items():
        if "m" in shape:
            with pytest.raises(srt.Error, match=r"do not fit|must have|do not agree"):
                program(**feed | {name: np.delete(feed[name], 0, shape.index("m"))})[0].numpy()
    assert program(**net.feed({"b": 0, "n": 0, "m": 4}))[0].numpy().shape == (0, 0, 50)


def test_a_spelled_gelu_is_recognised_and_its_look_alikes_are_not():
    net = Net()
    x, other = net.input("n", 9), net.input("n", 9)

    def gate(inner, one=1.0):
        return net.Add(one, net.Erf(inner))

    usual = gate(net.Div(x, 2**0.5))
    outputs = [net.Mul(net.Mul(0.5, other), gate(net.Mul(0.5**0.5, other))), net.Mul(x, net.Mul(usual, 0.5))]
    outputs += [net.Mul(net.Mul(other, usual), 0.5), net.Mul(net.Mul(x, usual), 0.4)]
    for unusual in (gate(net.Div(x, 1.41)), gate(net.Div(2**0.5, x)), gate(net.Div(x, 2**0.5), 0.5)):
        outputs.append(net.Mul(net.Mul(x, unusual), 0.5))
    model = net.model(outputs)
    assert prepared(model, Recipe("simplified", simplify=True))[1].count("Gelu") == 2
    assert_agrees(model, list(net.feed({"n": 40}).values()))


def test_gelu_is_as_exact_as_float32_allows():
    net = Net()
    source = net.model([net.Gelu(net.MatMul(net.input("n", 1), np.ones((1, 1), np.float32)))])
    assert prepared(source, Recipe("test", (), True, AVX2)) == (["dense"], [])
    x = np.float32([*np.linspace(-9, 9, 20001), -1e30, 1e30, -1e-30, 0])
    expected = np.array([0.5 * at * math.erfc(-at / math.sqrt(2)) for at in x.tolist()])
    program = srt.load(source)
    assert (abs(program(x[:, None]).numpy()[:, 0] - expected) <= 3e-7 * abs(x)).all()
    assert program(np.float32([[-1e30], [-6], [np.inf]])).numpy().ravel().tolist() == [0, 0, np.inf]
    assert np.isnan(program(np.float32([[np.nan]])).numpy())


def test_no_sum_leaves_the_registers_of_an_avx2_product(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))  # a cached program leaves no assembly
    net = Net()
    x = net.MatMul(net.input(256, 576), net.weights(576, 96))
    stem = net.Conv(net.input(1, 3, 64, 64), net.weights(32, 3, 3, 3), strides=[2, 2])
    source = net.model([net.Mul(x, net.Sigmoid(x)), stem])
    flags = [f"--iree-hal-dump-executable-intermediates-to={tmp_path}"]
    srt.compile(source, target="cpu:znver2", flags=flags, check=False)
    blocks = re.split(r"\n\.LBB\w+:|\n\tj", "".join(path.read_text() for path in tmp_path.glob("*.s")))
    loops = [block for block in blocks if block.count("vfmadd") == 48]
    assert len(loops) == 2
    assert not any(re.search(r"%ymm\d+, -?\d*\(%r[sb]p\)", loop) for loop in loops)
