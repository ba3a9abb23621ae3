"""Cases for the layers, spelled as exporters spell them."""

import numpy as np

from benchmarks.operations.definition import Case, Dynamic, between, fixed, floats, integers, weights

_B, _T, _H, _W = Dynamic(8), Dynamic(128), Dynamic(56), Dynamic(60)
_SAME = "pads = [1, 1, 1, 1]"

PRODUCTS = [
    Case("dense", "p = MatMul(x, w) y = Add(p, b)", x=floats(128, 768), w=weights(768, 768), b=weights(768)),
    Case("dense_gelu_dynamic", "p = MatMul(x, w) y = Gelu(p)", opset=20, x=floats(1, _T, 384), w=weights(384, 1536)),
    Case("classifier", "y = Gemm<transB = 1>(x, w, b)", x=floats(1, 2048), w=weights(1000, 2048), b=weights(1000)),
    Case("narrow", "y = MatMul(x, w)", x=floats(50_000, 16), w=weights(16, 3)),
    Case("two_inputs", "y = MatMul(a, b)", a=floats(512, 512), b=floats(512, 512)),
    Case("matrix_vector", "y = MatMul(a, b)", a=floats(4096, 384), b=floats(384)),
    Case("small_matrices", "y = MatMul(a, b)", a=floats(10_000, 4, 4), b=floats(10_000, 4, 4)),
    Case("einsum", 'y = Einsum<equation = "bqc,bchw->bqhw">(a, b)', a=floats(1, 100, 256), b=floats(1, 256, 48, 48)),
    Case("f64", "y = MatMul(a, b)", a=floats(384, 384, dtype=np.float64), b=floats(384, 384, dtype=np.float64)),
    Case("f16", "y = MatMul(x, w)", x=floats(128, 768, dtype=np.float16), w=weights(768, 768, dtype=np.float16)),
    Case("i32", "y = MatMul(a, a)", a=integers(-9, 9, 256, 256, dtype=np.int32)),
    Case(
        "u8_i8",
        "y = MatMulInteger(x, w, zero)",
        x=integers(0, 256, 128, 768, dtype=np.uint8),
        w=fixed(integers(-64, 64, 768, 768, dtype=np.int8)),
        zero=np.uint8(128),
    ),
]

CONVOLUTIONS = [
    Case(
        "stem",
        "y = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, w)",
        x=floats(1, 3, 224, 224),
        w=weights(64, 3, 7, 7),
    ),
    Case("3x3_relu", f"c = Conv<{_SAME}>(x, w) y = Relu(c)", x=floats(1, 64, 56, 56), w=weights(64, 64, 3, 3)),
    Case("3x3_dynamic", f"y = Conv<{_SAME}>(x, w)", x=floats(1, 64, _H, _W), w=weights(64, 64, 3, 3)),
    Case("1x1", "y = Conv(x, w)", x=floats(1, 256, 28, 28), w=weights(128, 256, 1, 1)),
    Case("depthwise", f"y = Conv<group = 144, {_SAME}>(x, w)", x=floats(1, 144, 56, 56), w=weights(144, 1, 3, 3)),
    Case("dilated_1d", "y = Conv<dilations = [4], pads = [4, 4]>(x, w)", x=floats(1, 64, 4000), w=weights(64, 64, 3)),
    Case("3d", "y = Conv(x, w)", x=floats(1, 16, 16, 32, 32), w=weights(16, 16, 3, 3, 3)),
    Case(
        "transposed",
        f"y = ConvTranspose<strides = [2, 2], {_SAME}>(x, w)",
        x=floats(1, 64, 32, 32),
        w=weights(64, 32, 4, 4),
    ),
]

WINDOWS = [
    Case("max_3x3", f"y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], {_SAME}>(x)", x=floats(1, 64, 112, 112)),
    Case("max_13x13", "y = MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(x)", x=floats(1, 256, 20, 20)),
    Case(
        "max_u8",
        "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
        x=integers(0, 256, 1, 64, 112, 112, dtype=np.uint8),
    ),
    Case("average_dynamic", "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)", x=floats(1, 128, _H, _W)),
    Case(
        "average_31x31",
        "y = AveragePool<kernel_shape = [31, 31], pads = [15, 15, 15, 15], count_include_pad = 1>(x)",
        x=floats(1, 4, 128, 128),
    ),
    # transformers' EfficientNet pools with a window as wide as its channels are many.
    Case(
        "average_beyond_the_image",
        "y = AveragePool<kernel_shape = [1280, 1280], strides = [1280, 1280], ceil_mode = 1>(x)",
        x=floats(1, 1280, 7, 7),
    ),
    Case("global_average", "y = GlobalAveragePool(x)", x=floats(1, 96, 56, 56)),
    Case("bilinear", 'y = Resize<mode = "linear">(x, "", by)', x=floats(1, 21, 64, 64), by=[1.0, 1.0, 4.0, 4.0]),
    Case("bicubic", 'y = Resize<mode = "cubic">(x, "", "", to)', x=floats(1, 3, 480, 640), to=[1, 3, 224, 224]),
]

_RMS = "s = Mul(x, x) m = ReduceMean(s, axis) e = Add(m, tiny) r = Sqrt(e) n = Div(x, r) y = Mul(n, w)"
_SCALE, _CHANNELS = weights(768, scale=1), fixed(between(0.5, 1.5, 64))
NORMS = [
    Case("layer", "y = LayerNormalization(x, w, w)", x=floats(8, 128, 768), w=_SCALE),
    Case(
        "layer_residual", "s = Add(a, b) y = LayerNormalization(s, w)", a=floats(_T, 768), b=floats(_T, 768), w=_SCALE
    ),
    Case(
        "layer_f16",
        "y = LayerNormalization(x, w)",
        x=floats(8, 128, 768, dtype=np.float16),
        w=weights(768, dtype=np.float16, scale=1),
    ),
    Case("rms", _RMS, x=floats(8, 128, 768), w=_SCALE, axis=[-1], tiny=1e-6),
    Case("batch", "y = BatchNormalization(x, w, w, w, w)", x=floats(1, 64, 112, 112), w=_CHANNELS),
    Case("instance", "y = InstanceNormalization(x, w, w)", x=floats(1, 64, 112, 112), w=_CHANNELS),
    Case("group", "y = GroupNormalization<num_groups = 8>(x, w, w)", opset=21, x=floats(2, 64, 64, 64), w=_CHANNELS),
    Case("softmax_vocabulary", "y = Softmax(x)", x=floats(1, 151_936)),
    Case("softmax_scores_dynamic", "y = Softmax(x)", x=floats(_B, 12, _T, _T)),
    Case("softmax_classes", "y = Softmax<axis = 1>(x)", x=floats(1, 21, 128, 128)),
    Case("softmax_f64", "y = Softmax(x)", x=floats(10_000, 10, dtype=np.float64)),
    Case("log_softmax", "y = LogSoftmax(x)", x=floats(32, 32_000)),
]

_ATTEND = """t = Transpose<perm = [0, 1, 3, 2]>(k) p = MatMul(q, t) s = Mul(p, scale) m = Add(s, mask)
    a = Softmax(m) y = MatMul(a, v)"""


def _attention(name: str, heads: int, queries: int, keys: int, width: int) -> Case:
    q, kv = floats(1, heads, queries, width), floats(1, heads, keys, width)
    return Case(name, _ATTEND, q=q, k=kv, v=kv, mask=floats(1, 1, 1, keys), scale=width**-0.5)


SEQUENCES = [
    _attention("attention", 12, 197, 197, 64),
    _attention("attention_dynamic", 12, _T, _T, 32),
    _attention("one_query_2048_keys", 8, 1, Dynamic(2048), 64),
    Case(
        "rope",
        """a, b = Split<axis = -1, num_outputs = 2>(x) n = Neg(b) turned = Concat<axis = -1>(n, a)
        c = Mul(x, cosines) s = Mul(turned, sines) y = Add(c, s)""",
        x=floats(1, 16, _T, 128),
        cosines=floats(_T, 128),
        sines=floats(_T, 128),
    ),
    Case(
        "lstm",
        "y = LSTM<hidden_size = 256>(x, w, r)",
        x=floats(100, 1, 128),
        w=weights(1, 1024, 128),
        r=weights(1, 1024, 256),
    ),
    Case(
        "gru_dynamic",
        "y = GRU<hidden_size = 128, linear_before_reset = 1>(x, w, r)",
        x=floats(Dynamic(50), _B, 128),
        w=weights(1, 384, 128),
        r=weights(1, 384, 128),
    ),
]
