"""A case of the suite: a few nodes in ONNX's text, and the operands that they name."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from trials.comparing import Array

Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]


class Dynamic(int):
    """The size of an axis that the model leaves open. Axes of one size have one name."""


class Operand(NamedTuple):
    """An input of the model, or else its weights. The numbers are drawn only when the case is run."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    draw: Draw
    is_weight: bool = False


def floats(*shape: int, dtype: DTypeLike = np.float32) -> Operand:
    return Operand(shape, dtype, lambda random, shape: random.standard_normal(shape, np.float32))


def between(low: float, high: float, *shape: int, dtype: DTypeLike = np.float32) -> Operand:
    return Operand(shape, dtype, lambda random, shape: random.uniform(low, high, shape))


def integers(low: int, high: int, *shape: int, dtype: DTypeLike = np.int64) -> Operand:
    return Operand(shape, dtype, lambda random, shape: random.integers(low, high, shape))


def flags(*shape: int, share: float = 0.5) -> Operand:
    return Operand(shape, np.bool_, lambda random, shape: random.random(shape) < share)


def distinct(high: int, *shape: int, dtype: DTypeLike = np.int64) -> Operand:
    """Numbers below `high`, none of them twice."""
    return Operand(shape, dtype, lambda random, shape: random.choice(high, shape, replace=False))


def weights(*shape: int, dtype: DTypeLike = np.float32, scale: float = 0.05) -> Operand:
    return fixed(Operand(shape, dtype, lambda random, shape: scale * random.standard_normal(shape, np.float32)))


def fixed(operand: Operand) -> Operand:
    """The same numbers as a part of the model."""
    return operand._replace(is_weight=True)


class Case:
    """The model's results are `y`, and `z` if a node makes it.

    An operand that is no `Operand` is a small constant. Python's floats become float32, and its integers int64.
    The default opset is the last in which ONNX Runtime has its fast average pool.
    """

    def __init__(self, name: str, nodes: str, /, opset: int = 18, **operands: Any) -> None:
        self.name, self._nodes, self._opset, self._operands = name, nodes, opset, operands

    def feed(self) -> dict[str, Array]:
        return {name: self._drawn(name, operand) for name, operand in self._inputs()}

    def model(self) -> onnx.ModelProto:
        header = f'<ir_version: 10, opset_import: ["": {self._opset}]>'
        model = onnx.parser.parse_model(f"{header} main () => () {{ {self._nodes} }}")
        graph, inputs = model.graph, dict(self._inputs())
        for name, operand in self._operands.items():
            if name in inputs:
                element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype))
                shape = [f"n{size}" if isinstance(size, Dynamic) else size for size in operand.shape]
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
            else:
                array = self._drawn(name, operand) if isinstance(operand, Operand) else _constant(operand)
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        made = {name for node in graph.node for name in node.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("y", "z") if name in made)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)

    def _inputs(self) -> Iterator[tuple[str, Operand]]:
        return ((name, x) for name, x in self._operands.items() if isinstance(x, Operand) and not x.is_weight)

    def _drawn(self, name: str, operand: Operand) -> Array:
        random = np.random.default_rng(zlib.crc32(f"{self.name} {name}".encode()))
        return np.asarray(operand.draw(random, operand.shape), operand.dtype)


def _constant(value: Any) -> Array:
    array = np.asarray(value)
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if array.dtype == np.float64 and not is_numpy else array
