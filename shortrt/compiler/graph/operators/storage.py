"""Types that a program stores and does not compute in: complex numbers, and floats and integers of few bits."""

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType, Node, Value

from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands, rank
from shortrt.compiler.graph.operators.tensors import new_axis, pick
from shortrt.compiler.graph.sizes import Dims
from shortrt.dtypes import DType


def _viewed(graph: Graph, x: Value, element: DType, shape: Dims) -> Value:
    if (array := constant(x)) is not None:
        return graph.constant(np.ascontiguousarray(array).reshape(-1).view(element).reshape(shape))
    return graph.own("View", [x], (), element, shape)


def _parts(graph: Graph, node: Node) -> Result:
    (z,) = operands(node)
    both = _viewed(graph, z, np.finfo(dtype(z)).dtype, (*dims(z), 2))
    return [pick(graph, both, -1, at) for at in (0, 1)]


def _complex(graph: Graph, node: Node) -> Result:
    real, imag = operands(node)
    both = graph.add("Concat", *(new_axis(graph, part, rank(real)) for part in (real, imag)), axis=-1)
    return _viewed(graph, both, np.result_type(dtype(real), np.complex64), dims(real))


def _rewidth(graph: Graph, node: Node) -> Result:
    """Between float32 and an 8-bit float, or int32 and a 4-bit integer, as NumPy casts and ONNX does not."""
    (x,), target = operands(node), DataType(attributes(node)["to"]).numpy()
    if (array := constant(x)) is not None:
        return graph.constant(array.astype(target))
    return graph.own("Convert", [x], (), target, dims(x))


STORAGE: dict[str, Callable[[Graph, Node], Result]] = {"Complex": _complex, "Parts": _parts, "Rewidth": _rewidth}
