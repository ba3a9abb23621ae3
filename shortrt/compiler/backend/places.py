"""Which element of a tensor is meant: by a position on each axis, or by one in row-major order."""

from collections.abc import Sequence
from functools import cached_property

from shortrt.compiler.backend import positions
from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.sizes import Dims
from shortrt.kernels.primitives.expressions import Expr


class Place:
    """Either form is worked out from the other only if it is needed, so a reshape alone costs no division."""

    def __init__(self, shape: Dims, given: Expr | Sequence[Expr]) -> None:
        self.shape = shape
        if isinstance(given, Expr):
            self.flat = given
        else:
            self.axes = [positions.fixed(0) if size == 1 else at for size, at in zip(shape, given, strict=True)]

    @cached_property
    def flat(self) -> Expr:
        strides = [sizes.product(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return positions.weighted(zip(self.axes, strides, strict=True))

    @cached_property
    def axes(self) -> list[Expr]:
        rest, found = self.flat, []
        for axis in reversed(range(len(self.shape))):
            if all(size == 1 for size in self.shape[:axis]) and self.shape[axis] != 1:
                rest, position = positions.fixed(0), rest
            else:
                rest, position = positions.divide(rest, self.shape[axis])
            found.append(position)
        return found[::-1]

    def in_operand(self, shape: Dims) -> "Place":
        """The place in an operand that is broadcast. An axis of it that is spelled otherwise may prove to be 1."""
        missing = len(self.shape) - len(shape)
        if (1,) * missing + shape == self.shape:
            return self if not missing else Place(shape, self.axes[missing:] if "axes" in vars(self) else self.flat)
        if all(size == 1 for size in shape):
            return Place(shape, positions.fixed(0))
        axes = []
        for size, whole, at in zip(shape, self.shape[missing:], self.axes[missing:], strict=True):
            moves = 1 if size == whole else sizes.select(sizes.equal(size, 1), 0, 1)
            axes.append(positions.weighted([(at, moves)]))
        return Place(shape, axes)
