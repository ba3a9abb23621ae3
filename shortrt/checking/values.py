"""Made-up values for the inputs of a model."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from shortrt.checking.axes import Shape
from shortrt.checking.description import Role
from shortrt.compiler.frontends.sources import Port
from shortrt.dtypes import Array, kind

Floats = Literal["example", "normal", "positive", "weights", "large", "small", "halves"]
Masks = Literal["example", "right", "left", "holes", "empty row", "zeros"]
Integers = Literal["example", "usual", "repeated", "spread", "counts", "negative", "zeros"]

_SCALES = {"large": 100, "small": 1e-3}  # An exponential overflows at 89, and an epsilon shows beside 1e-6.
_MASKING = -1e4  # An additive mask hides a position with this or less.


class Style(NamedTuple):
    """How each kind of input is filled. Without an example, "example" means normal floats and full masks."""

    floats: Floats = "example"
    masks: Masks = "example"
    integers: Integers = "example"

    @property
    def is_extreme(self) -> bool:
        """Whether values may well overflow, where it depends on the order of the arithmetic what comes out."""
        return self.floats in _SCALES or self.integers in ("spread", "counts")


def make_up(ports: Sequence[Port], roles: Sequence[Role], shapes: Sequence[Shape], style: Style) -> list[Array]:
    """One array for each input. The same arguments give the same values."""
    # An index is likely to be for the rows of another input.
    rows = [shape[0] for port, shape in zip(ports, shapes, strict=True) if shape and kind(port.dtype) == "f"]
    arrays = []
    for at, (port, role, shape) in enumerate(zip(ports, roles, shapes, strict=True)):
        example = None if port.example is None or not port.example.size else _resized(port.example, shape)
        if kind(port.dtype) not in "fc":
            values = _integers(port, role, shape, example, style, at, min(rows, default=3))
        elif levels := _mask_levels(port):
            is_kept = _mask(shape, style.masks, at)
            values = example if example is not None and style.masks == "example" else np.where(is_kept, *levels)
        elif role.is_size:
            values = _floats(port, shape, example, "positive" if example is None else "example", at)
        else:
            values = _floats(port, shape, example, style.floats, at)
        with np.errstate(over="ignore"):
            arrays.append(np.array(values, order="C").astype(port.dtype, copy=False))
    return arrays


def _generator(style: str, at: int) -> np.random.Generator:
    return np.random.default_rng([at, *style.encode()])


def _resized(array: Array, shape: Shape) -> Array:
    """The array's own elements, repeated along each axis, so that ids and positions stay valid."""
    return array[np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))].reshape(shape)


def _floats(port: Port, shape: Shape, example: Array | None, style: Floats, at: int) -> Any:
    if style == "example":
        return _floats(port, shape, None, "normal", at) if example is None else example
    random = _generator(style, at)

    def draw() -> Any:
        if style == "positive":
            return random.random(shape, np.float32) * 0.8 + 0.1
        values = random.standard_normal(shape, np.float32)
        if style == "halves":  # zeros, ties, and values on the edge of a rounding or a comparison
            return np.round(values * 3) / 2
        if style == "weights":  # scaled so that a network whose weights are inputs does not saturate
            return values / math.sqrt(max(math.prod(shape[:-1]), 1))
        return values * _SCALES.get(style, 1)

    return draw() + 1j * draw() if kind(port.dtype) == "c" else draw()


def _is_called_a_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def _mask_levels(port: Port) -> tuple[float, float] | None:
    """For a mask of floats, the value that keeps a position and the one that hides it."""
    if kind(port.dtype) != "f":
        return None
    if port.example is None:
        additive = 0, float(ml_dtypes.finfo(port.dtype).min)
        return None if not _is_called_a_mask(port) else additive if len(port.axes) > 2 else (1, 0)
    values = np.asarray(port.example, np.float64)
    lowest = float(values.min(initial=0))
    if lowest <= _MASKING and np.isin(values, (0, lowest)).all():
        return 0, lowest
    if _is_called_a_mask(port) and np.isin(values, (0, 1)).all():
        return (1, 0) if values.any() else (0, -math.inf)
    return None


def _mask(shape: Shape, style: Masks, at: int) -> Array:
    """Which positions are kept."""
    if style in ("example", "zeros") or not math.prod(shape):
        return np.full(shape, style != "zeros")
    random, length = _generator(style, at), shape[-1] if shape else 1
    count = math.prod(shape) // length
    if style in ("right", "left"):
        lengths = random.integers(1, max(length, 2), count)
        lengths[1:2] = length
        rows = np.arange(length) < lengths[:, None]
        rows = rows if style == "right" else rows[:, ::-1]
    else:
        rows = random.random((count, length)) < 0.5
    if style == "empty row":  # and a full one, since true may mean padding
        rows[-1], rows[0] = True, False
    return rows.reshape(shape)


def _integers(port: Port, role: Role, shape: Shape, example: Array | None, style: Style, at: int, rows: int) -> Any:
    how, random = style.integers, _generator(style.integers, at)
    is_flag = kind(port.dtype) == "b" or _is_called_a_mask(port)
    is_data = not (is_flag or role.is_index or role.is_size)
    if example is not None and (how, style.masks) == ("example", "example"):
        return example
    if how == "zeros" and not is_flag:
        return np.zeros(shape)
    if role.table:
        length = min(role.table, ml_dtypes.iinfo(port.dtype).max)
        if how == "repeated":
            return random.choice([0, length - 1], shape)
        return random.integers(-length if how == "negative" and kind(port.dtype) == "i" else 0, length, shape)
    if is_data and how in ("spread", "counts"):
        return random.integers(-9 if how == "spread" and kind(port.dtype) == "i" else 1, 10, shape)
    if role.is_index and not (is_flag or role.is_size) and how in ("spread", "counts"):
        return random.integers(0, max(rows, 1) if how == "spread" else 2, shape)
    if example is not None and not np.isin(example, (0, 1)).all():
        if how == "example" or role.is_size:
            return example
        return random.choice(np.unique(example)[[0, -1] if how == "repeated" else slice(None)], shape)
    if is_data and example is None and port.dtype.name in ("int8", "uint8"):
        return random.integers(0, 256, shape)
    return example if example is not None and style.masks == "example" else _mask(shape, style.masks, at)
