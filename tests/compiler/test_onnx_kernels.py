"""Each kernel and each pattern that leads to one, against ONNX Runtime. All the cases share one model."""

import functools
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.kernels import winograd
from shortrt.compiler.kernels.window import Window
from shortrt.compiler.onnx_graph import Graph
from shortrt.compiler.onnx_lowering import lower_to_kernels
from shortrt.compiler.onnx_padding import round_pools_down
from shortrt.compiler.onnx_rewrites import tidy
from shortrt.compiler.recipes import Machine, Recipe

pytestmark = pytest.mark.needs_compiler

AVX512, AVX2, NEON = Machine(16, 32), Machine(8, 16, rows_per_block=8), Machine(4, 32, tasks_per_worker=7, winograd=2)
SIZES = [{"b": 2, "n": 37, "m": 150}, {"b": 1, "n": 1, "m": 1}, {"b": 3, "n": 64, "m": 5}]


class Net:
    """Builds a graph: `net.Add(a, b)` adds a node, and arrays or floats among its inputs become constants."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.names = (f"v{i}" for i in itertools.count())
        self.nodes, self.constants, self.inputs = [], [], {}

    def input(self, *shape, dtype=np.float32):
        self.inputs[name := next(self.names)] = shape, np.dtype(dtype)
        return name

    def weights(self, *shape):
        return self.random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:]) + 1))

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, next(self.names)))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*inputs, **attributes):
            self.nodes.append(helper.make_node(operator, map(self._name, inputs), [next(self.names)], **attributes))
            return self.nodes[-1].output[0]

        return add

    def model(self, outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype) in self.inputs.items()
        ]
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "cases", inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)

    def feed(self, sizes):
        def one(shape, dtype):
            values = self.random.standard_normal([sizes.get(size, size) for size in shape], np.float32)
            return values > 0.5 if dtype.kind == "b" else values

        return {name: one(*type) for name, type in self.inputs.items()}


CASES = {}


def case(*kernels, left=(), quick=False):
    """Register a case, with the kernels that it becomes and the standard operators that remain."""
    return lambda function: CASES.setdefault(function.__name__, (function, sorted(kernels), set(left), quick))


@case("dense", quick=True)
def dense_with_gelu_and_residual(net):
    x = net.Add(net.weights(50), net.MatMul(net.input("b", "n", 19), net.weights(19, 50)))
    gelu = net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
    return net.Add(gelu, net.input("b", "n", 50))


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
    return functools.reduce(net.Sub, parts)


@case("dense", left=["Softmax", "Add", "Relu"])
def product_that_is_also_used_elsewhere(net):
    x = net.Add(net.MatMul(net.input(5, 4), net.weights(4, 5)), net.weights(5))
    return net.Add(net.Relu(x), net.Softmax(x))


@case("dense", left=["Add"])
def bias_along_the_rows(net):
    return net.Add(net.MatMul(net.input(5, 4), net.weights(4, 5)), net.weights(5, 1))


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


@case(left=["MatMul", "Softmax"])
def attention_that_broadcasts_its_keys(net):
    return net.MatMul(net.Softmax(net.MatMul(net.input(2, 5, 4), net.input(1, 4, 6))), net.input(1, 6, 3))


@case("convolution", "max_pool", left=["Transpose", "Pad"], quick=True)
def stem(net):
    x = net.Conv(net.input("b", 3, 17, 14), net.weights(20, 3, 5, 5), net.weights(20), strides=[2, 2], pads=[2] * 4)
    return net.MaxPool(net.Sub(x, 9.0), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


@case("to_tiles", "dense", "from_tiles", left=["Transpose"], quick=True)
def residual_block(net):
    x = net.input("b", 48, 27, 23)
    return net.Relu(net.Add(net.Conv(x, net.weights(48, 48, 3, 3), net.weights(48), pads=[1] * 4), x))


@case("to_tiles", "dense", "from_tiles", left=["Transpose"])
def unevenly_padded_3x3(net):
    return net.Conv(net.input(1, 64, 21, 26), net.weights(80, 64, 3, 3), pads=[0, 2, 1, 0])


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


@case("depthwise", "convolution", left=["Transpose", "ReduceMean", "Mul", "Concat"])
def squeeze_and_excite(net):
    x = net.Clip(net.Conv(net.input(2, 20, 6, 5), net.weights(20, 1, 3, 3), group=20, pads=[1] * 4), 0.0, 0.6)
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.weights(20, 20, 1, 1)))
    return net.Concat(net.Mul(x, gate), net.Mul(x, net.weights(5)), axis=1)


@case("max_pool", "depthwise", left=["Transpose"])
def pools(net):
    x = net.MaxPool(net.input(1, 5, 10, 11), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
    return net.AveragePool(x, kernel_shape=[2, 3], pads=[1] * 4, count_include_pad=1)


def outputs_of(net, name):
    outputs = CASES[name][0](net)
    return [outputs] if isinstance(outputs, str) else list(outputs)


@pytest.mark.parametrize("name", CASES)
def test_what_becomes_a_kernel(name):
    net = Net()
    graph = Graph(net.model(outputs_of(net, name)))
    round_pools_down(graph)
    tidy(graph)
    graph = Graph(graph.to_model())
    lower_to_kernels(graph, AVX512)
    nodes = graph.to_model().graph.node
    assert sorted(graph.kernels[n.output[0]].name for n in nodes if n.output[0] in graph.kernels) == CASES[name][1]
    assert {n.op_type for n in nodes if n.output[0] not in graph.kernels} == CASES[name][2]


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
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    peer = onnxruntime.InferenceSession(source, options)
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
            with pytest.raises(srt.Error, match=r"do not fit|must have"):
                program(**feed | {name: np.delete(feed[name], 0, shape.index("m"))})[0].numpy()
    assert program(**net.feed({"b": 0, "n": 0, "m": 4}))[0].numpy().shape == (0, 0, 50)


def test_winograd_is_chosen_by_size():
    window = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    chosen = [winograd.choose_size(AVX512, window, [1, n, n, c], c) for n, c in ((56, 64), (7, 512), (56, 24))]
    assert chosen == [4, 0, 0]
