"""What each source node computes and moves, for a profile. Sizes are formulas over the axes of the inputs."""

from typing import Any

from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Graph, attributes, dims, dtype, is_tensor, kind, label

# A number, None if it depends on values, ["axis", input, axis], or an operation's name followed by its operands.
Formula = Any


def costs(graph: Graph) -> dict[str, dict[str, Formula]]:
    """By source node: its result's `shape`, its `flops`, and the bytes that it `reads` and `writes`."""
    found: dict[str, dict[str, Any]] = {}
    for node in graph.nodes():
        if (
            kind(node) in (f"{OWN}.Require", f"{OWN}.Results")
            or not node.outputs
            or not is_tensor(result := node.outputs[0])
        ):
            continue
        own = found.setdefault(label(node), {"flops": 0, "reads": 0})
        read = node.inputs[: len(node.inputs) - len(node.meta.get("symbols", ()))]
        outside = [
            x for x in read if x and is_tensor(x) and not ((source := x.producer()) and label(source) == label(node))
        ]
        # A lookup reads only the rows that it gives.
        reads = _nbytes(result) if kind(node) in ("Gather", f"{OWN}.Take") else sum(map(_nbytes, outside))
        own |= {"shape": dims(result), "writes": _nbytes(result), "reads": own["reads"] + reads}
        own["flops"] += _flops(node)
    return {name: {key: spelled(graph, size) for key, size in own.items()} for name, own in found.items()}


def spelled(graph: Graph, size: Any) -> Formula:
    """A size, or a tuple of them."""
    if isinstance(size, tuple):
        return [spelled(graph, each) for each in size]
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        origin, inputs = graph.origins.get(size), graph.model.graph.inputs
        known = origin and not origin.is_element and origin.value in inputs
        return ["axis", inputs.index(origin.value), origin.position] if origin and known else None
    return [type(size).__name__, *spelled(graph, size.args)]


def _nbytes(value: Value) -> Any:
    return sizes.product(dims(value)) * dtype(value).itemsize


def _flops(node: Node) -> Any:
    given: list[Any] = list(node.inputs)
    if kind(node) in ("MatMul", "MatMulInteger", "Gemm"):
        terms = dims(given[0])[0 if attributes(node).get("transA") else -1]
    elif kind(node) in ("Conv", "ConvInteger"):
        terms = sizes.product(dims(given[1])[1:])
    else:
        return 0
    return 2 * terms * sizes.product(dims(node.outputs[0]))
