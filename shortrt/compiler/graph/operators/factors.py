"""The factors of a product that is made of primitives, and their sum."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, dims, dtype, kind, operands, rank
from shortrt.compiler.graph.operators.primitives import combined
from shortrt.compiler.graph.operators.reductions import is_narrow, wide
from shortrt.kernels.gpu.products import SHORTEST, TYPES


def rounded(graph: Graph, x: Value) -> Value:
    """A factor of float32 as bf16, if the user allows that and a GPU has matrix instructions for it.

    One that had 16 bits goes back to those on a GPU, whose matrix instructions take them as they are.
    """
    source = x.producer()
    before: Value = operands(source)[0] if source and kind(source) in ("Cast", f"{OWN}.Convert") else x
    if graph.workgroups and dtype(x) == np.float32 and is_narrow(before):
        return before
    matrix = graph.workgroups and graph.workgroups.matrix
    gains = graph.device.rounds and matrix and matrix.bfloat16 and dtype(x) == np.float32
    return graph.cast(x, ml_dtypes.bfloat16) if gains else x


def widened(graph: Graph, x: Value) -> Value:
    """A factor of 16 bits as float32. Unlike a Cast, a Convert leaves a constant in 16 bits, for a GPU to read."""
    if not is_narrow(x):
        return x
    return graph.own("Convert", [x], (), np.dtype(np.float32), dims(x)) if graph.workgroups else wide(graph, x)


def wide_product(graph: Graph, a: Value, b: Value) -> Value:
    """A MatMul within an operator. Sums of 16-bit factors stay float32, in which what follows cannot overflow."""
    return graph.add("MatMul", widened(graph, a), widened(graph, b))


def sum_of_products(graph: Graph, a: Value, b: Value, axes: Sequence[int]) -> Value:
    """Over some axes of two factors that broadcast."""
    terms = widened(graph, a) * widened(graph, b)
    shape = dims(terms)

    def length_lacking_in(x: Value) -> int:
        own = (1,) * (len(shape) - rank(x)) + dims(x)
        return sizes.likely(sizes.product(whole for whole, size in zip(shape, own, strict=True) if size == 1))

    lengths = length_lacking_in(a), length_lacking_in(b), sizes.likely(sizes.product(shape[axis] for axis in axes))
    is_tiled = graph.workgroups is not None and min(lengths) >= SHORTEST and dtype(terms).name in TYPES
    return combined(graph, "Add", terms, axes, is_tiled)
