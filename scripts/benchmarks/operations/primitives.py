"""Cases for each primitive, at the sizes and on the axes that real models use."""

from typing import Any

import numpy as np

from benchmarks.operations.definition import Case, Dynamic, between, distinct, fixed, flags, floats, integers, weights

_B, _T, _N = Dynamic(8), Dynamic(128), Dynamic(100_000)
_TOKENS, _OPEN_TOKENS = (8, 128, 768), (_B, _T, 768)
_HIDDEN, _SCORES, _MAPS = (2, 128, 3072), (8, 12, 128, 128), (1, 64, 112, 112)
_X, _POSITIVE = floats(*_TOKENS), between(0.1, 9, *_TOKENS)
_F16, _F64 = floats(*_TOKENS, dtype=np.float16), floats(*_TOKENS, dtype=np.float64)
_PHOTO = integers(0, 256, 1, 720, 1280, 3, dtype=np.uint8)


def _whole(dtype: type, low: int = 0, high: int = 100) -> dict[str, Any]:
    """Two operands of one integer type, of which the second is never zero."""
    return {"a": integers(low, high, 512, 1024, dtype=dtype), "b": integers(1, high, 512, 1024, dtype=dtype)}


ELEMENTWISE = [
    Case("add", "y = Add(a, b)", a=_X, b=_X),
    Case("add_small", "y = Add(a, b)", a=floats(1, 768), b=floats(1, 768)),
    Case("add_dynamic", "y = Add(a, b)", a=floats(*_OPEN_TOKENS), b=floats(*_OPEN_TOKENS)),
    Case("add_mask", "y = Add(x, mask)", x=floats(*_SCORES), mask=floats(8, 1, 1, 128)),
    Case("scale_channels", "y = Mul(x, gate)", x=floats(1, 672, 14, 14), gate=floats(1, 672, 1, 1)),
    Case("outer_difference", "y = Sub(a, b)", a=floats(512, 1, 3), b=floats(1, 512, 3)),
    Case("divide_rows", "y = Div(a, b)", a=_X, b=between(1, 2, 8, 128, 1)),
    Case("relu", "y = Relu(x)", x=floats(*_MAPS)),
    Case("prelu", "y = PRelu(x, slope)", x=floats(*_MAPS), slope=weights(64, 1, 1)),
    Case("hard_swish", "y = HardSwish(x)", x=floats(*_MAPS)),
    Case("sigmoid", "y = Sigmoid(x)", x=floats(1, 8400, 80)),
    Case("tanh", "y = Tanh(x)", x=_X),
    Case("exp", "y = Exp(x)", x=_X),
    Case("log", "y = Log(x)", x=_POSITIVE),
    Case("power", "y = Pow(x, gamma)", x=between(0, 1, 1, 3, 256, 256), gamma=2.2),
    Case("sine_cosine", "y = Sin(x) z = Cos(x)", x=between(0, 2048, 2048, 64)),
    Case("mish", "y = Mish(x)", x=floats(1, 64, 52, 52)),
    Case("gelu", "y = Gelu(x)", opset=20, x=floats(*_HIDDEN)),
    Case("swiglu", "s = Sigmoid(a) t = Mul(a, s) y = Mul(t, b)", a=floats(_T, 3072), b=floats(_T, 3072)),
    Case("where", "y = Where(mask, x, low)", mask=flags(8, 1, 128, 128), x=floats(*_SCORES), low=-1e9),
    Case("compare", "y = Greater(a, b)", a=_X, b=_X),
    Case("round_clip", "r = Round(x) y = Clip(r, low, high)", x=_X, low=-2.0, high=2.0),
    Case(
        "normalize_photo",
        "f = Cast<to = 1>(x) d = Sub(f, mean) s = Div(d, spread) y = Transpose<perm = [0, 3, 1, 2]>(s)",
        x=_PHOTO,
        mean=[123.7, 116.3, 103.5],
        spread=[58.4, 57.1, 57.4],
    ),
    Case("quantize", "y = QuantizeLinear(x, scale, zero)", x=_X, scale=1 / 32, zero=np.uint8(128)),
    Case("dequantize", "y = DequantizeLinear(x, scale)", x=integers(-128, 128, *_TOKENS, dtype=np.int8), scale=0.1),
    Case("add_f16", "y = Add(a, b)", a=_F16, b=_F16),
    Case("sigmoid_f16", "y = Sigmoid(x)", x=_F16),
    Case("multiply_add_f64", "p = Mul(a, b) y = Add(p, a)", a=_F64, b=_F64),
    Case("exp_f64", "y = Exp(x)", x=floats(512, 512, dtype=np.float64)),
    Case("add_i64", "y = Add(a, b)", **_whole(np.int64)),
    Case("remainder_i64", "y = Mod(a, b)", **_whole(np.int64, -10_000, 10_000)),
    Case("divide_i32", "y = Div(a, b)", **_whole(np.int32, -10_000, 10_000)),
    Case("add_i16", "y = Add(a, b)", **_whole(np.int16, -100)),
    Case("max_i8", "y = Max(a, b)", **_whole(np.int8, -100)),
    Case("and_u8", "y = BitwiseAnd(a, b)", **_whole(np.uint8)),
    Case("xor_u16", "y = BitwiseXor(a, b)", **_whole(np.uint16)),
    Case("shift_u32", 'y = BitShift<direction = "LEFT">(a, b)', **_whole(np.uint32, high=24)),
    Case("hash_u64", "p = Mul(a, b) y = BitwiseXor(p, a)", **_whole(np.uint64, high=2**31)),
    Case("logic_bool", "n = Not(b) y = And(a, n)", a=flags(8, 512, 512), b=flags(8, 1, 512)),
    Case("cast_to_f16", "y = Cast<to = 10>(x)", x=_X),
    Case("cast_through_bf16", "h = Cast<to = 16>(x) y = Cast<to = 1>(h)", x=_X),
    Case("cast_to_i64", "y = Cast<to = 7>(x)", x=_POSITIVE),
]

INDEX_MAPS = [
    Case("transpose", "y = Transpose(x)", x=floats(1024, 1024)),
    Case("split_heads", "y = Transpose<perm = [0, 2, 1, 3]>(x)", x=floats(8, 128, 12, 64)),
    Case("transpose_keys_dynamic", "y = Transpose<perm = [0, 2, 3, 1]>(x)", x=floats(_B, _T, 12, 64)),
    Case("channels_last", "y = Transpose<perm = [0, 2, 3, 1]>(x)", x=floats(*_MAPS)),
    Case("channels_first_u8", "y = Transpose<perm = [0, 3, 1, 2]>(x)", x=_PHOTO),
    Case("transpose_f16", "y = Transpose<perm = [0, 2, 1]>(x)", x=_F16),
    Case("transpose_f64", "y = Transpose(x)", x=floats(1000, 500, dtype=np.float64)),
    Case("patches", "y = Transpose<perm = [0, 2, 4, 1, 3, 5]>(x)", x=floats(4, 3, 14, 16, 14, 16)),
    Case("pixel_shuffle", 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', x=floats(*_MAPS)),
    Case("reshape", "y = Reshape(x, shape)", x=_X, shape=[8, 128, 12, 64]),
    Case("last_token", "y = Slice(x, start, end, axis)", x=floats(*_OPEN_TOKENS), start=[-1], end=[2**62], axis=[1]),
    Case(
        "every_other_pixel",
        "y = Slice(x, start, end, axes, step)",
        x=floats(1, 3, 640, 640),
        start=[0, 1],
        end=[640, 640],
        axes=[2, 3],
        step=[2, 2],
    ),
    Case("flip", "y = Slice(x, last, end, last, last)", x=floats(*_MAPS), last=[-1], end=[-(2**62)]),
    Case("split", "y, z = Split<axis = -1, num_outputs = 2>(x)", x=floats(*_HIDDEN)),
    Case("concat_channels", "y = Concat<axis = 1>(a, b)", a=floats(1, 128, 56, 56), b=floats(1, 64, 56, 56)),
    Case("concat_cache", "y = Concat<axis = 2>(a, b)", a=floats(1, 8, Dynamic(1023), 128), b=floats(1, 8, 1, 128)),
    Case("concat_columns", "y = Concat<axis = 1>(a, b, c)", a=floats(_N, 2), b=floats(_N, 2), c=floats(_N, 1)),
    Case("pad", "y = Pad(x, pads)", x=floats(*_MAPS), pads=[0, 0, 1, 1, 0, 0, 1, 1]),
    Case("pad_reflect", 'y = Pad<mode = "reflect">(x, pads)', x=floats(*_MAPS), pads=[0, 0, 3, 3, 0, 0, 3, 3]),
    Case("repeat_heads", "y = Expand(x, shape)", x=floats(1, 8, 1, 256, 128), shape=[1, 8, 4, 256, 128]),
    Case("tile", "y = Tile(x, repeats)", x=floats(1, 100, 256), repeats=[8, 1, 2]),
    Case("triangle", "y = Trilu<upper = 0>(x)", x=floats(1024, 1024)),
    Case("one_hot", "y = OneHot(x, depth, values)", x=integers(0, 1000, 512), depth=1000, values=[0.0, 1.0]),
    Case("upsample_nearest", 'y = Resize(x, "", scales)', x=floats(1, 128, 40, 40), scales=[1.0, 1.0, 2.0, 2.0]),
]

_IDS, _TABLE = integers(0, 30522, 8, 128), weights(30522, 384)
GATHERS = [
    Case("embedding", "y = Gather(table, ids)", table=_TABLE, ids=_IDS),
    Case("embedding_f16", "y = Gather(table, ids)", table=weights(30522, 384, dtype=np.float16), ids=_IDS),
    Case(
        "embedding_bag",
        "rows = Gather(table, ids) y = ReduceSum<keepdims = 0>(rows, axis)",
        table=weights(100_000, 64),
        ids=integers(0, 100_000, Dynamic(512), 40),
        axis=[1],
    ),
    Case("few_rows", "y = Gather(x, ids)", x=floats(20_000, 256), ids=integers(0, 20_000, 64)),
    Case("columns", "y = Gather<axis = 1>(x, ids)", x=floats(1024, 1024), ids=integers(0, 1024, 256, dtype=np.int32)),
    Case("table_u8", "y = Gather(table, x)", table=fixed(distinct(256, 256, dtype=np.uint8)), x=integers(0, 256, _N)),
    Case(
        "elements", "y = GatherElements<axis = -1>(x, ids)", x=floats(12, 128, 512), ids=integers(0, 512, 12, 128, 128)
    ),
    Case("points", "y = GatherND(x, places)", x=floats(128, 128, 64), places=integers(0, 128, 10_000, 2)),
    Case("grid_sample", "y = GridSample(x, grid)", x=floats(1, 32, 64, 64), grid=between(-1.1, 1.1, 1, 64, 64, 2)),
    Case("nonzero", "y = NonZero(x)", x=flags(512, 512, share=0.1)),
    Case("compress", "y = Compress<axis = 0>(x, keep)", x=floats(8400, 84), keep=flags(8400, share=0.2)),
]

REDUCTIONS = [
    Case("mean_of_everything", "y = ReduceMean<keepdims = 0>(x)", x=between(0, 1, 2048, 2048)),
    Case("sum_rows", "y = ReduceSum(x, axis)", x=_X, axis=[-1]),
    Case("sum_columns", "y = ReduceSum(x, axis)", x=floats(4096, 512), axis=[0]),
    Case("sum_short_rows", "y = ReduceSum(x, axis)", x=floats(_N, 3), axis=[1]),
    Case("mean_tokens_dynamic", "y = ReduceMean(x, axis)", x=floats(*_OPEN_TOKENS), axis=[1]),
    Case("mean_pixels", "y = ReduceMean(x, axes)", x=floats(1, 2048, 7, 7), axes=[2, 3]),
    Case("mean_but_channels", "y = ReduceMean(x, axes)", x=floats(8, 64, 56, 56), axes=[0, 2, 3]),
    Case("max_channels", "y = ReduceMax(x, axis)", x=floats(*_MAPS), axis=[1]),
    Case("max_points", "y = ReduceMax(x, axis)", x=floats(1, 1024, 1024), axis=[2]),
    Case("product", "y = ReduceProd(x, axis)", x=between(0.9, 1.1, 4096, 64), axis=[1]),
    Case("log_sum_exp", "y = ReduceLogSumExp(x, axis)", x=floats(256, 1000), axis=[1]),
    Case("unit_length", "n = ReduceL2(x, axis) y = Div(x, n)", x=floats(1024, 384), axis=[1]),
    Case("squared_error", "d = Sub(a, b) s = Mul(d, d) y = ReduceMean(s)", a=_X, b=_X),
    Case("argmax_vocabulary", "y = ArgMax<axis = -1>(x)", x=floats(1, 151_936)),
    Case("argmax_classes", "y = ArgMax<axis = 1>(x)", x=floats(1, 21, 256, 256)),
    Case("sum_f64", "y = ReduceSum(x, axis)", x=_F64, axis=[-1]),
    Case("mean_f16", "y = ReduceMean(x, axis)", x=_F16, axis=[-1]),
    Case("sum_i64", "y = ReduceSum(x, axis)", x=integers(0, 2, 512, 512), axis=[1]),
    Case("min_i32", "y = ReduceMin(x, axis)", x=integers(0, 10**6, 512, 1024, dtype=np.int32), axis=[0]),
    Case("max_u8", "y = ReduceMax(x, axes)", x=_PHOTO, axes=[1, 2]),
    Case("any_bool", "y = ReduceMax(x, axis)", opset=20, x=flags(1024, 1024, share=0.001), axis=[1]),
]

SCANS = [
    Case("rows", "y = CumSum(x, axis)", x=between(0, 1, 256, 4096), axis=1),
    Case("outer_axis", "y = CumSum(x, axis)", x=between(0, 1, 1024, 1024), axis=0),
    Case("tokens_dynamic", "y = CumSum(x, axis)", x=between(0, 1, *_OPEN_TOKENS), axis=1),
    Case("vocabulary", "y = CumSum(x, axis)", x=between(0, 1e-5, 1, 151_936), axis=1),
    Case("positions_i64", "y = CumSum(x, axis)", x=integers(0, 2, 32, 512), axis=1),
    Case("reverse_f64", "y = CumSum<reverse = 1, exclusive = 1>(x, axis)", x=_F64, axis=2),
]

_ROWS_ADDED = 'places = Expand(ids, shape) y = ScatterElements<reduction = "add">(x, places, rows)'
SCATTERS = [
    Case(
        "index_add",
        _ROWS_ADDED,
        x=floats(10_000, 64),
        ids=integers(0, 10_000, 20_000, 1),
        rows=floats(20_000, 64),
        shape=[20_000, 64],
    ),
    Case(
        "add_rows",
        'y = ScatterND<reduction = "add">(x, ids, rows)',
        x=floats(1024, 512),
        ids=integers(0, 1024, Dynamic(2048), 1),
        rows=floats(Dynamic(2048), 512),
    ),
    Case(
        "put_rows", "y = ScatterND(x, ids, rows)", x=floats(2048, 512), ids=distinct(2048, 16, 1), rows=floats(16, 512)
    ),
    Case(
        "put_elements",
        "y = ScatterElements<axis = 1>(x, ids, values)",
        x=floats(8, 32_000),
        ids=distinct(32_000, 8, 512),
        values=floats(8, 512),
    ),
    Case(
        "segment_max",
        'y = ScatterElements<reduction = "max">(x, ids, values)',
        x=floats(5000),
        ids=integers(0, 5000, _N),
        values=floats(_N),
    ),
    Case(
        "histogram_i64",
        'y = ScatterElements<reduction = "add">(x, ids, counts)',
        x=np.zeros(256, np.int64),
        ids=integers(0, 256, _N),
        counts=integers(1, 3, _N),
    ),
    Case(
        "graph_network",
        """h = MatMul(x, w) sent = Gather(h, sources) messages = Mul(sent, strengths)
        sums = ScatterND<reduction = "add">(h, targets, messages) y = Relu(sums)""",
        x=floats(Dynamic(5000), 64),
        w=weights(64, 64),
        sources=integers(0, 5000, Dynamic(40_000)),
        targets=integers(0, 5000, Dynamic(40_000), 1),
        strengths=floats(Dynamic(40_000), 1),
    ),
]

SORTS = [
    Case("top_of_vocabulary", "y, z = TopK(x, k)", x=floats(1, 151_936), k=[50]),
    Case("top_experts", "y, z = TopK(x, k)", x=floats(Dynamic(1024), 64), k=[4]),
    Case("top_boxes", "y, z = TopK(x, k)", x=floats(1, 24_000), k=[300]),
    Case("nearest_f64", "y, z = TopK<largest = 0>(x, k)", x=floats(256, 2048, dtype=np.float64), k=[16]),
    Case("top_outer_axis", "y, z = TopK<axis = 1>(x, k)", x=floats(1, 80, 4096), k=[3]),
    Case("whole_rows", "y, z = TopK(x, k)", x=floats(64, 1024), k=[1024]),
    Case("whole_i64", "y, z = TopK(x, k)", x=distinct(10**6, 50_000), k=[50_000]),
    Case("unique_i64", "y = Unique(x)", x=integers(0, 5000, 20_000)),
]

CONTROL_FLOW = [
    Case(
        "branch",
        """total = ReduceSum<keepdims = 0>(x) is_positive = Greater(total, zero)
        y = If(is_positive) <
            then_branch = yes () => (float[8, 128, 768] a) { a = Relu(x) },
            else_branch = no () => (float[8, 128, 768] b) { b = Neg(x) }>""",
        x=_POSITIVE,
        zero=0.0,
    ),
    Case(
        "loop",
        """y = Loop(steps, go, x) <body = step (int64 i, bool on, float[16, 256] h) => (bool still, float[16, 256] t) {
            still = Identity(on) p = MatMul(h, w) t = Tanh(p) }>""",
        x=floats(16, 256),
        w=weights(256, 256),
        steps=100,
        go=True,
    ),
    Case(
        "until_small",
        """y = Loop(most, go, x) <body = step (int64 i, bool on, float[4096] h) => (bool still, float[4096] t) {
            t = Mul(h, decay) top = ReduceMax<keepdims = 0>(t) still = Greater(top, decay) }>""",
        x=between(0, 1000, 4096),
        decay=0.9,
        most=1000,
        go=True,
    ),
    Case(
        "state_space_scan",
        """z, y = Scan(start, x) <num_scan_inputs = 1,
            body = step (float[64, 16] h, float[64, 16] u) => (float[64, 16] t, float[64, 16] out) {
                kept = Mul(h, decay) t = Add(kept, u) out = Identity(t) }>""",
        start=floats(64, 16),
        x=floats(256, 64, 16),
        decay=fixed(between(0.5, 1, 64, 16)),
    ),
]
