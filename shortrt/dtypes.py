"""Element types, as NumPy, MLIR and the HAL each spell them."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from shortrt.errors import ArgumentError

DType = np.dtype[Any]
Array = NDArray[Any]

# A HAL element type is its numerical type in the top byte and its width in bits in the lowest.
_SIGNLESS, _SIGNED, _UNSIGNED = 0x10, 0x11, 0x12
_TABLE: list[tuple[Any, str, int, int]] = [
    (np.bool_, "i1", 0x13, 8),
    (ml_dtypes.int4, "i4", _SIGNED, 4),
    (ml_dtypes.uint4, "ui4", _UNSIGNED, 4),
    *((f"int{width}", f"i{width}", _SIGNED, width) for width in (8, 16, 32, 64)),
    *((f"uint{width}", f"ui{width}", _UNSIGNED, width) for width in (8, 16, 32, 64)),
    *((f"float{width}", f"f{width}", 0x21, width) for width in (16, 32, 64)),
    (ml_dtypes.bfloat16, "bf16", 0x22, 16),
    (np.complex64, "complex<f32>", 0x23, 64),
    (np.complex128, "complex<f64>", 0x23, 128),
    (ml_dtypes.float8_e5m2, "f8E5M2", 0x24, 8),
    (ml_dtypes.float8_e4m3fn, "f8E4M3FN", 0x25, 8),
    (ml_dtypes.float8_e5m2fnuz, "f8E5M2FNUZ", 0x26, 8),
    (ml_dtypes.float8_e4m3fnuz, "f8E4M3FNUZ", 0x27, 8),
    (ml_dtypes.float8_e8m0fnu, "f8E8M0FNU", 0x28, 8),
]

TO_MLIR: dict[DType, str] = {np.dtype(dtype): name for dtype, name, _, _ in _TABLE}
BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in TO_MLIR}
TO_HAL: dict[DType, int] = {np.dtype(dtype): kind << 24 | width for dtype, _, kind, width in _TABLE}
BITS: dict[DType, int] = {np.dtype(dtype): width for dtype, _, _, width in _TABLE}
_SIGNED_TYPES = [dtype for dtype, code in TO_HAL.items() if code >> 24 == _SIGNED]
FROM_MLIR: dict[str, DType] = {
    **{name: dtype for dtype, name in TO_MLIR.items()},
    **{f"s{TO_MLIR[dtype]}": dtype for dtype in _SIGNED_TYPES},
    "index": np.dtype(np.int64),
}
FROM_HAL: dict[int, DType] = {
    **{code: dtype for dtype, code in TO_HAL.items()},
    **{_SIGNLESS << 24 | BITS[dtype]: dtype for dtype in _SIGNED_TYPES},
    _SIGNLESS << 24 | 1: np.dtype(np.bool_),
    **{width: np.dtype(f"uint{width}") for width in (8, 16, 32, 64)},  # opaque
}


def as_dtype(dtype: DTypeLike) -> DType:
    """The native-endian NumPy dtype for `dtype`, if a device can hold it."""
    try:
        found: DType = np.dtype(dtype)
    except TypeError:
        raise ArgumentError(f"{dtype!r} is not a dtype. Use one such as np.float32.") from None
    if not found.isnative:
        found = found.newbyteorder("=")
    if found not in TO_HAL:
        raise ArgumentError(f"A device cannot hold {found}. Use one of: {', '.join(map(str, TO_HAL))}.")
    return found


def kind(dtype: DType) -> str:
    """'b', 'i', 'u', 'f' or 'c', as `dtype.kind` but right for the ml_dtypes too."""
    return {0x13: "b", _SIGNED: "i", _UNSIGNED: "u", 0x23: "c"}.get(TO_HAL[dtype] >> 24, "f")


def byte_count(count: int, dtype: DType) -> int:
    """The bytes that `count` elements take on a device."""
    return (count * BITS[dtype] + 7) >> 3


def describe(dtype: DType | None, shape: Sequence[int | None]) -> str:
    """A type as messages spell it: `float32[?, 3]`."""
    return f"{'array' if dtype is None else dtype.name}[{', '.join('?' if n is None else str(n) for n in shape)}]"


def spell(dtype: DType) -> str:
    """A dtype as a user types it: `np.float32`, `ml_dtypes.bfloat16`."""
    return f"{'np' if hasattr(np, dtype.name) else 'ml_dtypes'}.{dtype.name}"


def pack_nibbles(values: Array) -> Array:
    """int4 or uint4 values as a device holds them: two to a byte, low nibble first."""
    nibbles = np.zeros(values.size + values.size % 2, np.uint8)
    nibbles[: values.size] = values.reshape(-1).view(np.uint8) & 0xF
    return nibbles[::2] | nibbles[1::2] << 4


def unpack_nibbles(packed: Array, count: int, dtype: DType) -> Array:
    """The first `count` int4 or uint4 values in the bytes `packed`."""
    return np.stack([packed & 0xF, packed >> 4], axis=-1).reshape(-1)[:count].view(dtype)
