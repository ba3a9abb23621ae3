"""The tensors that a family's code works on. They hold no numbers, and record each operator for the compiler."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any, TypeAlias

import numpy as np

from shortrt.compiler.frontends.sources import Source

Shape: TypeAlias = tuple[int, ...]  # -1 is a size that each call decides
Operand: TypeAlias = "Tensor | float"


class Recording:
    """An operator is one of ONNX's, or one of the layers in `compiler/graph/operators/decoders.py`."""

    def __init__(self) -> None:
        self.declared: dict[str, tuple[str, Shape]] = {}  # the element type and shape of each input and parameter
        self._nodes: list[Any] = []

    def given(self, name: str, element: str, shape: Shape) -> "Tensor":
        self.declared[name] = element, shape
        return Tensor(self, name, shape)

    def add(self, operator: str, inputs: Sequence[Any], *shapes: Shape, **attributes: Any) -> list["Tensor"]:
        """An input is a tensor, None, or a constant. That is float32 unless it is an array or a list of integers."""
        results = [Tensor(self, f"{len(self._nodes)}.{at}", shape) for at, shape in enumerate(shapes)]
        self._nodes.append([operator, list(map(_spelled, inputs)), [x.name for x in results], attributes])
        return results

    def source(
        self,
        name: str,
        inputs: Sequence[str],
        results: Mapping[str, "Tensor"],
        changes: Mapping[str, "Tensor"],
        functions: Sequence[str] = ("main",),
    ) -> Source:
        """`changes` are the new values of the inputs that are written. What else was given is a parameter."""
        recorded = {
            "inputs": {key: self.declared[key] for key in inputs},
            "parameters": {key: kind for key, kind in self.declared.items() if key not in inputs},
            "nodes": self._nodes,
            "results": {key: x.name for key, x in results.items()},
            "changes": {key: x.name for key, x in changes.items()},
            "functions": functions,
        }
        return Source(name, "recorded", json.dumps(recorded).encode())


def _spelled(x: Any) -> Any:
    if x is None or isinstance(x, Tensor):
        return x and x.name
    array = np.asarray(x, np.int64 if isinstance(x, list) else None if isinstance(x, np.ndarray) else np.float32)
    return [array.tolist(), array.dtype.name]


@dataclass(frozen=True, eq=False)
class Tensor:
    recording: Recording
    name: str
    shape: Shape

    def apply(self, operator: str, *others: Any, shape: Shape | None = None, **attributes: Any) -> "Tensor":
        """An operator with one result, which has this tensor's shape unless another is given."""
        return self.recording.add(operator, [self, *others], self.shape if shape is None else shape, **attributes)[0]

    def _combined(self, operator: str, other: Operand) -> "Tensor":
        pairs = zip_longest(self.shape[::-1], other.shape[::-1] if isinstance(other, Tensor) else (), fillvalue=1)
        return self.apply(operator, other, shape=tuple(b if a == 1 else a for a, b in pairs)[::-1])

    def __add__(self, other: Operand) -> "Tensor":
        return self if other == 0 else self._combined("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self._combined("Sub", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self if other == 1 else self._combined("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self if other == 1 else self._combined("Div", other)

    def reshape(self, *shape: int) -> "Tensor":
        return self.apply("Reshape", list(shape), shape=shape)

    def part(self, start: int, stop: int) -> "Tensor":
        """Of the last axis."""
        return self.apply("Slice", [start], [stop], [-1], shape=(*self.shape[:-1], stop - start))

    def split(self, *sizes: int) -> list["Tensor"]:
        return [self.part(stop - size, stop) for stop, size in zip(accumulate(sizes), sizes, strict=True)]

    def repeat(self, count: int, axis: int) -> "Tensor":
        """The whole tensor again and again along an axis."""
        shape = tuple(size * count if at == axis else size for at, size in enumerate(self.shape))
        return self.apply("Concat", *[self] * (count - 1), shape=shape, axis=axis)

    def take(self, rows: "Tensor") -> "Tensor":
        """The rows must exist."""
        return self.apply("Take", rows, shape=rows.shape + self.shape[1:])

    def sum(self, axis: int) -> "Tensor":
        return self.apply("ReduceSum", [axis], shape=self.shape[:axis] + self.shape[axis + 1 :], keepdims=0)

    def top(self, count: int) -> list["Tensor"]:
        """The largest numbers along the last axis, and their places."""
        return self.recording.add("TopK", [self, [count]], *[(*self.shape[:-1], count)] * 2)

    def clip(self, low: float | None, high: float | None) -> "Tensor":
        x = self if low is None else self.apply("Max", low)
        return x if high is None else x.apply("Min", high)


def sigmoid(x: Tensor) -> Tensor:
    return x.apply("Sigmoid")


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def gelu(x: Tensor) -> Tensor:
    return x.apply("Gelu")


def gelu_tanh(x: Tensor) -> Tensor:
    return x.apply("Gelu", approximate="tanh")


def softmax(x: Tensor) -> Tensor:
    return x.apply("Softmax")


def capped(x: Tensor, cap: float | None) -> Tensor:
    return (x / cap).apply("Tanh") * cap if cap else x


def normalized(
    x: Tensor, epsilon: float, gain: Tensor | None = None, bias: Tensor | None = None, centered: bool = False
) -> Tensor:
    """Along the last axis, by the root of the mean square."""
    return x.apply("Norm", gain, bias, epsilon=float(epsilon), centered=int(centered))
