"""The order in which elements of any type are sorted."""

from typing import NamedTuple

import numpy as np

from shortrt import dtypes
from shortrt.dtypes import DType
from shortrt.kernels import arithmetic
from shortrt.kernels.arithmetic.floats import layout, to_bits
from shortrt.kernels.language.values import Value


class Order(NamedTuple):
    """NaN is larger than any number, and -0 equals 0."""

    dtype: DType
    descending: bool = False

    @property
    def bits(self) -> int:
        return 64 if self.dtype.itemsize == 8 else 32

    @property
    def element(self) -> str:
        """The type of a key."""
        return f"i{self.bits}"

    @property
    def last(self) -> int:
        """No key comes after this one."""
        return (1 << self.bits - 1) - 1

    def key(self, stored: Value) -> Value:
        """A signed integer that is smaller for an element which comes earlier."""
        k, kind = stored.code, dtypes.kind(self.dtype)
        if kind == "f":
            return self._of_float(arithmetic.convert(k, stored, self.dtype, np.dtype(f"f{self.bits // 8}")))
        if stored.element != self.element:
            rising = stored.cast("extsi" if kind == "i" else "extui", self.element)
        else:
            rising = stored if kind == "i" else stored ^ ~self.last
        return ~rising if self.descending else rising

    def _of_float(self, x: Value) -> Value:
        """From the bits alone, since a device may take a subnormal for zero."""
        k, bits = x.code, to_bits(x)
        infinity = 2 * layout(x).bias + 1 << layout(x).fraction
        size = k.at_most(bits & self.last, infinity + 1)
        is_negative = k.compare("sle", bits, infinity + ~self.last)  # and no NaN
        return k.select(is_negative, size, -size) if self.descending else k.select(is_negative, -size, size)
