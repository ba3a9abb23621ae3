import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from shortrt.dtypes import TO_MLIR, kind
from shortrt.tools.literals import format_scalar, format_tensor, parse_type, parse_values


def parse(text):
    head, _, values = text.partition("=")
    return parse_values(parse_type(head), values)


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("2x2xf32=[[1, 2], [3, 4]]", np.float32, [[1, 2], [3, 4]]),
        ("2x2xf32", np.float32, [[0, 0], [0, 0]]),
        ("3xf64=0.1", np.float64, [0.1] * 3),
        ("f16=-1.5", np.float16, -1.5),
        ("4xf32=nan -INF 0x1p3 1.5f", np.float32, [np.nan, -np.inf, 8, 1.5]),
        ("3xi32=0x10 010 -7", np.int32, [16, 8, -7]),
        ("2xi8=255 -128", np.int8, [-1, -128]),
        ("ui64=18446744073709551615", np.uint64, 2**64 - 1),
        ("4xi1=1 00 true False", np.bool_, [True, False, True, False]),
        ("2x*16=0102 ff00", np.uint16, [0x0201, 0xFF]),
        ("1xcf64=0000803F00000040", np.complex64, [1 + 2j]),
        ("2xcomplex<f64>=1+2j 3", np.complex128, [1 + 2j, 3]),
        ("3xi4=1 -8 7", ml_dtypes.int4, [1, -8, 7]),
        ("4xui4=21 f3", ml_dtypes.uint4, [1, 2, 3, 15]),
        ("2xbf16=1.5", ml_dtypes.bfloat16, [1.5, 1.5]),
        ("2x0xf32=[][]", np.float32, [[], []]),
    ],
)
def test_values(text, dtype, expected):
    got, expected = parse(text), np.array(expected, dtype)
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2x2xf32=1 2 3", "4 elements, but 3 values"),
        ("2xi8=256", "does not fit in i8"),
        ("2xsi8=128", "-128 to 127"),
        ("2xui8=-1", "0 to 255"),
        ("2xi1=2", "0 to 1"),
        ("2xi32=1.5", "not an integer"),
        ("2xi32=08", "not an integer"),
        ("2xf32=1;2", "not a number"),
        ("2xf32=1_0", "not a number"),
        ("2xf16=70000", "does not fit in f16"),
        ("2xf64=1e999", "does not fit"),
        ("2xf8E4M3FN=inf", "does not fit"),
        ("4xui4=12", "one value or a byte"),
        ("4xf32=1 2...", "cut short"),
        ("2xfloat=1", "not a type"),
        ("?x2xf32=1", "every axis a length"),
        ("100000x100000x100000xf32=1", "too large"),
        ("0x" + "9" * 5000 + "xf32", "too large"),
        ("1x" * 40 + "f32", "limit is 32"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(srt.ArgumentError, match=message):
        parse(text)


def test_a_splat_takes_no_memory():
    assert parse("1000x1000x100xf32=2").strides == (0, 0, 0)


@pytest.mark.parametrize("dtype", TO_MLIR, ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1, 3), (2, 0)])
def test_what_is_printed_reads_back(dtype, shape):
    values = np.random.default_rng(0).choice([1, 2, 4] if kind(dtype) != "b" else [0, 1], shape)
    array = np.asarray(values).astype(dtype)
    back = parse(format_tensor(shape, array.reshape(-1)))
    assert (back.shape, back.tobytes()) == (shape, array.tobytes())


def test_elision():
    assert format_tensor((2, 3), np.arange(4, dtype=np.int32)) == "2x3xi32=[0 1 2][3...]"
    assert format_tensor((10**6, 2), np.arange(2, dtype=np.int32)) == "1000000x2xi32=[0 1][...]"


def test_scalars_are_as_wide_as_a_register():
    scalars = [np.True_, np.int8(-3), np.int64(2**40), np.uint32(2**32 - 1), np.float64(1e20)]
    expected = ["i32=1", "i32=-3", "i64=1099511627776", "ui32=4294967295", "f64=1e+20"]
    assert [format_scalar(np.asarray(value)) for value in scalars] == expected
