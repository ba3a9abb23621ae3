"""The table of weight types, and weights of floats that are read as they lie."""

import math
from collections.abc import Callable
from typing import NamedTuple

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import WIDTHS, Pointer
from shortrt.kernels.language.values import Index, Value, static
from shortrt.kernels.weights import blocks

GROUP = 32  # levels
FLOAT_BLOCK = 8
LONGEST_BLOCK = 256
_LINE = 64  # bytes


class WeightType(NamedTuple):
    """A number is `scale * (level - zero) - minimum`, or else a float of the type `element`."""

    bits: int  # of a level 4, 5, 6 or 8, or those of a float
    stored: int = 0  # the bytes of a block in a file
    split: Callable[[Array], blocks.Fields] | None = None  # takes such blocks apart
    zero: int = 0
    has_minimum: bool = False
    groups: int = 1  # in a block
    scales: int = 1  # in a group
    element: str = ""
    has_factors: bool = True  # or else the groups of a block share its scale
    scale_type: str = "f16"  # and that of the minimum
    zero_type: str = ""  # if each scale comes with a zero, in place of `zero`

    @property
    def block(self) -> int:
        return FLOAT_BLOCK if self.element else GROUP * self.groups

    @property
    def factors(self) -> int:
        """In a panel, the bytes of one column before a group's levels."""
        return (self.scales + self.has_minimum) * (self.groups > 1 and self.has_factors)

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

    def words(self, columns: int, depth: int, lanes: int) -> int:
        """The size of a packed matrix, in whole cache lines."""
        panel_bytes = math.ceil(depth / self.block) * self.stride * lanes
        lines = math.ceil(math.ceil(columns / lanes) * panel_bytes / _LINE)
        return lines * _LINE // 4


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
    "q4_k": WeightType(4, 144, blocks.q4_k, has_minimum=True, groups=8),
    "q5_k": WeightType(5, 176, blocks.q5_k, has_minimum=True, groups=8),
    "q6_k": WeightType(6, 210, blocks.q6_k, zero=32, groups=8, scales=2),
}


def affine_type(bits: int, block: int, scale_type: str, zero_type: str) -> WeightType:
    """The rows for ONNX, where `block` levels have a scale and perhaps a zero. That is half a group, or whole ones."""
    plain = WEIGHT_TYPES[f"q{bits}_0"]._replace(scale_type=scale_type, zero_type=zero_type)
    if block < GROUP:
        return plain._replace(scales=2)
    return plain._replace(groups=block // GROUP, has_factors=False)


class Weight(NamedTuple):
    """Rows of floats. `home` is an array in the program, or a parameter. A quantised type is always `Packed`."""

    home: Array | Tensor
    type: WeightType = WEIGHT_TYPES["f32"]

    @property
    def length(self) -> int:
        """The numbers in a row."""
        return static(self.home.shape[-1])

    def bind(self, k: Kernel) -> Pointer:
        assert self.type.element, "quantised weights must be packed"
        if isinstance(self.home, Tensor):
            return k.input(self.home).pointer.view(self.type.element)
        return k.constant(self.home, self.type.element)

    def vector(self, row: Pointer, column: Index, count: "Index | None" = None) -> Value:
        """The numbers from a column on, as float32."""
        return (row + column).load(count)
