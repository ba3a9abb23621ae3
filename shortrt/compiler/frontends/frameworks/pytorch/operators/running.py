"""Running products, extremes and logarithms of sums."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op

from shortrt.compiler.contracts import DOMAIN
from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten, extension, positions


def _running(operator: str, x: Any, axis: int, rank: int) -> Any:
    return extension("Running", x, DOMAIN, operator=operator, axis=axis % rank) if rank else op.Identity(x)


def _product(x: Any, dim: int, dtype: int = -1) -> Any:
    own = x.dtype if x.dtype.is_floating_point() else ir.DataType.INT64
    return _running("Mul", op.Cast(x, to=own if dtype in (None, -1) else dtype), dim, len(x.shape))


def _logarithm_of_sum(x: Any, dim: int) -> Any:
    return _running("LogAddExp", x, dim, len(x.shape))


def _extreme(operator: str) -> Callable[..., Any]:
    """With the place of the last among equal elements, or of the last NaN."""

    def translate(x: Any, dim: int) -> Any:
        if not (rank := len(x.shape)):
            return op.Identity(x), op.Constant(value_int=0)
        numbers = op.Cast(x, to=ir.DataType.INT32) if x.dtype == ir.DataType.BOOL else x
        best = _running(operator, numbers, dim, rank)
        leads = op.Or(op.Equal(numbers, best), op.Not(op.Equal(numbers, numbers)))
        places = positions(op.Gather(op.Shape(x), dim), rank - 1 - dim % rank)
        return op.CastLike(best, x), _running("Max", op.Where(leads, places, 0), dim, rank)

    return translate


RUNNING: Table = {
    aten.cummax.default: _extreme("Max"),
    aten.cummin.default: _extreme("Min"),
    aten.cumprod.default: _product,
    aten.logcumsumexp.default: _logarithm_of_sum,
}
