"""Random integers. The exporter scales one float32, which has only 24 bits and may be rounded up to the bound."""

from collections.abc import Sequence
from typing import Any

import torch

from shortrt.compiler.frontends.frameworks.pytorch.operators.writing import Table, aten

_PARTS, _PART = 3, 2**21  # together, all the bits of an int64 but its sign


def _between(low: Any, high: Any, shape: Sequence[Any], dtype: Any = None, **_: Any) -> Any:
    bits = 0
    for _part in range(_PARTS):
        bits = bits * _PART + (torch.rand(shape, dtype=torch.float32) * _PART).long()
    return (bits % (high - low) + low).to(dtype or torch.int64)


def _like(x: Any, low: Any, high: Any, dtype: Any = None, **_: Any) -> Any:
    return _between(low, high, x.shape, dtype or x.dtype)


RANDOM_INTEGERS: Table = {
    aten.randint.default: lambda high, shape, **options: _between(0, high, shape, **options),
    aten.randint.low: _between,
    aten.randint_like.default: lambda x, high, **options: _like(x, 0, high, **options),
    aten.randint_like.low_dtype: _like,
}
