"""Operators at the edges of their domains, against NumPy and ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import shortrt as srt

from onnx_support import assert_agrees, floats, parse

pytestmark = pytest.mark.needs_compiler


def make(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {graph}').SerializeToString()


def check(results, expected, **tolerance):
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result.numpy(), wanted, strict=True, **tolerance)
        else:
            np.testing.assert_array_equal(result.numpy(), wanted, strict=True)


@pytest.mark.parametrize("kind", ["uint8", "uint16", "uint32", "uint64"])
def test_unsigned_operators(kind):
    graph = """(T[4, 6] a, T[1] low, T[1] high) => (T[4, 6] size, T[4, 6] clipped, T[4, 6] raised, T[1, 1] sum) {
        size = Abs(a)
        clipped = Clip(a, low, high)
        raised = Clip(a, high)
        sum = ReduceL1(a)
    }""".replace("T[1]", kind).replace("T[", f"{kind}[")
    most = np.iinfo(kind).max
    a = np.random.default_rng(0).integers(0, most, (4, 6), kind)
    low, high = np.array(3, kind), np.array(most // 4 * 3, kind)
    expected = [a, a.clip(low, high), np.maximum(a, high), a.sum(dtype=kind, keepdims=True)]
    check(srt.loads(make(graph))(a, low, high), expected)


@pytest.mark.parametrize("kind", ["uint8", "uint16", "uint32", "uint64"])
def test_unsigned_division_and_order(kind):
    graph = """(T[8, 1] a, T[8] b) => (T[8, 8] quotient, T[8, 8] rest, T[3] top, int64[3] at) <int64[1] k = {3}> {
        quotient = Div(a, b)
        rest = Mod(a, b)
        top, at = TopK(b, k)
    }""".replace("T[", f"{kind}[")
    most = np.iinfo(kind).max
    b = np.array([1, most, 2, most // 2, most // 2 + 1, 7, most - 1, most // 3], kind)
    a, at = b[:, None], np.int64([1, 6, 4])
    check(srt.loads(make(graph))(a, b), [a // b, a % b, b[at], at])


def test_max_pools_with_uneven_padding(device):
    graph = """(float[1, 2, 4, 4] x, int8[1, 2, 4, 4] n) => (float[1, 2, 2, 2] y, int8[1, 2, 4, 4] m) {
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)
        m = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(n)
    }"""
    n = np.random.default_rng(0).integers(-128, 0, (1, 2, 4, 4), np.int8)
    feed = {"x": n.astype(np.float32), "n": n}
    check(srt.loads(make(graph), device)(**feed), onnxruntime.InferenceSession(make(graph)).run(None, feed))


@pytest.mark.parametrize("length", [2, "n"])
@pytest.mark.parametrize("call", ["MaxPool<{}>(x)", "AveragePool<{}>(x)", "LpPool<{}>(x)", "Conv<{}>(x, w)"])
def test_a_window_that_is_larger_than_its_input_reads_nothing_beyond(call, length):
    node = call.format("kernel_shape = [3], strides = [2]")
    graph = f"(float[4, 1, {length}] x) => (float[?, ?, ?] y) <float[1, 1, 3] w = {{1, 2, 3}}> {{ y = {node} }}"
    with pytest.raises(srt.Error, match="smaller than the window"):
        srt.loads(make(graph), check=False)(np.ones((4, 1, 2), np.float32)).numpy()


def test_a_window_that_is_larger_than_its_input_and_is_padded_or_rounded_up():
    graph = """(float[4, 3, 2] x) => (float[?, ?, ?] y, float[?, ?, ?] z) {
        y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(x)
        z = AveragePool<kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER">(x)
    }"""
    x = np.random.default_rng(0).standard_normal((4, 3, 2), np.float32)
    check(srt.loads(make(graph), check=False)(x), [x.max(2, keepdims=True), x.mean(2, keepdims=True)], rtol=1e-5)


def test_negative_padding(run_python):
    graph = """(float[2, 3] x, int64[4] widths) => (float[?, ?] y, float[3, 2] z) <int64[4] fixed = {0, -2, 1, 1}> {
        y = Pad(x, widths)
        z = Pad(x, fixed)
    }"""
    done = run_python(f"""
        import shortrt as srt
        print([r.numpy().tolist() for r in srt.loads({make(graph)!r})([[1, 2, 3], [4, 5, 6]], [-1, 1, 0, -1])])
    """)
    assert done.stdout == "[[[0.0, 4.0, 5.0]], [[3.0, 0.0], [6.0, 0.0], [0.0, 0.0]]]\n", done.stderr


def test_a_pool_of_bytes_and_a_large_negation(device):
    graph = """(uint8[1, 2, 4, 4] x, int32[2] n) => (uint8[1, 2, 5, 5] y, int32[2] m) {
        y = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(x)
        m = Neg(n)
    }"""
    feed = {"x": np.random.default_rng(0).integers(0, 256, (1, 2, 4, 4), np.uint8), "n": np.int32([2**24 + 1, -7])}
    check(srt.loads(make(graph), device)(**feed), onnxruntime.InferenceSession(make(graph)).run(None, feed))


def test_powers(device):
    graph = """(float[n] x, float[n] y) => (float[n] any, float[n] fifth, float[n] fourth)
                <float five = {5}, float four = {4}> { any = Pow(x, y) fifth = Pow(x, five) fourth = Pow(x, four) }"""
    x, y = np.float32(np.meshgrid([-3, -1, -0.5, 0, 1, 2.5], [-3, -2, 0, 0.5, 1, 2, 7])).reshape(2, -1)
    with np.errstate(all="ignore"):
        check(srt.loads(make(graph), device)(x, y), [x**y, x**5, x**4], rtol=1e-5)


def test_powers_of_integers():
    program = srt.loads(make("(int64[4] x, int64[4] y) => (int64[4] z) { z = Pow(x, y) }"))
    assert program([-2, 0, 7, -3], [3, 0, 11, 14]).numpy().tolist() == [-8, 1, 7**11, 3**14]


@pytest.mark.parametrize("size", [4, 5, 6])
@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "])
def test_pools_that_overhang(pool, size):
    windows = ["kernel_shape = [3, 3], strides = [2, 2]", "kernel_shape = [2, 3], strides = [3, 3]"]
    options = [f"{window}, pads = {pads}" for window in windows for pads in ([0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0])]
    nodes = [f"y{n} = {pool}{each}, ceil_mode = 1>(x)" for n, each in enumerate(options)]
    results = ", ".join(f"float[1, 2, ?, ?] y{n}" for n in range(len(nodes)))
    source = make(f"(float[1, 2, {size}, {size}] x) => ({results}) {{ {' '.join(nodes)} }}")
    x = np.random.default_rng(0).standard_normal((1, 2, size, size), np.float32)
    check(srt.loads(source)(x), onnxruntime.InferenceSession(source).run(None, {"x": x}), atol=1e-6)


def test_a_reshape_that_does_not_divide():
    program = srt.loads(make("(float[n, 2] x) => (float[?, 3] y) <int64[2] to = {-1, 3}> { y = Reshape(x, to) }"))
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    with pytest.raises(srt.ArgumentError, match=r"sizes do not agree.*Reshape y"):
        program(x)
    assert srt.compare(program(x[:3]), x[:3].reshape(2, 3))


def test_sums_of_float16_are_kept_in_float32(device):
    model = parse(
        """(float16[1, 2, 4096] x) => (float16[1, 2] sum, float16[1, 2] mean, float16[1, 2] norm, float16[1, 2, 1] pool,
                float16[1, 2, 4096] running, float16[1, 2, 4096] weights, float16[1, 2, 4096] normal,
                float16[1, 2] dot) {
            small = Mul(x, tenth)
            sum = ReduceSum<keepdims = 0>(small, last)
            mean = ReduceMean<keepdims = 0>(x, last)
            norm = ReduceL2<keepdims = 0>(x, last)
            pool = GlobalAveragePool(x)
            running = CumSum(small, axis)
            weights = Softmax(small)
            normal = LayerNormalization(x, ones)
            dot = Einsum<equation = "abc->ab">(small)
        }""",
        last=[-1],
        axis=2,
        tenth=np.float16(0.125),
        ones=np.ones(4096, np.float16),
    )
    x = np.random.default_rng(0).uniform(20, 30, (1, 2, 4096)).astype(np.float16)
    assert_agrees(model, [x], device=device, rtol=2e-3, atol=1e-6)


def test_functions_at_the_edges_of_float32():
    names = ["Acosh", "Asinh", "Cosh", "Sign", "Sinh", "Softplus"]
    pairs = {"Max": "Max", "Min": "Min", "Pow": "Pow", "Mod": "Mod<fmod = 1>"}
    nodes = [f"{name}_ = {name}(x)" for name in names] + [f"{name}_ = {call}(a, x)" for name, call in pairs.items()]
    results = [f"float[n] {name}_" for name in names] + [f"float[n, n] {name}_" for name in pairs]
    model = parse(f"(float[n] x, float[n, 1] a) => ({', '.join(results)}) {{ {' '.join(nodes)} }}")
    x = np.float32([0, 1e-10, 1e-4, 0.5, 1, 1.0001, 2.5, 30, 89.2, 1000, 1e10, 3e38, np.inf, np.nan])
    x = np.concatenate([x, -x])
    assert_agrees(model, [x, x[:, None]], atol=1e-30)


def test_remainders_of_floats_are_exact(device):
    graph = "(float[n, 1] a, float[m] b) => (float[n, m] rest) { rest = Mod<fmod = 1>(a, b) }"
    a, b = np.float32([[2], [-1e9], [3e38], [1e-30]]), np.float32([0.1, -7, 1e-30, np.inf])
    check([srt.loads(make(graph), device)(a, b)], [np.fmod(a, b)], rtol=0)


def test_angles_far_from_zero():
    program = srt.loads(make("(float[n] x) => (float[n] s, float[n] c) { s = Sin(x) c = Cos(x) }"))
    x = (np.geomspace(1e-3, 3e38, 2000) * (-1) ** np.arange(2000)).astype(np.float32)
    check(program(x), [np.float32(f(np.float64(x))) for f in (np.sin, np.cos)], atol=1e-5)
    assert np.isnan(program([np.nan, np.inf])[0].numpy()).all()


def test_sums_of_exponentials_neither_overflow_nor_vanish():
    model = parse(
        "(float[3, 2] x) => (float[3, 1] total, float[3, 2] y) { total = ReduceLogSumExp(x, last) y = LogSoftmax(x) }",
        last=[1],
    )
    assert_agrees(model, [np.float32([[1000, 999], [-1000, -1200], [0, -np.inf]])])


def test_constants_that_differ_only_in_the_sign_of_zero():
    model = parse(
        "(float[2] x) => (float[2] a, float[2] b) { a = Div(x, plus) b = Div(x, minus) }",
        plus=np.float32([0, 0]),
        minus=np.float32([-0.0, -0.0]),
    )
    assert_agrees(model, [np.float32([1, -1])])


def test_sparse_constants():
    model = parse("(float[2, 3] x) => (float[2, 3] y) { shifted = Add(x, offset) y = Mul(shifted, factor) }")

    def sparse(name, places):
        parts = map(onnx.numpy_helper.from_array, (np.float32([10, 20]), np.int64(places)), (name, "places"))
        return onnx.helper.make_sparse_tensor(*parts, [2, 3])

    model.graph.sparse_initializer.append(sparse("offset", [1, 5]))
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["factor"], sparse_value=sparse("v", [[0, 1], [1, 0]]))
    )
    assert srt.loads(model.SerializeToString())(np.ones((2, 3), np.float32)).numpy().tolist() == [
        [0, 110, 0],
        [20, 0, 0],
    ]


def test_a_determinant_that_needs_pivoting():
    x = floats(3, 4, 4)
    x[0, 0, 0] = x[1, :, 2] = 0
    check([srt.loads(make("(float[n, 4, 4] x) => (float[n] y) { y = Det(x) }"))(x)], [np.linalg.det(x)], atol=1e-5)


@pytest.mark.parametrize("operator", ["LSTM", "GRU"])
def test_stacked_recurrent_layers(operator):
    gates = {"LSTM": 4, "GRU": 3}[operator] * 6
    layers = " ".join(
        f"y{n} = {operator}<hidden_size = 6>(x{n}, w{n}, r{n}, b{n}) x{n + 1} = Squeeze(y{n}, one)" for n in range(3)
    )
    shapes = {"w": (1, gates, 6), "r": (1, gates, 6), "b": (1, 2 * gates)}
    weights = {f"{name}{n}": floats(3, *shape)[n] + len(name) / 9 for name, shape in shapes.items() for n in range(3)}
    model = parse(f"(float[9, 2, 6] x0) => (float[9, 2, 6] x3) {{ {layers} }}", one=[1], **weights)
    assert_agrees(model, *([x] for x in floats(20, 9, 2, 6)))


def test_blocks_of_a_dynamic_image():
    model = parse(
        """(float[n, 8, h, w] x) => (float[n, 2, ?, ?] a, float[n, 2, ?, ?] b, float[n, 32, ?, ?] c) {
            a = DepthToSpace<blocksize = 2>(x)
            b = DepthToSpace<blocksize = 2, mode = "CRD">(x)
            c = SpaceToDepth<blocksize = 2>(x)
        }"""
    )
    assert_agrees(model, [floats(2, 8, 4, 6)])


def test_no_integer_division_ends_the_process(run_python):
    graph = "(int64[n] a, int64[n] b) => (int64[n] quotient, int64[n] rest) { quotient = Div(a, b) rest = Mod(a, b) }"
    done = run_python(f"""
        import shortrt as srt
        print([y.numpy().tolist() for y in srt.loads({make(graph)!r})([7, -7, 7, -(2**63)], [2, 2, -1, -1])])
    """)
    assert done.stdout == f"[[3, -3, -7, {-(2**63)}], [1, 1, 0, 0]]\n", done.stderr


def test_casts_of_unsigned_integers(device):
    model = parse(
        """(float[n] x, uint8[n] u, int8[n] s)
                => (uint8[n] a, uint32[n] b, float[n] c, int32[n] d, uint32[n] e, uint8[n] f) {
            a = Cast<to = 2>(x)
            b = Cast<to = 12>(x)
            c = Cast<to = 1>(u)
            d = Cast<to = 6>(u)
            e = Cast<to = 12>(s)
            f = Cast<to = 2>(s)
        }"""
    )
    arguments = np.float32([0, 127.5, 128, 255]), np.uint8([0, 127, 128, 255]), np.int8([0, 127, -128, -1])
    assert_agrees(model, arguments, device=device)
