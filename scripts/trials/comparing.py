"""Deciding whether a result is the expected one. This uses nothing of shortrt, which is what is on trial."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A result near zero is usually a difference of larger numbers, and carries their rounding errors.
_SMALLEST_SCALE = 0.25


class Expected(NamedTuple):
    name: str
    value: Array
    tolerance: float  # for floats only, since integers and booleans must be equal


class Run(NamedTuple):
    """The inputs of one call, in the model's order, and what it must give."""

    inputs: dict[str, Array]
    outputs: list[Expected]


def magnitudes(array: Array) -> Array:
    """What each element's error is relative to: itself, plus the median, which a mask's huge values do not move."""
    sizes = np.abs(np.where(np.isfinite(array), array, 0), dtype=np.float64)
    median = np.partition(sizes, sizes.size // 2, axis=None)[sizes.size // 2] if sizes.size else 0
    return np.asarray(sizes + max(median, _SMALLEST_SCALE))


def mismatches(actual: Array, wanted: Array, tolerance: float) -> Array:
    if wanted.dtype.kind != "f":
        return np.asarray(actual != wanted)
    with np.errstate(invalid="ignore"):
        close = np.abs(actual.astype(np.float64) - wanted) <= tolerance * magnitudes(wanted)
    return np.asarray(~(close | (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))))


def difference(results: Sequence[Array], outputs: Sequence[Expected]) -> str | None:
    """A sentence about the first result that differs, or None if all are right."""
    if len(results) != len(outputs):
        return f"there are {len(results)} results instead of {len(outputs)}"
    for actual, (name, wanted, tolerance) in zip(results, outputs, strict=True):
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {actual.dtype}{list(actual.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
        if (wrong := mismatches(actual, wanted, tolerance)).any():
            with np.errstate(invalid="ignore"):
                worst = np.where(wrong, np.abs(actual.astype(np.float64) - wanted), -1).argmax()
            index = [int(each) for each in np.unravel_index(worst, wanted.shape)]
            return (
                f"{name} differs in {wrong.sum()} of {wrong.size} elements, "
                f"and at {index} is {actual.flat[worst]!s} instead of {wanted.flat[worst]!s}"
            )
    return None
