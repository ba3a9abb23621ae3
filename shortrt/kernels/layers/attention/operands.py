"""The tensors of an attention, as stacks of matrices wherever they lie."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value, product
from shortrt.kernels.layers.epilogue import Epilogue

# A running maximum starts finite, so that a block of keys that are all masked with -inf weighs 0 and not NaN.
LOWEST = float(np.finfo(np.float32).min)


class Zeros(Enum):
    """When a query gives zeros, where a plain softmax gives NaN."""

    NEVER = auto()
    IF_MASKED = auto()  # all of its scores are -inf
    FOR_NAN = auto()  # also if one of them is NaN

    def divisor(self, k: Kernel, total: Value) -> Value:
        """For a sum of weights, which is 0 only if every key is masked."""
        return k.select(k.compare("oeq", total, 0), 1, total) if self is Zeros.IF_MASKED else total

    def result(self, k: Kernel, x: Value, total: Value) -> Value:
        return k.select(k.compare("ogt", total, 0), x, 0) if self is Zeros.FOR_NAN else x


class Transposed(NamedTuple):
    """A tensor with its axes in another order, where None adds one that broadcasts."""

    tensor: Tensor
    axes: Sequence[int | None]
    repeats: int = 1  # of each matrix, as the last batch axis counts them


class View(NamedTuple):
    pointer: Pointer
    shape: list[Index]
    strides: list[Index]
    repeats: int = 1

    def matrix(self, batch: Sequence[Value]) -> Pointer:
        if self.repeats > 1:
            batch = [*batch[:-1], batch[-1] // self.repeats]
        return self.pointer + sum(i * stride for i, stride in zip(batch, self.strides, strict=False))


class Operands(NamedTuple):
    query: View
    key: View
    value: View
    masks: dict[str, View]
    scale: float
    epilogue: Epilogue
    stored_shape: list[Index]  # of the result
    axes: list[int]  # that turn the stored result into a stack of matrices
    zeros: Zeros


def view(pointer: Pointer, shape: Sequence[Index], axes: Sequence[int | None]) -> View:
    strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
    sizes, steps = [1 if a is None else shape[a] for a in axes], [0 if a is None else strides[a] for a in axes]
    return View(pointer, sizes, steps)


def bind(k: Kernel, operand: Transposed) -> View:
    pointer, shape = k.input(operand.tensor)
    own = view(pointer, shape, operand.axes)
    if operand.repeats > 1:
        own.shape[-3] *= operand.repeats
    return own._replace(repeats=operand.repeats)


def broadcast(k: Kernel, own: View, shape: Sequence[Index]) -> View:
    """A view whose leading axes have these sizes. One that is only known at run time may prove to be 1."""
    for axis, (size, wanted) in enumerate(zip(own.shape, shape, strict=False)):
        if size == 1:
            own.strides[axis] = 0
        elif size != wanted:
            single = k.compare("eq", size, 1)
            k.require_equal([k.select(single, wanted, size)], [wanted])
            own.strides[axis] = k.select(single, 0, own.strides[axis])
    return own
