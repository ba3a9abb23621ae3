"""Walking several strided operands in step."""

from math import prod
from operator import index
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from shortrt.layout.strided import Ints, IntsLike, as_ints, as_shape, merge_axes


class OffsetCalculator:
    """Maps a row-major linear index into `shape` to one offset for each operand.

    Strides are signed and count bytes. So do the offsets, unless `itemsizes` gives each operand's element size: then
    they count elements. `shape` and `strides` hold what is left once the operands are coalesced together.

    >>> OffsetCalculator((2, 3), (12, 4), (4, 8), itemsizes=(4, 4)).get(4)
    (4, 3)
    """

    __slots__ = ("_shape", "_strides")

    def __init__(self, shape: IntsLike, *strides: IntsLike, itemsizes: IntsLike | None = None) -> None:
        sizes = as_shape(shape)
        operands = [as_ints(steps, "strides") for steps in strides]
        widths = (1,) * len(operands) if itemsizes is None else as_ints(itemsizes, "itemsizes")
        if len(widths) != len(operands) or any(width < 1 for width in widths):
            raise ValueError(f"itemsizes must be {len(operands)} positive sizes, one an operand, but got {widths}.")
        for number, (steps, width) in enumerate(zip(operands, widths, strict=True)):
            if len(steps) != len(sizes):
                raise ValueError(f"Shape {sizes} needs {len(sizes)} strides, but operand {number} has {steps}.")
            if width != 1:
                if any(step % width for step in steps):
                    raise ValueError(f"The strides {steps} of operand {number} are not multiples of its {width} bytes.")
                operands[number] = tuple(step // width for step in steps)
        self._shape, self._strides = merge_axes(sizes, *operands)

    @property
    def shape(self) -> Ints:
        """The shape that its layouts share."""
        return self._shape

    @property
    def strides(self) -> tuple[Ints, ...]:
        """For each operand, its strides along `shape`, in the unit of the offsets."""
        return self._strides

    @property
    def size(self) -> int:
        """The number of elements in that shape."""
        return prod(self._shape)

    @overload
    def get(self, i: NDArray[Any] | list[int] | range) -> tuple[NDArray[np.int64], ...]: ...  # type: ignore[overload-overlap]
    @overload
    def get(self, i: SupportsIndex) -> Ints: ...
    def get(self, i: Any) -> tuple[Any, ...]:
        """Each operand's offset at linear index `i`: ints for an int, int64 arrays for an index array."""
        rest: Any
        offsets: list[Any]
        if np.ndim(i) == 0:
            rest = index(i)
            bounds, offsets = [rest], [0] * len(self._strides)
        else:
            rest = np.asarray(i)
            if rest.size and rest.dtype.kind not in "iu":
                raise IndexError(f"An index array must hold integers, but got {rest.dtype}.")
            bounds = [int(rest.min()), int(rest.max())] if rest.size else []
            rest, offsets = rest.astype(np.int64), [np.zeros(rest.shape, np.int64) for _ in self._strides]
        for bound in bounds:
            if not 0 <= bound < self.size:
                raise IndexError(f"index {bound} is out of bounds for size {self.size}")
        for axis in reversed(range(len(self._shape))):
            rest, coord = divmod(rest, self._shape[axis]) if axis else (0, rest)
            for number, steps in enumerate(self._strides):
                offsets[number] += coord * steps[axis]
        return tuple(offsets)

    def __repr__(self) -> str:
        return f"OffsetCalculator({', '.join(map(str, (self._shape, *self._strides)))})"
