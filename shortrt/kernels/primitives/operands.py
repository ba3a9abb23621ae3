"""What the kernel of a nest is passed: its buffers, and the numbers that only the host knows."""

import numpy as np

from shortrt.dtypes import DType
from shortrt.kernels.arithmetic import register_type
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.language.pointers import Pointer
from shortrt.kernels.language.values import Index, Value
from shortrt.kernels.primitives.expressions import STATUS, TARGET, Nest, Size, parts


def stored_type(dtype: DType) -> str:
    return "i8" if dtype == np.bool_ else register_type(dtype)


class Operands:
    """Declares them all. `sizes` then says what each number among the kernel's operands stands for."""

    def __init__(self, k: Kernel, nest: Nest) -> None:
        self.k = k
        self.sizes: dict[str, Size] = {}
        self._numbers: dict[tuple[Size, str], Value] = {}
        self.buffers: dict[str, Pointer] = {}
        self._bind(TARGET, nest.value.dtype)
        for expr in parts(*nest.loops, nest.address, nest.value):
            if expr.op == "load":
                self._bind(expr.detail, expr.dtype)
            elif expr.op == "check":
                self._bind(STATUS, np.dtype(np.int32))
                self._declare(expr.detail)
            elif expr.op == "scalar":
                self._declare(expr.detail, "i64")
            elif expr.op == "parameter":
                self._declare(expr.detail)
            elif expr.op == "sum":
                for size in (*expr.detail[0], expr.detail[1]):
                    self._declare(size)
            elif expr.op in ("loop", "reduce"):
                for loop in expr.detail[1] if expr.op == "reduce" else [expr]:
                    self._declare(loop.detail.extent)

    def _bind(self, name: str, dtype: DType) -> None:
        if name not in self.buffers:
            self.buffers[name] = self.k.input(Tensor(name, (), stored_type(dtype))).pointer

    def _declare(self, size: Size, element: str = "index") -> None:
        if not isinstance(size, int) and (size, element) not in self._numbers:
            name = f"number {len(self.sizes)}"
            self.sizes[name] = size
            self._numbers[size, element] = self.k.index(name, element)

    def size(self, size: Size, element: str = "index") -> Index:
        return size if isinstance(size, int) else self._numbers[size, element]
