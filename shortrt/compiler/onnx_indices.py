"""IREE reads and writes wherever an index points. Keep indices in range, and give NaN for those that were not.

A bad token id therefore poisons its sequence. An error would have every call wait for the device.
"""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shortrt.compiler.onnx_graph import Dims, Graph, attributes, kind

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_INDEX, _BOOL = TensorProto.INT64, TensorProto.BOOL
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def guard_indices(graph: Graph) -> None:
    for node in graph.nodes:
        if kind(node) in _INDEXING and graph.constant(node.input[1]) is None:
            _guard(graph, node)


def _guard(graph: Graph, node: NodeProto) -> None:
    name, options, (data, indices, *updates), (result,) = node.op_type, attributes(node), node.input, node.output
    moved = updates[0] if updates else result  # the values that the indices place
    data_dims, index_dims, dims = graph.dims(data), graph.dims(indices), graph.dims(moved)
    if not data_dims or index_dims is None or dims is None:
        return
    axes: int | range
    if name.endswith("ND"):
        if not isinstance(depth := index_dims[-1], int):
            return
        axes = range(first := options.get("batch_dims", 0), first + depth)
        trailing = len(data_dims) - axes.stop
    else:
        axes = options["axis"] = options.get("axis", 0) % len(data_dims)
        trailing = len(data_dims) - axes - 1 if name == "Gather" else 0
    if graph.element_type(indices) != _INDEX:
        indices = graph.add("Cast", [indices], _INDEX, index_dims, to=_INDEX)
    low, high = _bounds(graph, data, data_dims, axes)
    safe = graph.add("Min", [graph.add("Max", [indices, low], _INDEX, index_dims), high], _INDEX, index_dims)
    element = graph.element_type(data)
    if element not in _FLOATS:
        graph.define(result, name, data, safe, *updates, **options)
        return
    valid = graph.add("Equal", [safe, indices], _BOOL, index_dims)
    if isinstance(axes, range):
        valid, index_dims = _all_of_last_axis(graph, valid, index_dims), index_dims[:-1]
    if trailing:
        added = graph.integers(range(len(index_dims), len(index_dims) + trailing))
        valid = graph.add("Unsqueeze", [valid, added], _BOOL, index_dims + (1,) * trailing)
    nan = graph.add_constant(np.array(np.nan, helper.tensor_dtype_to_np_dtype(element)))
    if updates:
        graph.define(result, name, data, safe, graph.add("Where", [valid, moved, nan], element, dims), **options)
    else:
        graph.define(result, "Where", valid, graph.add(name, [data, safe], element, dims, **options), nan)


def _bounds(graph: Graph, data: str, dims: Dims, axes: int | range) -> tuple[str, str]:
    """The lowest and the highest index: scalars for one axis, vectors for a range of them."""
    sizes = np.array(dims, object)[axes, ...]
    if all(isinstance(size, int) for size in sizes.flat):
        return graph.add_constant(np.array(-sizes, np.int64)), graph.add_constant(np.array(sizes - 1, np.int64))
    shape = graph.add("Shape", [data], _INDEX, (len(dims),))
    lengths = graph.add("Gather", [shape, graph.integers(axes)], _INDEX, sizes.shape)
    low = graph.add("Sub", [graph.integers(0), lengths], _INDEX, sizes.shape)
    return low, graph.add("Sub", [lengths, graph.integers(1)], _INDEX, sizes.shape)


def _all_of_last_axis(graph: Graph, flags: str, dims: Dims) -> str:
    numbers = graph.add("Cast", [flags], _INDEX, dims, to=_INDEX)
    count = graph.add("ReduceSum", [numbers, graph.integers([len(dims) - 1])], _INDEX, dims[:-1], keepdims=0)
    return graph.add("Equal", [count, graph.add_constant(np.array(dims[-1], np.int64))], _BOOL, dims[:-1])
