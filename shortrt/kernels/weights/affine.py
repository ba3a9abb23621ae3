"""ONNX's quantised weights: levels, with a scale and a zero for each block of a row."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from shortrt.dtypes import TO_MLIR, Array
from shortrt.kernels.weights.blocks import Fields, narrow_numbers
from shortrt.kernels.weights.packing import pack_fields
from shortrt.kernels.weights.types import GROUP, LONGEST_BLOCK, PANEL, WeightType, affine_type

SHORTEST_BLOCK = GROUP // 2


def unpacked(data: Array, bits: int) -> Array:
    """A byte for each of the numbers in the bytes of the last axis, lowest bits first."""
    return narrow_numbers(data.reshape(-1, data.shape[-1]), bits, 1).reshape(*data.shape[:-1], -1)


def in_bytes(levels: Array, bits: int) -> Array:
    """The reverse, with zeros to fill the last byte."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    padded = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % len(shifts))])
    parts = [padded[..., at :: len(shifts)] << shift for at, shift in enumerate(shifts)]
    return np.asarray(np.bitwise_or.reduce(parts))


class Affine(NamedTuple):
    """Rows of `length` numbers, each `(level - zero) * scale`."""

    data: Array  # [..., byte]
    scales: Array  # [..., block], as float32
    zeros: Array  # the same, as bytes or float32
    bits: int  # of a level: 2, 4 or 8
    block: int
    length: int

    def floats(self) -> Array:
        scales, zeros = (x.repeat(self.block, -1)[..., : self.length] for x in (self.scales, self.zeros))
        levels = unpacked(self.data, self.bits)[..., : self.length]
        return np.asarray((levels.astype(np.float32) - zeros) * scales)

    @property
    def depth(self) -> int:
        """The length of a packed row, which is whole groups."""
        return self.length + -self.length % GROUP

    def packed(self) -> tuple[WeightType, Array]:
        """For a matrix whose block is a multiple of the shortest: the smallest type that holds it, and its words."""
        bits, block = max(self.bits, 4), math.gcd(self.block, self.depth, LONGEST_BLOCK)
        panels = math.ceil(len(self.data) / PANEL)

        def fitted(field: Array, repeats: int, count: int) -> Array:
            field = (field.repeat(repeats, 1) if repeats > 1 else field)[:, :count]
            return np.pad(field, [(0, panels * PANEL - len(field)), (0, count - field.shape[1])])

        scales, zeros = (fitted(x, self.block // block, self.depth // block) for x in (self.scales, self.zeros))
        scales, has_zeros = _narrowest(scales), not (self.zeros == 2 ** (bits - 1)).all()
        zero_type = ("u8" if zeros.dtype == np.uint8 else "f32") if has_zeros else ""
        kind = affine_type(bits, block, TO_MLIR[scales.dtype], zero_type)
        fields = Fields(
            scales, fitted(unpacked(self.data, self.bits), 1, self.depth), None, zeros if has_zeros else None
        )
        data = pack_fields(kind, fields, panels)
        return kind, np.pad(data, (0, -len(data) % 4)).view(np.int32)


def _narrowest(scales: Array) -> Array:
    """Weights that had 16 bits often leave scales that 16 bits hold, even in a model of float32."""
    for element in (np.float16, ml_dtypes.bfloat16):
        with np.errstate(over="ignore"):
            narrow = scales.astype(element)
        if (narrow.astype(np.float32) == scales).all():
            return narrow
    return scales
