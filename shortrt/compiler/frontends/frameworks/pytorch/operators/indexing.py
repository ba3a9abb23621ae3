"""Masks among indices, copies that broadcast, and runs of equal elements."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core as torchlib

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    """Each axis of a mask as the places at which it holds. Beside one mask, the exporter misreads all other indices."""
    plain = []
    for index in indices:
        if index is None or index.dtype not in (ir.DataType.BOOL, ir.DataType.UINT8):
            plain.append(index)
            continue
        found = op.NonZero(index)
        for axis in range(len(index.shape)):
            places = op.Gather(found, axis)
            places.dtype, places.shape = ir.DataType.INT64, ir.Shape([None])
            plain.append(places)
    return plain


def _index(x: Any, indices: Any) -> Any:
    return torchlib.aten_index(x, _without_masks(indices))


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    is_one_mask = len(indices) == 1 and indices[0].dtype == ir.DataType.BOOL
    return torchlib.aten_index_put(x, indices if is_one_mask else _without_masks(indices), values, accumulate)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    shape = op.Shape(target)
    return op.Reshape(op.Expand(op.CastLike(source, target), shape), shape, allowzero=True)


def _unique_consecutive(x: Any, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    """The exporter drops a first run of the largest int32."""
    if dim is not None and len(x.shape) != 1:
        raise NotImplementedError("No ONNX function found for unique_consecutive of rows")
    flat, count = op.Reshape(x, [-1]), op.Reshape(op.Size(x), [1])
    places = op.Range(0, op.Size(x), 1)
    is_first = op.Or(op.Equal(places, 0), op.Not(op.Equal(flat, op.Gather(flat, op.Max(places - 1, 0)))))
    starts = op.Compress(places, is_first, axis=0)
    ends = op.Slice(op.Concat(starts, count, axis=0), [1], [2**62])
    inverse = op.CumSum(op.Cast(is_first, to=ir.DataType.INT64), 0) - 1
    return op.Gather(flat, starts), op.Reshape(inverse, op.Shape(x), allowzero=True), ends - starts


INDEXING: Table = {
    **dict.fromkeys((aten.index.Tensor, aten._unsafe_index.Tensor), _index),
    **dict.fromkeys((aten.index_put.default, aten._unsafe_index_put.default), _index_put),
    aten.copy.default: _copy,
    aten.unique_consecutive.default: _unique_consecutive,
}
