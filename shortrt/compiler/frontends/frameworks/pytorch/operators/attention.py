"""Attention in which a query whose keys are all masked gives zeros, and a NaN stays."""

import math
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op

from shortrt.compiler.contracts import DOMAIN
from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten, extension, number

_NARROW = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def _for_each_head(x: Any, query: Any) -> Any:
    """Keys or values, of which each head serves a group of the queries' heads."""
    if len(x.shape) < 3 or x.shape[-3] == query.shape[-3]:
        return x
    heads, own, matrix = op.Shape(query, start=-3, end=-2), op.Shape(x, start=-3, end=-2), op.Shape(x, start=-2)
    repeated = op.Expand(op.Unsqueeze(x, [-3]), op.Concat(op.Shape(x, end=-2), heads / own, matrix, axis=0))
    return op.Reshape(repeated, op.Concat(op.Shape(x, end=-3), heads, matrix, axis=0), allowzero=True)


def _wide(x: Any, query: Any) -> Any:
    """PyTorch computes the attention of 16-bit tensors in float32."""
    if query.dtype in _NARROW:
        x = op.Cast(x, to=ir.DataType.FLOAT)
        x.dtype = ir.DataType.FLOAT
    return x


def _places(x: Any) -> Any:
    return op.Range(0, op.Gather(op.Shape(x), -2), 1)


def _scores(query: Any, key: Any, mask: Any, is_causal: bool, scale: Any, grouped: bool) -> Any:
    *batch, rows, columns = range(len(key.shape))
    keys = op.Transpose(_for_each_head(key, query) if grouped else key, perm=[*batch, columns, rows])
    is_narrow, like = query.dtype in _NARROW, _wide(query, query)
    if scale is None and isinstance(depth := query.shape[-1], int):
        scale = 1 / math.sqrt(depth or 1)
    elif scale is None:
        scale = op.Reciprocal(op.Sqrt(op.CastLike(op.Gather(op.Shape(query), -1), like)))
    scale = op.CastLike(scale, like) if isinstance(scale, ir.Value) else number(scale, like)
    # A GPU's matrix instructions take 16-bit queries only as they came.
    scores = op.MatMul(like, _wide(keys, query)) * scale if is_narrow else op.MatMul(query * scale, keys)
    zero, hidden = number(0, like), number(-math.inf, like)
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        scores = scores + op.Where(mask, zero, hidden)
    elif mask is not None:
        scores = scores + op.CastLike(mask, like)
    if is_causal:
        seen = op.LessOrEqual(_places(key), op.Unsqueeze(_places(query), [1]))
        # With four axes PyTorch's own kernel never reads a later key. Otherwise a NaN among those gets through.
        scores = op.Where(seen, scores, hidden) if len(query.shape) == 4 else scores + op.Where(seen, zero, hidden)
    return scores


def _mix(scores: Any, value: Any, query: Any, dropout: float) -> Any:
    weights = extension("SafeSoftmax", scores, DOMAIN)
    if dropout:
        weights, _ = op.Dropout(weights, dropout, True)
    return op.CastLike(op.MatMul(weights, _wide(value, query)), query)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    scores = _scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    return _mix(scores, _for_each_head(value, query) if enable_gqa else value, query, dropout_p)


def _flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    scores = _scores(query, key, attn_mask, is_causal, scale, grouped=True)
    total = op.ReduceLogSumExp(scores, [-1], keepdims=False)
    total = op.Where(op.Equal(total, -math.inf), 0.0, total)
    if query.dtype != ir.DataType.DOUBLE:
        total = op.Cast(total, to=ir.DataType.FLOAT)
    return _mix(scores, _for_each_head(value, query), query, dropout_p), total


ATTENTION: Table = {
    aten.scaled_dot_product_attention.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _flash_attention,
}
