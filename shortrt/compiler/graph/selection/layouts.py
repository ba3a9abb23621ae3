"""Keeping images channels-last between kernels.

A kernel for images stands between two transposes. The one after it is moved past every operator that does not care
where the channels are, until it cancels the one before the next kernel.
"""

from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, attributes, dims, dtype, is_tensor, kind, operands, rank
from shortrt.compiler.graph.inference import ELEMENTWISE
from shortrt.compiler.graph.operators.padding import pad
from shortrt.compiler.graph.operators.reductions import REDUCTIONS, reduce, reduced_axes
from shortrt.compiler.graph.operators.shaping import permutation, reshape, take_runs
from shortrt.compiler.graph.selection.fusion import is_elementwise


def channels_last(graph: Graph, value: Value) -> Value:
    return graph.add("Transpose", value, perm=[0, *range(2, rank(value)), 1])


def _places(count: int) -> list[int]:
    """Where each axis stands when the channels are last."""
    return [0, count - 1, *range(1, count - 1)]


def replace_by_last(graph: Graph, value: Value, last: Value) -> None:
    graph.replace(value, graph.add("Transpose", last, perm=_places(rank(value))))


def is_computed_last(value: Value | None) -> bool:
    source = None if value is None else value.producer()
    if value is None or source is None or kind(source) != "Transpose" or rank(value) < 3:
        return False
    return permutation(source) == _places(rank(value))


def follow(graph: Graph, node: Node) -> None:
    """Have an operator work channels-last if an input is computed so, and it can."""
    if not any(map(is_computed_last, node.inputs)) or not is_tensor(result := node.outputs[0]) or 0 in dims(result):
        return
    if kind(node) == "Transpose":
        graph.replace(result, graph.again(node, *node.inputs)[0])  # the two become one, or none
    elif rank(result) > 2 and (last := _with_channels_last(graph, node)) is not None:
        replace_by_last(graph, result, last)


def _with_channels_last(graph: Graph, node: Node) -> Value | None:
    name, x, (batch, channels, *image) = kind(node), operands(node)[0], dims(node.outputs[0])
    count, formulas, shape = 2 + len(image), node.meta.get("formulas", ()), (batch, *image, channels)

    def moved(values: list[sizes.Size]) -> list[sizes.Size]:
        return [values[0], *values[2:], values[1]]

    if name == f"{OWN}.Reshape":
        fits = is_computed_last(x) and dims(x)[:2] == (batch, channels)
        return reshape(graph, channels_last(graph, x), shape) if fits else None
    is_by_element = is_elementwise(node) or name in ELEMENTWISE
    if not is_by_element and (rank(x) != count or (name != "Concat" and not is_computed_last(x))):
        return None
    if name == f"{OWN}.Slice":
        runs = zip(moved(formulas[count:]), shape, strict=True)
        return take_runs(graph, channels_last(graph, x), {axis: (*run, 1) for axis, run in enumerate(runs)})
    if name == f"{OWN}.Pad":
        return pad(graph, channels_last(graph, x), moved(formulas[:count]), moved(formulas[count:]), operands(node)[1])
    if name == "GlobalAveragePool":
        return reduce(graph, "ReduceMean", channels_last(graph, x), tuple(range(1, count - 1)))
    if name in REDUCTIONS:
        return reduce(
            graph, name, channels_last(graph, x), tuple(sorted(_places(count)[at] for at in reduced_axes(node)))
        )
    if not is_by_element and name != "Concat":
        return None
    inputs = [
        value
        if value is None or (rank(value) < count and sizes.product(dims(value)) == 1)
        else channels_last(graph, reshape(graph, value, (1,) * (count - rank(value)) + dims(value)))
        for value in operands(node)
    ]
    if node.domain == OWN:
        return graph.own(node.op_type, inputs, (), dtype(node.outputs[0]), shape, **node.meta["details"])
    last: Value = graph.again(
        node, *inputs, axis=_places(count)[attributes(node)["axis"]] if name == "Concat" else None
    )[0]
    return last
