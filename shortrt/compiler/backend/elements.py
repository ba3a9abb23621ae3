"""Small expressions on single elements."""

from typing import Any

import numpy as np

from shortrt import dtypes
from shortrt.compiler.backend import positions
from shortrt.dtypes import DType
from shortrt.kernels.primitives.expressions import STATUS, Expr, make

_BYTE = np.dtype(np.uint8)


def constant(number: Any, dtype: DType) -> Expr:
    return make("constant", dtype, (), np.asarray(number).astype(dtype).tobytes())


def apply(operator: str, *given: Expr, **attributes: Any) -> Expr:
    dtype = np.dtype(bool) if operator in ("Equal", "Less") else given[-1].dtype
    return make("apply", dtype, given, (operator, tuple(attributes.items())))


def converted(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else make("convert", dtype, [x])


def within(index: Expr, length: Expr) -> tuple[Expr, Expr]:
    """An index that may count from the end as one from the start, and whether it is in range."""
    zero = constant(0, index.dtype)
    index = apply("Where", apply("Less", index, zero), apply("Add", index, length), index)
    is_valid = apply("Less", *(make("bitcast", np.dtype(np.uint64), [each]) for each in (index, length)))
    return index, is_valid


def nibble(byte: Expr, half: Expr, dtype: DType) -> Expr:
    """The low or the high half of a byte, as an int4 or a uint4."""
    is_high = converted(make("number", np.dtype(np.int64), [half]), np.dtype(bool))
    on_top = apply("Where", is_high, byte, apply("BitShift", byte, constant(4, _BYTE), direction="LEFT"))
    wide = make("bitcast", np.dtype(np.int8), [on_top]) if dtypes.kind(dtype) == "i" else on_top
    return converted(apply("BitShift", wide, constant(4, wide.dtype), direction="RIGHT"), dtype)


def pack_nibbles(low: Expr, high: Expr) -> Expr:
    low, high = (make("bitcast", _BYTE, [each]) for each in (low, high))
    low = apply("BitwiseAnd", low, constant(15, _BYTE))
    return apply("BitwiseOr", low, apply("BitShift", high, constant(4, _BYTE), direction="LEFT"))


def is_sound() -> Expr:
    """Whether the call has had no fault so far."""
    status = make("load", np.dtype(np.int32), [positions.fixed(0)], STATUS)
    return apply("Equal", status, constant(0, status.dtype))
