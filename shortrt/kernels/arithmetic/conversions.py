"""How a register holds each element type, and the conversions between them."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from shortrt.dtypes import BITS, DType, kind
from shortrt.kernels.arithmetic.floats import from_bits, is_nan, like, to_bits
from shortrt.kernels.language.values import Code, Value

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_SCALE = np.dtype(ml_dtypes.float8_e8m0fnu)  # an exponent alone, with neither a sign nor a zero


def is_narrow(dtype: DType) -> bool:
    """Whether it is a float of fewer than 32 bits. Those are held as their bits, and computed as float32."""
    return kind(dtype) == "f" and dtype.itemsize < 4


def register_type(dtype: DType) -> str:
    if kind(dtype) == "b":
        return "i1"
    return f"{'f' if dtype in (FLOAT32, FLOAT64) else 'i'}{8 * dtype.itemsize}"


def _code(number: Any, dtype: DType) -> int:
    """The bits of a narrow float."""
    with np.errstate(all="ignore"):
        return int(np.asarray(number).astype(dtype).view(f"u{dtype.itemsize}"))


def constant(k: Code, number: Any, dtype: DType) -> Value:
    """One lane."""
    with np.errstate(all="ignore"):
        held = _code(number, dtype) if is_narrow(dtype) else np.asarray(number).astype(dtype).item()
    return k.lift(held, register_type(dtype), 1)


def known(x: Value, dtype: DType) -> float | None:
    """The number in a value that `constant` made."""
    if x.formula[:1] != ("constant",):
        return None
    return float(np.array(x.formula[1], f"u{dtype.itemsize}").view(dtype) if is_narrow(dtype) else x.formula[1])


def convert(k: Code, x: Value, source: DType, target: DType) -> Value:
    """ONNX's Cast, without saturation."""
    if source == target:
        return x
    if is_narrow(source):
        return convert(k, _widened(x, source), FLOAT32, target)
    if kind(target) == "b":  # from the bits, since a device may take a subnormal for zero
        return k.compare("ne", to_bits(x) << 1 if x.is_float else x, 0)
    if kind(source) == "b":
        return k.select(x, constant(k, 1, target), constant(k, 0, target))
    if is_narrow(target):
        return _narrowed(_rounded_to_odd(x) if source == FLOAT64 else convert(k, x, source, FLOAT32), target)
    element, is_signed = register_type(target), kind(source) == "i"
    if kind(target) != "f":
        return wrapped(_resized(_truncated(x, target) if x.is_float else x, element, is_signed), target)
    if x.is_float:
        return x.cast("extf" if target == FLOAT64 else "truncf", element)
    if source.itemsize < 4:
        return _resized(x, "i32", is_signed).cast("sitofp", element)
    return x.cast("sitofp" if is_signed else "uitofp", element)


def wrapped(x: Value, dtype: DType) -> Value:
    """The low bits of a byte as the 4-bit integer that they spell. Other types stay as they are."""
    if BITS[dtype] != 4:
        return x
    return (x & 15 ^ 8) - 8 if kind(dtype) == "i" else x & 15


def _resized(x: Value, element: str, is_signed: bool = False) -> Value:
    if x.element == element:
        return x
    return x.cast("trunci" if int(element[1:]) < int(x.element[1:]) else "extsi" if is_signed else "extui", element)


def _truncated(x: Value, target: DType) -> Value:
    """A float as an integer of 32 or 64 bits, as x86 has it: NaN and whatever is out of range give the least one."""
    k, width = x.code, 64 if target.itemsize == 8 or target == np.uint32 else 32
    top = 2 ** (width - 1)

    def signed(x: Value) -> Value:
        return k.select(k.compare("olt", abs(x), top), x.cast("fptosi", f"i{width}"), -top)

    return k.select(k.compare("oge", x, top), signed(x - top) ^ -top, signed(x)) if target == np.uint64 else signed(x)


def _rounded_to_odd(x: Value) -> Value:
    """A float64 as a float32 whose last bit tells whether any were lost. Rounding that again is as good as once."""
    bits, lost = to_bits(x), 2**29 - 1
    return from_bits((bits | (bits & lost) + lost) & ~lost).cast("truncf", "f32")


def _widened(x: Value, source: DType) -> Value:
    """A narrow float as a float32."""
    k = x.code
    if source == np.float16 and k.machine.float16:
        return x.cast("bitcast", "f16").cast("extf", "f32")
    bits = x.cast("extui", "i32")
    if source == ml_dtypes.bfloat16:
        return from_bits(bits << 16)
    if source == _SCALE:
        return k.select(k.compare("eq", bits, 255), math.nan, from_bits(k.at_least(bits << 23, 1 << 22)))
    info, sign = ml_dtypes.finfo(source), 1 << BITS[source] - 1
    size, beyond = bits & sign - 1, _code(info.max, source) + 1
    normal = from_bits((size << 23 - info.nmant) + (126 + info.minexp << 23))
    subnormal = size.cast("sitofp", "f32") * float(info.smallest_subnormal)
    result = k.select(k.compare("ult", size, 1 << info.nmant), subnormal, normal)
    if beyond == sign:  # the one NaN has the place of -0
        result = k.select(k.compare("eq", bits, sign), math.nan, result)
    else:
        infinite = k.select(k.compare("eq", size, beyond), like(result, float(source.type(math.inf))), math.nan)
        result = k.select(k.compare("ult", size, beyond), result, infinite)
    return from_bits(to_bits(result) | (bits & sign) << 32 - BITS[source])


def _narrowed(x: Value, target: DType) -> Value:
    """A float32 as the nearest narrow float, or of two the even one. The code after the largest is infinity or NaN."""
    k, bits, element = x.code, to_bits(x), register_type(target)
    if target == np.float16 and k.machine.float16:
        return x.cast("truncf", "f16").cast("bitcast", element)
    if target == _SCALE:
        code = k.select(k.compare("eq", bits, 1 << 22), 0, k.at_most((bits >> 22) + 1 >> 1, 255))
        return k.select(k.compare("eq", bits, 0), 255, code).cast("trunci", element)
    info, nan = ml_dtypes.finfo(target), _code(math.nan, target)
    cut = 23 - info.nmant

    def shortened(bits: Value) -> Value:
        return bits + (bits >> cut & 1) + ((1 << cut - 1) - 1) >> cut

    if target == ml_dtypes.bfloat16:
        return k.select(is_nan(x), nan, shortened(bits)).cast("trunci", element)
    sign_bit, beyond = 1 << BITS[target] - 1, _code(info.max, target) + 1
    normal = k.at_most(shortened(to_bits(abs(x)) - (126 + info.minexp << 23)), beyond)
    coarse = like(x, float(info.smallest_subnormal) * 2**23)  # a sum with this counts subnormals in its low bits
    subnormal = to_bits(abs(x) + coarse) - to_bits(coarse)
    code = k.select(is_nan(x), nan, k.select(k.compare("olt", abs(x), 2.0**info.minexp), subnormal, normal))
    signed = code | bits >> 32 - BITS[target] & sign_bit
    if beyond == sign_bit:  # there is no -0
        signed = k.select(k.compare("eq", code, 0), 0, signed)
    return signed.cast("trunci", element)
