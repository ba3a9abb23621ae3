"""Interpolation at the places that PyTorch samples. The exporter drops some factors, and rounds others its own way."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op

from shortrt.compiler.contracts import NEAREST_BY_STEPS
from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten, size_list

_SMOOTHED = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}


def _resize(x: Any, lengths: Sequence[Any] | None, factors: Sequence[Any] | None, **options: Any) -> Any:
    """With both lengths and factors, which only our graph takes, the factors say where the samples lie."""
    factors = factors if factors and all(factors) else None
    if lengths is None and factors and all(isinstance(size, int) for size in x.shape[2:]):
        lengths = [int(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    scales = factors and op.Constant(value_floats=[1.0, 1.0, *map(float, factors)])
    sizes = lengths and op.Concat(op.Shape(x, end=2), size_list(lengths), axis=0)
    result = op.Resize(x, None, scales, sizes, nearest_mode="floor", **options)
    if factors and options["mode"] == "nearest":
        result.producer().attributes.add(ir.AttrFloat32s("steps", [1, 1, *(1 / factor for factor in factors)]))
    return result


def _listed(factors: Sequence[Any]) -> Any:
    """One overload takes a list of factors, and the other an argument for each axis."""
    return factors[0] if factors and isinstance(factors[0], Sequence) else factors


def _nearest(x: Any, lengths: Any, *factors: Any) -> Any:
    return _resize(x, lengths, _listed(factors), mode="nearest", coordinate_transformation_mode=NEAREST_BY_STEPS)


def _interpolation(mode: str, **options: Any) -> Callable[..., Any]:
    def translate(x: Any, lengths: Any, align_corners: bool, *factors: Any) -> Any:
        if not x.dtype.is_floating_point():
            raise NotImplementedError(f"No ONNX function found for {mode} interpolation of integers")
        places = "align_corners" if align_corners else "half_pixel"
        given = None if align_corners and lengths else _listed(factors)
        return _resize(x, lengths, given, mode=mode, coordinate_transformation_mode=places, **options)

    return translate


_BY_NAME = {
    **dict.fromkeys((aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d), _nearest),
    aten.upsample_linear1d: _interpolation("linear"),
    aten.upsample_bilinear2d: _interpolation("linear"),
    aten.upsample_trilinear3d: _interpolation("linear"),
    aten.upsample_bicubic2d: _interpolation("cubic"),
    aten._upsample_bilinear2d_aa: _interpolation("linear", **_SMOOTHED),
    aten._upsample_bicubic2d_aa: _interpolation("cubic", **_SMOOTHED),
}
RESIZING: Table = {each: translate for name, translate in _BY_NAME.items() for each in (name.default, name.vec)}
