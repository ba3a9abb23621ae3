"""Whether a result is the reference's, but for rounding."""

import math

import numpy as np

from shortrt.dtypes import Array, kind

_NEGLIGIBLE = 1e-30  # Devices differ in where they flush a value to zero.
_MOST_FOR_A_MEDIAN = 1 << 16  # elements
_CHAOS = 0.25  # of a result's size: if rounding moves it that far, a comparison shows nothing
_NEGLIGIBLE_ROUNDING = 1e-5


def as_real(array: Array) -> Array:
    """The values in a type that NumPy computes in, with a complex number as its two parts."""
    if kind(array.dtype) == "c":
        return np.stack([array.real, array.imag])
    if kind(array.dtype) == "f":
        return array.astype(np.float32) if array.itemsize < 4 else array
    return array.astype(np.int8) if array.dtype.kind == "V" else array


def is_alike(got: Array, expected: Array) -> bool:
    return (got.shape, got.dtype) == (expected.shape, expected.dtype)


def errors(got: Array, expected: Array) -> Array:
    """Each element's absolute difference, flat. It is infinite where only one is NaN, and for another shape or type."""
    if not is_alike(got, expected):
        return np.full(as_real(expected).size or 1, np.inf, np.float32)
    got, expected = as_real(got).ravel(), as_real(expected).ravel()
    with np.errstate(all="ignore"):
        if expected.dtype.kind != "f":  # At least 1, since a float cannot tell large neighbours apart.
            return np.asarray(np.maximum(np.abs(got.astype(np.float64) - expected), got != expected))
        found: Array = np.abs(got - expected)
    if (undefined := np.isnan(found)).any():
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        found[undefined] = np.where(same[undefined], 0, np.inf)
    return found


def allowance(expected: Array, tolerance: float) -> Array:
    """How far each element may be off, flat: a float by `tolerance` of its own size and of the array's typical one."""
    values = as_real(expected).ravel()
    if values.dtype.kind != "f":
        return np.full(values.size, 0.5, np.float32)
    sizes = np.nan_to_num(np.abs(values), nan=0, posinf=0)
    # A median, since a mask of -3e38 would swamp a mean. Zeros say nothing of the scale.
    others = sizes[sizes != 0]
    typical = np.quantile(others[:: others.size // _MOST_FOR_A_MEDIAN | 1], 0.5, method="lower") if others.size else 1
    return np.asarray(tolerance * sizes + (tolerance * typical + _NEGLIGIBLE))


def excess(got: Array, expected: Array, tolerance: float) -> float:
    """The worst error, as a multiple of what is allowed."""
    if not is_alike(got, expected):
        return math.inf
    with np.errstate(over="ignore"):
        return float((errors(got, expected) / allowance(expected, tolerance)).max(initial=0))


class Rounding:
    """How far rounding alone moves one result, from runs of the reference that round otherwise."""

    def __init__(self, expected: Array, allowed: Array) -> None:
        self._expected, self._allowed = expected, allowed
        self._envelope = np.zeros(allowed.size or 1)
        self._spread = 0.0  # the largest root mean square of one run, in allowances

    def add(self, moved: Array) -> None:
        """Take in the errors of one more run, if it has any."""
        if not moved.size:
            return
        self._envelope = np.maximum(self._envelope, moved)
        if (finite := np.isfinite(moved)).any() and self._allowed.size:
            self._spread = max(self._spread, _root_mean_square(moved[finite] / self._allowed[finite]))

    def explains(self, found: Array) -> bool:
        """Whether each error is within what rounding does to that element, or all are like what it does to any."""
        judged = np.isfinite(self._envelope)
        if not judged.any() or not self._allowed.size:
            return not judged.any()
        found, allowed, envelope = found[judged], self._allowed[judged], self._envelope[judged]
        if (found <= allowed + 2 * envelope).all():
            return True
        # A step of quantisation or a near tie tips in other elements in each run.
        margin = 2 + 6 / math.sqrt(found.size)
        is_no_larger = (found / allowed).max() <= 4 * (envelope / allowed).max()
        return bool(is_no_larger and _root_mean_square(found / allowed) <= margin * self._spread)

    def is_chaos(self) -> bool:
        """Whether rounding moves most of the result by a good part of its size."""
        sizes = np.nan_to_num(np.abs(as_real(self._expected).ravel().astype(np.float64)), nan=0, posinf=0)
        limit = max(_CHAOS * _root_mean_square(sizes), _NEGLIGIBLE_ROUNDING)
        return bool(np.mean(self._envelope > limit) > 0.5)


def _root_mean_square(values: Array) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(np.mean(np.square(values, dtype=np.float64))) if values.size else 0.0
