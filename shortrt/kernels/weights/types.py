"""The table of weight types."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from shortrt.dtypes import Array
from shortrt.kernels.language.pointers import WIDTHS
from shortrt.kernels.weights import blocks

GROUP = 32  # levels
PANEL = 16  # columns that lie side by side, for vectors of any width
FLOAT_BLOCK = 8
LONGEST_BLOCK = 256


class WeightType(NamedTuple):
    """A number is `scale * (level - zero) - minimum`, or else a float of the type `element`."""

    bits: int  # of a level 2 to 6 or 8, or those of a float
    stored: int = 0  # the bytes of a block in a file
    split: Callable[[Array], blocks.Fields] | None = None  # takes such blocks apart
    zero: int = 0
    has_minimum: bool = False
    groups: int = 1  # in a block
    scales: int = 1  # in a group
    element: str = ""
    has_factors: bool = True  # or else the groups of a block share its scale
    joins_factors: bool = False  # each scale has a minimum of its own, whose factor is the high half of the byte
    scale_type: str = "f16"  # and that of the minimum. A u8 is an exponent, with a bias of 128.
    zero_type: str = ""  # if each scale comes with a zero, in place of `zero`
    table: tuple[int, ...] = ()  # if four bits are not the level itself, the level that they stand for

    @property
    def level_bits(self) -> int:
        return max(self.table).bit_length() if self.table else self.bits

    @property
    def low_bits(self) -> int:
        """Those of a level that are stored together. The others follow in words of their own."""
        return 1 << self.bits.bit_length() - 1

    @property
    def block(self) -> int:
        return FLOAT_BLOCK if self.element else GROUP * self.groups

    @property
    def factors(self) -> int:
        """In a panel, the bytes of one column before a group's levels."""
        return (self.scales + self.has_minimum - self.joins_factors) * (self.groups > 1 and self.has_factors)

    @property
    def own_scales(self) -> int:
        """The scales that a block stores as floats."""
        return 1 if self.factors else self.scales

    @property
    def head(self) -> int:
        """In a panel, the bytes of one column before a block's groups."""
        floats = (self.own_scales + self.has_minimum) * WIDTHS[self.scale_type]
        return floats + self.own_scales * WIDTHS.get(self.zero_type, 0)

    @property
    def stride(self) -> int:
        """The same for a whole block."""
        return self.bits if self.element else self.head + self.groups * (self.factors + 4 * self.bits)

    def matrix_bytes(self, columns: int, depth: int) -> int:
        return math.ceil(columns / PANEL) * PANEL * math.ceil(depth / self.block) * self.stride


def _looked_up(values: tuple[int, ...], zero: int, **fields: Any) -> WeightType:
    return WeightType(4, zero=zero, table=tuple(value + zero for value in values), **fields)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
# By GGUF's names.
WEIGHT_TYPES = {
    "f32": WeightType(32, element="f32"),
    "f16": WeightType(16, element="f16"),
    "bf16": WeightType(16, element="bf16"),
    "q8_0": WeightType(8, 34, blocks.q8_0, zero=128),
    "q4_0": WeightType(4, 18, blocks.q4_0, zero=8),
    "q4_1": WeightType(4, 20, blocks.q4_1, has_minimum=True),
    "q5_0": WeightType(5, 22, blocks.q5_0, zero=16),
    "q5_1": WeightType(5, 24, blocks.q5_1, has_minimum=True),
    "q2_k": WeightType(2, 84, blocks.q2_k, has_minimum=True, groups=8, scales=2, joins_factors=True),
    "q3_k": WeightType(3, 110, blocks.q3_k, zero=4, groups=8, scales=2),
    "q4_k": WeightType(4, 144, blocks.q4_k, has_minimum=True, groups=8),
    "q5_k": WeightType(5, 176, blocks.q5_k, has_minimum=True, groups=8),
    "q6_k": WeightType(6, 210, blocks.q6_k, zero=32, groups=8, scales=2),
    "iq4_nl": _looked_up(_NONLINEAR, 128, stored=18, split=blocks.q4_0),
    "iq4_xs": _looked_up(_NONLINEAR, 128, stored=136, split=blocks.iq4_xs, groups=8),
    "mxfp4": _looked_up(_TWICE_FLOAT4, 16, stored=17, split=blocks.mxfp4, scale_type="u8"),
}


def affine_type(bits: int, block: int, scale_type: str, zero_type: str) -> WeightType:
    """The rows for ONNX, where `block` levels have a scale and perhaps a zero. That is half a group, or whole ones."""
    plain = WEIGHT_TYPES[f"q{bits}_0"]._replace(scale_type=scale_type, zero_type=zero_type)
    if block < GROUP:
        return plain._replace(scales=2)
    return plain._replace(groups=block // GROUP, has_factors=False)
