"""Calls that PyTorch's samples lack, with arguments that the ONNX exporter is known to mistake."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

_GENERATOR = torch.Generator().manual_seed(0)


def _floats(*shape: int) -> Any:
    return torch.randn(shape, generator=_GENERATOR)


def _integers(limit: int, *shape: int) -> Any:
    return torch.randint(limit, shape, generator=_GENERATOR)


def _attend(query: Any, key: Any, value: Any, mask: Any = None, **options: Any) -> Any:
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


def _bags(table: Any, indices: Any) -> Any:
    return [F.embedding_bag(indices, table, torch.tensor([0, 3, 3]), mode=mode) for mode in ("mean", "max")]


def _written(x: Any, index: Any, values: Any) -> Any:
    x = x.clone()
    x[index] = values
    return x


_X, _ROWS, _IMAGE, _WHOLE = _floats(67), _floats(4, 5), _floats(1, 2, 7, 9), _integers(99, 67) - 50
_HEADS, _MASK, _PLACES = [_floats(2, 2, 6, 8) for _ in range(3)], _floats(6, 6) > -1, _integers(4, 3, 5)

# Each has a function, and then its tensors.
Extras = dict[str, tuple[Callable[..., Any], *tuple[Any, ...]]]
ELEMENTWISE: Extras = {
    "a tiny term": (lambda x: (x + 1e-9) * 1e9, _X),
    "clamp to numbers": (lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp(2, 1), F.relu6(x)), _X),
    "clamp to NaN": (lambda x: x.clamp(min=torch.nan), _X),
    "digits": (lambda x: (x.log10().floor(), x.log2().ceil()), torch.tensor([1e3, 1e6, 1e-3, 8, 2.0**29, 2.0**-13])),
    "division of floats": (lambda x: (x % 7.0, x % -0.3, x // 0.1, 5 % x, x.fmod(0.3)), _X),
    "division of integers": (lambda x: (x.div(-1000, rounding_mode="trunc"), x // -7, x % -7, x.fmod(7)), _WHOLE),
    "float64 constants": (lambda x: (x * 0.1, x.add(x, alpha=0.1), x.lerp(-x, 0.1), x.clamp(-0.1, 0.1)), _X.double()),
    "large integer constants": (lambda x: (x + 2**53, x.clamp(max=2**40 + 1), x.add(x, alpha=2**24 + 1)), _WHOLE),
    "one operand twice": (lambda x: (x == x, x != x, x >= x, x <= x, x - x, x / x, x * 0, 0 / x), _X),
    "powers of integers": (lambda x: (x**5, 3 ** (x % 40), x.int() ** (x % 4).int()), _WHOLE),
    "powers": (lambda x: (x**0.5, x**-0.5, x**-1, x**4, x**0, 2**x), _X),
    "small results": (
        lambda x: (x.log1p() / x, x.expm1() / x, x.tanh() / x, x.erf() / x, x.clamp(-1, 1).sin() / x),
        _X,
    ),
    "truth": (lambda x: (x.bool(), x.logical_not()), _X),
}
OTHERS: Extras = {
    "attention with a mask": (_attend, *_HEADS, _MASK),
    "attention with a mask of floats": (_attend, *_HEADS, _floats(6, 6)),
    "attention of one query": (_attend, _HEADS[0][:, :, :1], *_HEADS[1:], _floats(2, 1, 1, 6) > -1),
    "attention of grouped heads": (lambda q, k, v: _attend(q, k, v, enable_gqa=True), _floats(2, 4, 5, 8), *_HEADS[1:]),
    "attention that is causal": (lambda q, k, v: _attend(q, k, v, is_causal=True, scale=0.3), *_HEADS),
    "attention without a kernel": (_attend, *(x.double() for x in _HEADS), _MASK),
    "bags": (_bags, _ROWS, _integers(4, 7)),
    "batch statistics": (lambda x: F.batch_norm(x, torch.zeros(2), torch.ones(2), training=True), _IMAGE),
    "copy that broadcasts": (lambda x, y: x.clone().copy_(y), _ROWS, _floats(5)),
    "divisor of a pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2), _IMAGE),
    "index with a mask and integers": (lambda x, m, i: x[m, i], _ROWS, _floats(4) > 0, _integers(5, 1)),
    "index_put with a mask second": (lambda x, m: _written(x, (slice(None), m), 2.0), _ROWS, _floats(5) > 0),
    "interpolate by a factor": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), _IMAGE),
    "interpolate linearly by a factor": (lambda x: F.interpolate(x, scale_factor=1.7, mode="linear"), _IMAGE[0]),
    "interpolate to one row": (lambda x: F.interpolate(x, (1, 4), mode="bicubic", antialias=True), _IMAGE),
    "interpolate to the nearest": (lambda x: F.interpolate(x, 46), _floats(1, 1, 14)),
    "item of float64": (lambda x: x * x[0].item(), _floats(3).double()),
    "label smoothing": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.2), _ROWS, _integers(5, 4)),
    "reshape to nothing": (lambda x: x[:, :0].reshape(0, 7), _ROWS),
    "results of other types": (lambda x, y: (x.abs(), x.sum(0), y.any(0), y.all()), _ROWS.half(), _PLACES.byte()),
    "runs from the largest int32": (torch.unique_consecutive, torch.tensor([2**31 - 1, 2**31 - 1, 3, 3, 4])),
    "scatter from a larger source": (lambda x, i, y: x.scatter_add(0, i, y), _ROWS, _PLACES, _floats(6, 6)),
    "scatter that adds to all rows": (lambda x, y: x.index_put((torch.arange(4),), y, True), _ROWS, _floats(4, 5)),
    "scatter to a mean": (lambda x, i, y: x.scatter_reduce(0, i, y, "mean"), _ROWS, _PLACES, _floats(3, 5)),
    "squeeze of a longer axis": (lambda x: x.squeeze(1) + 1, _ROWS),
    "sums in another type": (lambda x: (x.sum(dtype=torch.int64), x.cumsum(0, dtype=torch.int32)), _ROWS.abs() * 3),
    "sums of small integers": (lambda x: (x.sum(0), x.cumsum(0), x.prod(0), (x > 9).cumsum(1)), _PLACES.byte() + 120),
    "variance of too few": (lambda x: x.var(0, correction=5), _ROWS),
}
