"""What many rewrites need: positions, moved axes, unchecked gathers, and calls of kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import Choice, Graph, constant, dims, dtype, label, rank
from shortrt.compiler.graph.operators.primitives import looked_up, scattered
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.sizes import Size
from shortrt.dtypes import FROM_MLIR, TO_MLIR, Array, DType
from shortrt.kernels.language.kernel import Kernel, Tensor


def number(graph: Graph, size: Size, element: DType | type = np.int64) -> Value:
    return graph.cast(graph.integers(size), element)


def full(graph: Graph, shape: Sequence[Size], filler: float, element: DType | type) -> Value:
    return expand(graph, graph.constant(filler, element), shape)


def empty(graph: Graph, shape: Sequence[Size], element: DType | type = np.int64) -> Value:
    return graph.own("Empty", [], shape, np.dtype(element), shape)


def arange(graph: Graph, count: Size, element: DType | type = np.int64, ones: int = 0) -> Value:
    """The numbers below `count` along the first axis, which `ones` axes of one element follow."""
    numbers = graph.add("Range", graph.integers(0), graph.integers(count), 1)
    return reshape(graph, graph.cast(numbers, element), [count] + [1] * ones)


def move_axis(graph: Graph, x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(rank(x)) if axis != source % rank(x)]
    order.insert(target % rank(x), source % rank(x))
    return graph.add("Transpose", x, perm=order)


def new_axis(graph: Graph, x: Value, axis: int) -> Value:
    return graph.add("Unsqueeze", x, [axis])


def pick(graph: Graph, x: Value, axis: int, place: Size) -> Value:
    """One place of an axis, which is dropped."""
    axis %= rank(x)
    return reshape(graph, take_runs(graph, x, {axis: (place, 1, 1)}), dims(x)[:axis] + dims(x)[axis + 1 :])


def flip(graph: Graph, x: Value, *axes: int) -> Value:
    return take_runs(graph, x, {axis: (dims(x)[axis] - 1, dims(x)[axis], -1) for axis in axes})


def take(graph: Graph, x: Value, indices: Value, axis: int = 0) -> Value:
    """A gather whose indices are known to lie on the axis."""
    axis %= rank(x)
    if constant(indices) is not None and constant(x) is not None:
        return graph.add("Gather", x, indices, axis=axis)
    return looked_up(graph, x, *spread(graph, x, indices, axis))


def spread(graph: Graph, x: Value, indices: Value, axis: int) -> tuple[list[Size], list[int | Value]]:
    """The shape and the places of a gather whose indices stand in for one axis."""
    shape, after = [*dims(x)[:axis], *dims(indices), *dims(x)[axis + 1 :]], rank(x) - 1 - axis
    table = reshape(graph, indices, [*[1] * axis, *dims(indices), *[1] * after])
    return shape, [*range(axis), table, *range(len(shape) - after, len(shape))]


def along(x: Value, indices: Value, axis: int) -> list[int | Value]:
    """The places of a gather or a scatter that has an index along one axis for each element."""
    return [indices if each == axis % rank(x) else each for each in range(rank(x))]


def take_along(graph: Graph, x: Value, indices: Value, axis: int) -> Value:
    """A GatherElements whose indices are known to lie on the axis."""
    return looked_up(graph, x, dims(indices), along(x, indices, axis))


def put_along(graph: Graph, x: Value, indices: Value, updates: Value, axis: int = 0) -> Value:
    """A ScatterElements whose indices are known to lie on the axis. Of two that are equal, either may win."""
    return scattered(graph, x, updates, along(x, indices, axis), is_unique=graph.is_gpu)


def indexed(graph: Graph, x: Value, shape: Sequence[Size], places: Callable[..., Sequence[Size]]) -> Value:
    """A tensor whose element at some indices is that of `x` at `places(*indices)`, which must lie within it."""
    indices = tuple(sizes.symbol() for _ in shape)
    return graph.own("Remap", [x], [*shape, *places(*indices)], dtype(x), shape, indices=indices)


def bitcast(graph: Graph, x: Value, element: DType | type) -> Value:
    if (array := constant(x)) is not None:
        return graph.constant(array.view(element))
    if np.bool_ in (dtype(x), element):
        return graph.cast(graph.cast(x, np.uint8), element)
    return graph.own("Bitcast", [x], (), np.dtype(element), dims(x))


def as_operand(name: str, value: Value) -> Tensor:
    return Tensor(name, sizes.where_fixed(dims(value)), "u8" if dtype(value) == np.uint8 else TO_MLIR[dtype(value)])


def result_of(
    graph: Graph, kernel: Kernel, given: Sequence[str | Array], values: dict[str, Value], shape: Sequence[Size]
) -> Value:
    """The first result of a kernel, which knows its operands by their names in `values`."""
    return results_of(graph, kernel, given, values, [shape])[0]


def results_of(
    graph: Graph,
    kernel: Kernel,
    given: Sequence[str | Array],
    values: dict[str, Value],
    shapes: Sequence[Sequence[Size]],
) -> list[Value]:
    """As many as there are shapes. Any others are its working memory."""
    inputs = [values[x] if isinstance(x, str) else graph.constant(x) for x in given]
    elements = [FROM_MLIR[result.element.replace("u", "ui")] for result in kernel.results]
    return graph.own_many("Kernel", inputs, (), list(zip(elements, shapes, strict=False)), kernel=kernel)


def run_kernel(
    graph: Graph,
    write: Callable[..., Kernel],
    shape: Sequence[Size],
    *given: Any,
    why: str = "it takes steps that depend on one another",
) -> Value:
    """The first result of the kernel `write(machine, *given)`, with each value among those as a tensor."""
    values = {str(at): x for at, x in enumerate(given) if isinstance(x, Value)}
    arguments = [as_operand(str(at), x) if isinstance(x, Value) else x for at, x in enumerate(given)]
    kernel = write(graph.machine, *arguments)
    graph.choices[label(graph.cursor)] = Choice([kernel.name], why)
    return result_of(graph, kernel, kernel.operands, values, shape)
