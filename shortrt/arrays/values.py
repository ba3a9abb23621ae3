"""Giving host values a dtype without changing them."""

import sys
from typing import Any

import numpy as np

from shortrt.arrays.interop import host_tensor
from shortrt.dtypes import TO_HAL, Array, DType, kind, spell
from shortrt.errors import ArgumentError, Error


def as_ndarray(value: Any) -> Array:
    """As `np.asarray`, but also for tensors that NumPy cannot ask for, such as PyTorch's bf16 or those on a GPU."""
    value = value.detach() if getattr(value, "requires_grad", False) else value
    try:
        return np.asarray(value.to_host() if hasattr(value, "to_host") else value)
    except TypeError:
        if str(getattr(value, "dtype", "")).startswith("key<"):  # a program takes JAX's key as its numbers
            return np.asarray(sys.modules["jax"].random.key_data(value))
        if not hasattr(value, "__dlpack__"):
            raise
    return host_tensor(value)


def as_numbers(value: Any, what: str) -> Array:
    """`value` as an ndarray of numbers."""
    if np.ma.is_masked(value) if hasattr(value, "mask") else False:
        raise ArgumentError(f"{what} is a masked array, and a device has no masks. Use .filled(value).")
    try:
        array = as_ndarray(value)
    except Error:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{what} cannot be read as an array: {error}") from None
    if array.dtype.kind == "O" and all(isinstance(item, int | float) for item in array.flat):
        return array  # integers beyond 64 bits
    if array.dtype.kind not in "biufc" and array.dtype not in TO_HAL:
        found = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.60}"
        raise ArgumentError(f"{what} must hold numbers, but got {found}.")
    return array


def convert(value: Any, dtype: DType, what: str) -> Array:
    """`value` as an ndarray of `dtype`, or an error if that would change it.

    Python floats and NumPy scalars may round, as a literal does. The elements of an array may not.
    """
    source = as_numbers(value, what)
    if source.dtype == dtype:
        return source
    literal = isinstance(value, int | float | complex | list | tuple | range | np.generic)
    with np.errstate(all="ignore"):
        if literal and kind(dtype) in "iu" and source.dtype.kind in "fO":
            result, fits = _to_integers(np.array(value, dtype=object), dtype)
        else:
            result, fits = _cast(source, dtype, literal)
    if not fits.all():
        culprit = str(source[np.unravel_index(np.argmin(fits), source.shape)])[:60]
        fix = "Pass a value that does" if literal else f"Convert it with .astype({spell(dtype)}) if that is meant"
        raise ArgumentError(f"{what} must be {dtype.name}, but {culprit} does not fit that type.\n{fix}.")
    return result


def _to_integers(items: Array, dtype: DType) -> tuple[Array, Array]:
    """One by one, since NumPy takes a list that holds large integers through float64."""
    wide = np.iinfo(np.uint64 if kind(dtype) == "u" else np.int64)
    whole = [int(item) if wide.min <= item <= wide.max else 0 for item in items.flat]
    result = np.array(whole, wide.dtype).reshape(items.shape).astype(dtype)
    return result, np.asarray(result.astype(wide.dtype).astype(object) == items)


def _cast(source: Array, dtype: DType, may_round: bool) -> tuple[Array, Array]:
    if source.dtype.kind == "O":
        within = np.array([isinstance(item, float) or abs(item) <= sys.float_info.max for item in source.flat])
        within = within.reshape(source.shape)
        result, fits = _cast(np.where(within, source, 0).astype(np.float64), dtype, may_round)
        return result, fits & within
    if source.dtype.type.__module__ != "numpy":  # the ml_dtypes convert to NumPy's types, but not to each other
        source = source.astype(np.float64)
    real = source.real if source.dtype.kind == "c" and kind(dtype) != "c" else source
    result = real.astype(dtype)
    if kind(dtype) in "biu":
        return result, np.asarray(result.astype(np.int64 if kind(dtype) == "i" else np.uint64) == source)
    back = result.astype(np.complex128 if kind(dtype) == "c" else np.float64)
    if source.dtype.kind in "biu":
        return result, np.asarray(np.isfinite(back) & (back.real.astype(source.dtype) == source))
    fits = (back == real) | (np.isnan(back) & np.isnan(real))
    if may_round:
        fits |= np.isfinite(back) & np.isfinite(real)
    return result, np.asarray(fits & ((real is source) | (source.imag == 0)))
