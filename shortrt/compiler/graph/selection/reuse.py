"""Writing a kernel's code once for all the layers that differ only in their weights and their operands' names."""

import dataclasses
from collections.abc import Callable, Container, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.kernels.language.kernel import Kernel, operands_of


class Call(NamedTuple):
    kernel: Kernel
    operands: list[str | Array]


class Writer:
    """The code of a layer's kernel may follow from an array's type and shape, but never from its elements."""

    def __init__(self, names: Container[str]) -> None:
        """`names` are those of the graph's values."""
        self._names = names
        self._kernels: dict[Hashable, Kernel] = {}

    def __call__(self, write: Callable[..., Kernel], *given: Any) -> Call:
        key = write, self._outline(given, {})
        if key in self._kernels:
            return Call(self._kernels[key], operands_of(partial(write, *given)))
        kernel = self._kernels[key] = write(*given)
        operands, kernel.operands = kernel.operands, []  # the weights are large
        return Call(kernel, operands)

    def _outline(self, x: Any, numbers: dict[str, int]) -> Hashable:
        if isinstance(x, str):
            return ("name", numbers.setdefault(x, len(numbers))) if x in self._names else x
        if isinstance(x, np.ndarray):
            return "array", x.dtype.name, x.shape
        if isinstance(x, Mapping):
            x = list(x.items())
        elif dataclasses.is_dataclass(x):
            x = list(vars(x).values())
        if isinstance(x, list | tuple):
            return tuple(self._outline(each, numbers) for each in x)
        return repr(x)  # 0.0 is not -0.0
