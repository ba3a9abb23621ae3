"""Statistics of an array, gathered a piece at a time so that memory stays flat."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shortrt.dtypes import Array, kind
from shortrt.layout.chunks import flat_chunks


@dataclass(frozen=True)
class Summary:
    """`min`, `max`, `mean` and `std` are of the finite elements (of their magnitudes, if complex), or NaN with none.

    `nans`, `infs` and `zeros` are counts, out of `size` elements.
    """

    min: float
    max: float
    mean: float
    std: float
    nans: int
    infs: int
    zeros: int
    size: int

    def __str__(self) -> str:
        return " ".join(f"{name}={show(value)}" for name, value in vars(self).items() if name != "size")


def show(number: float) -> str:
    """A statistic as reports print it: integers in full, anything else to six digits."""
    return str(number) if isinstance(number, int) else f"{number:.6g}"


def summarize(x: Any) -> Summary:
    """The statistics of a DeviceArray or an ndarray."""
    return summarize_chunks(flat_chunks(x))


def widen(chunk: Array) -> Array:
    """The same values in the widest native type of their kind, on which NumPy's arithmetic is exact and complete."""
    if not chunk.dtype.isnative:
        chunk = chunk.byteswap().view(chunk.dtype.newbyteorder())
    wide = {"f": np.float64, "c": np.complex128, "u": np.uint64}.get(kind(chunk.dtype), np.int64)
    with np.errstate(invalid="ignore"):  # casting a signalling NaN warns
        return chunk.astype(wide, copy=False)


def real_values(chunk: Array) -> Array:
    """What statistics and pictures are made of: the values widened, or their magnitudes if they are complex."""
    values = widen(chunk)
    if values.dtype.kind != "c":
        return values
    return np.where(np.isnan(values), np.nan, np.abs(values))


def summarize_chunks(chunks: Iterable[Array]) -> Summary:
    size = count = nans = zeros = 0
    low = high = mean = std = math.nan
    for chunk in chunks:
        values = real_values(chunk)
        size += values.size
        zeros += values.size - int(np.count_nonzero(values))
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            nans += int(np.count_nonzero(np.isnan(values)))
            values = values[finite]
        if not values.size:
            continue
        its_low, its_high = values.min().item(), values.max().item()
        its_mean, its_std = _moments(values, max(abs(its_low), abs(its_high)))
        if count:
            # The pooled variance, arranged so that nothing is squared: squares overflow long before float64 does.
            old, new = count / (count + values.size), values.size / (count + values.size)
            apart = math.sqrt(old * new) * its_mean - math.sqrt(old * new) * mean
            std = math.hypot(math.sqrt(old) * std, math.sqrt(new) * its_std, apart)
            mean = mean if mean == its_mean else old * mean + new * its_mean
            low, high = min(low, its_low), max(high, its_high)
        else:
            low, high, mean, std = its_low, its_high, its_mean, its_std
        count += values.size
    return Summary(low, high, mean, std, nans, size - count - nans, zeros, size)


def _moments(values: Array, largest: float) -> tuple[float, float]:
    """The mean and the standard deviation, scaled on the way if their squares would leave float64's range."""
    if largest == 0 or 1e-100 < largest < 1e100:
        return float(values.mean()), float(values.std())
    scaled = values / largest
    return float(scaled.mean()) * largest, float(scaled.std()) * largest
