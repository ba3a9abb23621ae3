"""Types that a program stores and does not compute in: complex numbers, and floats and integers of few bits."""

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType, Node

from shortrt.compiler.graph.core import Graph, Result, attributes, constant, dims, dtype, operands
from shortrt.dtypes import BITS, kind


def _parts(graph: Graph, node: Node) -> Result:
    (z,) = operands(node)
    return [graph.own("Part", [z], dims(z), np.finfo(dtype(z)).dtype, dims(z), name=name) for name in ("re", "im")]


def _complex(graph: Graph, node: Node) -> Result:
    real, imag = operands(node)
    graph.require_equal(dims(real), dims(imag))
    return graph.own("Complex", [real, imag], dims(real), np.result_type(dtype(real), np.complex64), dims(real))


def _rewidth(graph: Graph, node: Node) -> Result:
    """Between float32 and an 8-bit float, or int32 and a 4-bit integer, which IREE's own Cast does not take."""
    (x,), target = operands(node), DataType(attributes(node)["to"]).numpy()
    if (array := constant(x)) is not None:
        return graph.constant(array.astype(target))
    if BITS[target] < BITS[dtype(x)]:
        name = "truncf" if kind(target) == "f" else "trunci"
    else:
        name = {"f": "extf", "i": "extsi", "u": "extui"}[kind(dtype(x))]
    return graph.own("Convert", [x], (), target, dims(x), name=name)


STORAGE: dict[str, Callable[[Graph, Node], Result]] = {"Complex": _complex, "Parts": _parts, "Rewidth": _rewidth}
