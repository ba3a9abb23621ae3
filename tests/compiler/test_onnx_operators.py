"""Operators that IREE alone gets wrong or crashes on, against NumPy and ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import shortrt as srt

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


@pytest.mark.parametrize("rows", ["2", "n"])
def test_indices_out_of_range(rows, run_python):
    graph = f"""(float[{rows}, 3] x, int64[2, 2] at, float[2] two, float[2, 2] four)
                => (float[2] taken, float[{rows}, 3] placed, float[{rows}, 3] spread) {{
        taken = GatherND(x, at)
        placed = ScatterND(x, at, two)
        spread = ScatterElements<axis = 1>(x, at, four)
    }}"""
    done = run_python(f"""
        import numpy as np, shortrt as srt
        results = srt.loads({make(graph)!r})([[0, 1, 2], [3, 4, 5]], [[-1, 0], [0, 2**40]], [6, 7], [[6, 7], [8, 9]])
        expected = [3, np.nan], [[0, 1, np.nan], [6, 4, 5]], [[7, 1, 6], [8, 4, np.nan]]
        for result, wanted in zip(results, expected):
            np.testing.assert_array_equal(result.numpy(), wanted)
    """)
    assert done.returncode == 0, done.stderr


def test_a_reshape_that_does_not_divide():
    program = srt.loads(make("(float[n, 2] x) => (float[?, 3] y) <int64[2] to = {-1, 3}> { y = Reshape(x, to) }"))
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    with pytest.raises(srt.ArgumentError, match=r"sizes do not agree.*Reshape y"):
        program(x)
    assert srt.compare(program(x[:3]), x[:3].reshape(2, 3))
