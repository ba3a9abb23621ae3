"""Whether two arrays hold the same values, and if not, where they differ most."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shortrt.arrays.summary import widen
from shortrt.arrays.values import as_ndarray
from shortrt.dtypes import Array, as_dtype
from shortrt.errors import ArgumentError
from shortrt.layout.chunks import flat_chunks

Number = int | float | complex


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`, true when the arrays match.

    `index`, `actual` and `expected` describe the worst of the `mismatches`, and are None without any. `max_error` is
    the largest absolute difference, within tolerance or not; it is infinite where only one side is NaN. Where the
    shapes differ, every element is a mismatch and none is the worst.
    """

    shape: tuple[int, ...]
    expected_shape: tuple[int, ...]
    mismatches: int = 0
    max_error: float = 0.0
    index: tuple[int, ...] | None = None
    actual: Number | None = None
    expected: Number | None = None

    def __bool__(self) -> bool:
        return self.shape == self.expected_shape and not self.mismatches

    def __str__(self) -> str:
        if self.shape != self.expected_shape:
            return f"shapes differ: got {list(self.shape)}, expected {list(self.expected_shape)}"
        size = math.prod(self.shape)
        if self.index is None:
            return f"all {size:,} elements match (largest difference {self.max_error:.3g})"
        return (
            f"{self.mismatches:,} of {size:,} elements differ; the worst is at index {list(self.index)}: "
            f"got {_digits(self.actual)}, expected {_digits(self.expected)}"
        )


def compare(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Compare two arrays of one shape, on any devices or on the host, by value.

    Elements match when `abs(actual - expected) <= atol + rtol * abs(expected)`. The defaults are NumPy's, 1e-5 and
    1e-8, except that two integer arrays must be equal unless a tolerance is given. NaN matches only NaN, and an
    infinity only itself.

    >>> report = compare([1.0, 2.0], [1.0, 2.5])
    >>> bool(report), report.index
    (False, (1,))
    """
    actual, expected = _as_array(actual), _as_array(expected)
    return compare_chunks(flat_chunks(actual), flat_chunks(expected), actual.shape, expected.shape, rtol, atol)


def compare_chunks(
    actual: Iterable[Array],
    expected: Iterable[Array],
    shape: tuple[int, ...],
    expected_shape: tuple[int, ...],
    rtol: float | None,
    atol: float | None,
) -> Comparison:
    """`compare` for arrays that come as flat pieces in C order."""
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not tolerance >= 0:
            raise ArgumentError(f"compare(): {name} must be zero or more, but got {tolerance}.")
    if shape != expected_shape:
        return Comparison(shape, expected_shape, max(math.prod(shape), math.prod(expected_shape), 1), math.inf)
    start = mismatches = 0
    max_error, worst_error = 0.0, -1.0
    worst: tuple[Any, Any, Any] = (None, None, None)
    for got, wanted in _in_step(actual, expected):
        error, wrong = _differences(widen(got), widen(wanted), rtol, atol)
        max_error = max(max_error, float(error.max()))
        if count := int(np.count_nonzero(wrong)):
            mismatches += count
            at = int(np.where(wrong, error, -1).argmax())
            pair = widen(got[at : at + 1]).item(), widen(wanted[at : at + 1]).item()
            if error[at] > worst_error:
                worst_error, worst = error[at], (tuple(map(int, np.unravel_index(start + at, shape))), *pair)
        start += got.size
    return Comparison(shape, expected_shape, mismatches, max_error, *worst)


def _as_array(x: Any) -> Any:
    # A DeviceArray stays where it is, to be read in pieces.
    array = x if hasattr(x, "_region") else as_ndarray(x)
    as_dtype(array.dtype)
    return array


def _in_step(first: Iterable[Array], second: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    """Pieces of equal length from two streams that hold equally many elements."""
    others, other = iter(second), np.empty(0)
    for piece in first:
        while piece.size:
            if not other.size:
                other = next(others)
            length = min(piece.size, other.size)
            yield piece[:length], other[:length]
            piece, other = piece[length:], other[length:]


def _differences(got: Array, wanted: Array, rtol: float | None, atol: float | None) -> tuple[Array, Array]:
    """Each element's absolute error, and whether it is beyond the tolerance."""
    with np.errstate(all="ignore"):
        if got.dtype.kind in "iu" and wanted.dtype.kind in "iu":
            # In halves, because float64 rounds large integers and a 64-bit difference can wrap around.
            high = (got >> 32).astype(np.float64) - (wanted >> 32).astype(np.float64)
            low = (got & 0xFFFF_FFFF).astype(np.float64) - (wanted & 0xFFFF_FFFF).astype(np.float64)
            error, rtol, atol = np.abs(high * 2.0**32 + low), rtol or 0.0, atol or 0.0
            return error, error > atol + np.nan_to_num(rtol * np.abs(wanted.astype(np.float64)))
        error = np.abs(got - wanted)
        allowed = (1e-8 if atol is None else atol) + (1e-5 if rtol is None else rtol) * np.abs(wanted)
        finite = np.isfinite(got) & np.isfinite(wanted)
        if finite.all():
            return error, error > allowed
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        return np.where(finite, error, np.where(same, 0.0, np.inf)), np.where(finite, error > allowed, ~same)


def _digits(value: Number | None) -> str:
    """The shortest text that tells a value from its neighbours, in float32 if that holds it exactly."""
    with np.errstate(over="ignore"):
        if isinstance(value, float) and float(single := np.float32(value)) == value:
            return str(single)
    return str(value)
