"""Weights: their element types, and their two homes."""

from collections.abc import Callable
from typing import NamedTuple

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, static


class WeightType(NamedTuple):
    """Numbers of the type `element`, or else blocks of `block` numbers in `stride` bytes each.

    `decode(block, at)` gives a vector of the block's numbers from the place `at`, which is a multiple of the lanes.
    """

    element: str = "u8"
    block: int = 1
    stride: int = 1
    decode: Callable[[Pointer, Index], Value] | None = None


def _eight_bits(block: Pointer, at: Index) -> Value:
    return (block + 2 + at).view("i8").load().cast("sitofp", "f32") * block.view("f16").read()


def _four_bits(block: Pointer, at: Index) -> Value:
    """The low halves of the 16 bytes come first."""
    nibbles = (block + 2 + at % 16).load() >> block.code.integer(at // 16 * 4) & 15
    return (nibbles - 8).cast("sitofp", "f32") * block.view("f16").read()


# The block types are GGUF's: a float16 scale, then the numbers.
WEIGHT_TYPES = {
    "f32": WeightType("f32"),
    "f16": WeightType("f16"),
    "bf16": WeightType("bf16"),
    "q8_0": WeightType(block=32, stride=34, decode=_eight_bits),
    "q4_0": WeightType(block=32, stride=18, decode=_four_bits),
}


class Weight(NamedTuple):
    """Rows of numbers, or of the bytes of their blocks. `home` is an array in the program, or a parameter."""

    home: Array | Tensor
    type: WeightType = WEIGHT_TYPES["f32"]

    @property
    def length(self) -> int:
        """The numbers in a row."""
        return static(self.home.shape[-1]) // self.type.stride * self.type.block

    def bind(self, k: Kernel) -> Pointer:
        if isinstance(self.home, Tensor):
            return k.input(self.home).pointer.view(self.type.element)
        return k.constant(self.home, self.type.element)

    def load(self, row: Pointer, start: Index, at: Index = 0, count: "Index | None" = None) -> Value:
        """The vector at `start + at` in a row, as float32. A block begins at `start`."""
        if self.type.decode is None:
            return (row + (start + at)).load(count)
        return self.type.decode(row + start // self.type.block * self.type.stride, at)

    def vector(self, row: Pointer, column: Index, count: "Index | None" = None) -> Value:
        """The same from any multiple of the lanes."""
        at = 0 if self.type.block == 1 else column % self.type.block
        return self.load(row, column - at, at, count)
