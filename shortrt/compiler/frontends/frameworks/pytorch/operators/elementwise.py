"""Arithmetic that the exporter rounds, overflows or takes a sign from."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core as torchlib

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten, extension, number, tensors


def _overshoots(rest: Any, divisor: Any) -> Any:
    """Whether a quotient that was rounded towards zero lies above the true one."""
    return op.And(op.Not(op.Equal(rest, 0)), op.Xor(rest < 0, divisor < 0))


def _remainder(x: Any, divisor: Any) -> Any:
    x, divisor = tensors(x, divisor)
    if x.dtype.is_integer():
        return op.Mod(x, divisor)
    rest = op.Mod(x, divisor, fmod=1)
    return op.Where(_overshoots(rest, divisor), rest + divisor, rest)


def _floor_divide(x: Any, divisor: Any) -> Any:
    """The floor of a rounded quotient can be one too large: 1 // 0.1 is 9."""
    x, divisor = tensors(x, divisor)
    if x.dtype.is_integer():
        return torchlib.aten_floor_divide(x, divisor)
    rest = op.Mod(x, divisor, fmod=1)
    whole = op.Round((x - rest) / divisor) - op.CastLike(_overshoots(rest, divisor), x)
    return op.Where(op.Equal(divisor, 0), x / divisor, whole)


def _divide(x: Any, divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(x, divisor)
    x, divisor = tensors(x, divisor)
    quotient = x / divisor  # of integers, ONNX truncates it
    if rounding_mode is None or x.dtype.is_integer():
        return quotient
    return op.Where(quotient < 0, op.Ceil(quotient), op.Floor(quotient))


def _power(base: Any, exponent: Any) -> Any:
    """The exporter takes integers through floats, in which 3 ** 39 loses its last digits."""
    return op.Pow(*tensors(base, exponent))


def _constant_power(base: Any, exponent: Any) -> Any:
    if not base.dtype.is_integer() or not isinstance(exponent, int) or exponent < 2:
        return torchlib.aten_pow_tensor_scalar(base, exponent)
    half = _constant_power(base, exponent // 2) if exponent > 3 else base
    return half * half * base if exponent % 2 else half * half


def _power_of_constant(base: Any, exponent: Any) -> Any:
    is_promoted = exponent.dtype.is_floating_point() or (isinstance(base, int) and exponent.dtype.is_integer())
    return _power(base, exponent) if is_promoted else torchlib.aten_pow_scalar(base, exponent)


def _signbit(x: Any) -> Any:
    if not x.dtype.is_floating_point():
        return torchlib.aten_signbit(x)
    if x.dtype == ir.DataType.DOUBLE:
        return extension("BitCast", x, to=ir.DataType.INT64) < 0
    return extension("BitCast", op.Cast(x, to=ir.DataType.FLOAT), to=ir.DataType.INT32) < 0


def _sign(x: Any) -> Any:
    """That of NaN is 0."""
    if not x.dtype.is_floating_point():
        return torchlib.aten_sign(x)
    return op.CastLike(x > 0, x) - op.CastLike(x < 0, x)


def _atan2(y: Any, x: Any) -> Any:
    y, x = tensors(y, x)
    rise, run = op.Abs(y), op.Abs(x)
    slope = op.Where(op.Equal(rise, run), op.CastLike(rise > 0, x), rise / run)  # for two zeros or two infinities
    angle = op.Where(_signbit(x), number(math.pi, x) - op.Atan(slope), op.Atan(slope))
    return op.Where(_signbit(y), -angle, angle)


def _logarithm(base: int) -> Callable[[Any], Any]:
    """It is exact at the powers of its base, where programs round it down to count digits or levels."""

    def translate(given: Any) -> Any:
        element = ir.DataType.DOUBLE if given.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        x = op.Cast(given, to=element)
        x.dtype = element
        most = int(math.log(element.max, base)) - 1
        powers = number(np.float_power(base, np.arange(-most, most + 1)).astype(element.numpy()), x)
        rough = op.Log(x) / number(math.log(base), x)
        whole = op.Where(op.Abs(rough) < most, op.Round(rough), 0.0)
        power = op.Gather(powers, op.Cast(whole, to=ir.DataType.INT64) + most)
        return op.CastLike(op.Where(op.Equal(x, power), whole, rough), given)

    return translate


def _round_to_decimals(x: Any, decimals: int = 0) -> Any:
    power = number(10.0 ** abs(decimals), x)
    return op.Round(x / power) * power if decimals < 0 else op.Round(x * power) / power


def _is_among(*infinities: float) -> Callable[[Any], Any]:
    """The exporter asks in float32, in which a large float64 is infinite."""

    def translate(x: Any) -> Any:
        x = x if x.dtype == ir.DataType.DOUBLE else op.Cast(x, to=ir.DataType.FLOAT)
        return op.Equal(op.Abs(x), math.inf) if len(infinities) > 1 else op.Equal(x, *infinities)

    return translate


def _scalar_tensor(value: Any, dtype: int = ir.DataType.FLOAT, **placement: Any) -> Any:
    """Every number that meets a float64 tensor passes through here."""
    if dtype == ir.DataType.DOUBLE and not isinstance(value, ir.Value):
        return op.Constant(value=ir.tensor(np.float64(value)))
    return torchlib.aten_scalar_tensor(value, dtype)


def _log1p(x: Any) -> Any:
    return extension("Log1p", x)


def _expm1(x: Any) -> Any:
    return extension("Expm1", x)


ELEMENTWISE: Table = {
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor), _remainder),
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
    **dict.fromkeys((aten.scalar_tensor.default, torch.ops.prims.scalar_tensor.default), _scalar_tensor),
    **dict.fromkeys((aten.signbit.default, torch.ops.prims.signbit.default), _signbit),
    torch.ops.prims.remainder.default: _remainder,
    aten.atan2.default: _atan2,
    aten.expm1.default: _expm1,
    aten.floor_divide.default: _floor_divide,
    aten.isinf.default: _is_among(-math.inf, math.inf),
    aten.isneginf.default: _is_among(-math.inf),
    aten.isposinf.default: _is_among(math.inf),
    aten.log10.default: _logarithm(10),
    aten.log1p.default: _log1p,
    aten.log2.default: _logarithm(2),
    aten.pow.Scalar: _power_of_constant,
    aten.pow.Tensor_Scalar: _constant_power,
    aten.pow.Tensor_Tensor: _power,
    aten.round.decimals: _round_to_decimals,
    aten.sign.default: _sign,
}
