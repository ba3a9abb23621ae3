"""Small models, as the text of a graph. A weight is named after its shape: `w_8x4`, or `p_8` if it is positive."""

import re

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

_ATTENTION = """(float[b, 2, {queries}, 16] q, float[b, 2, s, 16] k, float[b, 2, s, 16] v,
    bool[b, 1, {queries}, s] mask) => (float[b, 2, ?, 16] y)
    <float scale = {{0.25}}, float zero = {{0}}, float one = {{1}}> {{
    turned = Transpose<perm = [0, 1, 3, 2]>(k)
    scaled = Mul(q, scale)
    scores = MatMul(scaled, turned)
    negated = Neg(one)
    low = Div(negated, zero)
    masked = Where(mask, scores, low)
    weights = Softmax(masked)
    is_nan = IsNaN(weights)
    kept = Where(is_nan, zero, weights)
    y = MatMul(kept, v)
}}"""


def _unary(call: str, element: str = "float", constants: str = "") -> str:
    return f"({element}[n, m] x) => ({element}[?, ?] y) {constants} {{ y = {call} }}"


def _dense(activation: str) -> str:
    return f"(float[n, 22] x) => (float[n, 37] y) {{ h = MatMul(x, w_22x37) a = Add(h, w_37) y = {activation}(a) }}"


def _image(call: str, constants: str = "") -> str:
    return f"(float[n, 8, h, w] x) => (float[n, ?, ?, ?] y) {constants} {{ c = Conv(x, w_8x8x1x1) y = {call} }}"


GRAPHS = {
    "dense": _dense("Relu"),
    "sigmoid": _dense("Sigmoid"),
    "gelu": _dense("Gelu"),
    "hard swish": _dense("HardSwish"),
    "wide dense": "(float[n, 300] x) => (float[n, 300] y) { y = MatMul(x, w_300x300) }",
    "gemm": "(float[n, 9] x) => (float[n, 5] y) { y = Gemm<alpha = 0.5, beta = 0.9>(x, w_9x5, w_5) }",
    "matrices": "(float[b, n, d] x, float[b, d, m] z) => (float[b, n, m] y) { y = MatMul(x, z) }",
    "attention": _ATTENTION.format(queries="t"),
    "one query": _ATTENTION.format(queries=1),
    "layer norm": "(float[b, s, 21] x) => (float[b, s, 21] y) { y = LayerNormalization(x, w_21, p_21) }",
    "instance norm": _image("InstanceNormalization(c, w_8, p_8)"),
    "convolution": _image("Conv<pads = [1, 2, 0, 1], dilations = [1, 2], strides = [2, 1]>(c, w_6x8x2x2)"),
    "same convolution": _image('Conv<auto_pad = "SAME_LOWER">(c, w_6x8x2x2)'),
    "max pool": _image("MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c)"),
    "resize": _image(
        'Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(c, , s)',
        "<float[4] s = {1, 1, 0.5, 2}>",
    ),
    "nearest": _image('Resize<mode = "nearest">(c, , s)', "<float[4] s = {1, 1, 0.5, 0.5}>"),
    "concatenation": "(float[n, a] x, float[n, b] z) => (float[n, ?] y) { y = Concat<axis = 1>(x, z) }",
    "lstm": """(float[t, b, 5] x) => (float[t, 2, b, 6] y, float[2, b, 6] last) {
        y, last = LSTM<hidden_size = 6, direction = "bidirectional">(x, w_2x24x5, w_2x24x6)
    }""",
    "embedding": "(int64[b, s] ids) => (float[b, s, 4] y) { y = Gather(w_1000x4, ids) }",
    "scatter": """(float[n, 4] x, int64[e, 4] at, float[e, 4] new) => (float[n, 4] y) {
        y = ScatterElements<reduction = "add">(x, at, new)
    }""",
    "quantised": """(float[n, 16] x) => (float[n, 8] y) <float s = {0.02}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        y = MatMul(d, w_16x8)
    }""",
    "dynamic quantisation": """(float[n, 16] x) => (uint8[n, 16] y, float s, uint8 z) {
        y, s, z = DynamicQuantizeLinear(x)
    }""",
    "half sum": "(float16[n, m] x) => (float16[n, 1] y) <int64[1] last = {1}> { y = ReduceMean(x, last) }",
    "log sum": _unary("ReduceLogSumExp(x, last)", constants="<int64[1] last = {1}>"),
    "softplus": _unary("Softplus(x)"),
    "asinh": _unary("Asinh(x)"),
    "sine": _unary("Sin(x)"),
    "remainder": _unary("Mod(x, three)", "int32", "<int32 three = {3}>"),
    "softmax": _unary("Softmax(x)"),
    "column sums": _unary("ReduceSum(x, first)", constants="<int64[1] first = {0}>"),
    "transposition": "(float[n, 4, 4, 4] x) => (float[n, 4, 4, 4] y) { y = Transpose<perm = [0, 2, 3, 1]>(x) }",
    "layers": """(float[n, 22] x) => (float[n, 22] y) {
        a = MatMul(x, w_22x300)
        b = MatMul(a, w_300x300)
        y = MatMul(b, w_300x22)
    }""",
    "kept scatter": """(float[n, 4] x, int64[e, 4] at, float[e, 4] new) => (float[n, 4] y) {
        h = MatMul(x, w_4x4)
        changed = ScatterElements<reduction = "add">(h, at, new)
        y = Add(h, changed)
    }""",
    "reflection": _unary('Pad<mode = "reflect">(x, pads)', constants="<int64[4] pads = {0, 1, 0, 2}>"),
    "running sum": _unary("CumSum<exclusive = 1>(x, last)", constants="<int64 last = {1}>"),
    "steps": _unary("Slice(x, a, b, a, c)", constants="<int64[1] a = {1}, int64[1] b = {999}, int64[1] c = {2}>"),
    "top": "(float[9, n] x) => (float[3, n] y) <int64[1] k = {3}> { y, at = TopK<axis = 0>(x, k) }",
    "last maximum": "(float[n, m] x) => (int64[n, 1] y) { y = ArgMax<axis = 1, select_last_index = 1>(x) }",
    "nonzero": "(float[n, m] x) => (int64[2, ?] y) { y = NonZero(x) }",
    "beside noise": """(float[n, 22] x) => (float[n, 22] noise, float[n, 37] y) {
        noise = RandomNormalLike(x)
        y = MatMul(x, w_22x37)
    }""",
}


def model(name: str) -> ModelProto:
    text, random = GRAPHS[name], np.random.default_rng(0)
    made = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g {text}')
    for weight in dict.fromkeys(re.findall(r"\b[wp]_\d[\dx]*", text)):
        shape = list(map(int, weight[2:].split("x")))
        values = random.standard_normal(shape, np.float32) / 4
        made.graph.initializer.append(numpy_helper.from_array(abs(values) if weight[0] == "p" else values, weight))
    return made
