"""Whether a result is the reference's, but for rounding."""

import math
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array


class Difference(NamedTuple):
    """`count` elements are beyond the tolerance, and `error` is the largest absolute difference of any."""

    count: float  # type: ignore[assignment]
    error: float


def difference(got: Array, expected: Array, tolerance: float) -> Difference:
    """A float may be off by `tolerance` of its own size and of the array's typical one. Anything else must be equal."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return Difference(math.inf, math.inf)
    unequal = (got != expected) & ~((got != got) & (expected != expected))
    if not unequal.any():
        return Difference(0, 0.0)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(got[unequal].astype(np.float64) - expected[unequal]), nan=np.inf, posinf=np.inf)
    if expected.dtype.kind != "f":
        return Difference(len(errors), max(float(errors.max()), 1))
    # A quantile, since a mask of -3e38 would swamp a mean. Zeros say nothing of the scale.
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)].astype(np.float64))
    typical = np.quantile(sizes, 0.5) if sizes.size else 1.0
    own = np.nan_to_num(np.abs(expected[unequal].astype(np.float64)), nan=0, posinf=0)
    allowed = tolerance * (own + typical) + float(np.finfo(expected.dtype).tiny)
    return Difference(int(np.count_nonzero(errors > allowed)), float(errors.max()))
