"""Writes at computed places, written with those that the exporter gets right. NotImplemented leaves one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten


def _corner(x: Any, shape: Any) -> Any:
    for axis, size in enumerate(shape):
        x = x.narrow(axis, 0, size)
    return x


def _scatter(operator: Any) -> Callable[..., Any]:
    """The source may be larger than the index, and ONNX has no scatter without axes."""

    def compute(x: Any, axis: int, index: Any, source: Any, *options: Any) -> Any:
        if not x.ndim:
            return operator(x[None], 0, index.reshape(-1), source.reshape(-1), *options)[0]
        if all(statically_known_true(a == b) for a, b in zip(index.shape, source.shape, strict=False)):
            return NotImplemented
        return operator(x, axis, index, _corner(source, index.shape), *options)

    return compute


def _scatter_reduce(x: Any, axis: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    if include_self and reduce != "mean":
        return _scatter(aten.scatter_reduce.two)(x, axis, index, source, reduce)
    if not x.ndim:
        return _scatter_reduce(x[None], 0, index.reshape(-1), source.reshape(-1), reduce, include_self)[0]
    if not include_self:
        x = x.scatter(axis, index, _neutral(reduce, x.dtype))
    if reduce != "mean":
        return x.scatter_reduce(axis, index, source, reduce)
    counts = torch.full_like(x, int(include_self), dtype=torch.int32)
    counts = counts.scatter_add(axis, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1).to(x.dtype)
    return x.scatter_add(axis, index, source).div(counts, rounding_mode=None if x.is_floating_point() else "floor")


def _neutral(reduce: str, dtype: Any) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == torch.bool:
        return reduce == "amin"
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduce == "amax" else high


def _slice_scatter(x: Any, source: Any, axis: int = 0, *_: Any) -> Any:
    """A write to all of an axis needs no scatter."""
    whole = x.ndim and statically_known_true(x.shape[axis] == source.shape[axis])
    return aten.copy(x, source) if whole else NotImplemented


def _diagonal_scatter(x: Any, source: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    places = torch.arange(source.shape[-1], device=x.device)
    indices = [None] * (x.ndim - 2) + [places + max(-offset, 0), places + max(offset, 0)]
    return aten.index_put(x.movedim((first, second), (-2, -1)), indices, source).movedim((-2, -1), (first, second))


def _embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """The exporter writes a loop over the bags. Here each row goes to its bag, or to one more that is dropped."""
    count, bags = indices.shape[0], offsets.shape[0] - include_last_offset
    starts = offsets.long()
    owners = starts.new_zeros(count + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)[:count] - 1
    if padding_idx is not None:
        owners = torch.where(indices == padding_idx % table.shape[0], bags, owners)
    rows = table.index_select(0, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    empty, places = table.new_zeros(bags + 1, table.shape[1]), owners[:, None].expand_as(rows)
    result = empty.scatter_reduce(0, places, rows, ("sum", "mean", "amax")[mode], include_self=mode == 0)
    return result[:bags], *(starts.new_zeros(0) for _ in range(3))  # the others serve only the gradient


SCATTERS: Table = {
    **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _embedding_bag),
    **{operator: _scatter(operator) for operator in (aten.scatter.src, aten.scatter_add.default)},
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.slice_scatter.default: _slice_scatter,
}
