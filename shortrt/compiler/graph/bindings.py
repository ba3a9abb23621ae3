"""A dispatch takes at most 32 buffers, and IREE fuses more than that, into a program that fails when it is loaded."""

from onnx_ir import Value

from shortrt.compiler.graph.core import OWN, Graph, bodies, is_tensor, kind, only_user, operands, scalar
from shortrt.compiler.graph.operators.tensors import computed_apart

_MOST_LEAVES = 12  # of one operand. Two such, and several results, still fit.
_NEVER_FUSED = ("Concat", f"{OWN}.Barrier", f"{OWN}.Kernel", f"{OWN}.Results")


def limit_bindings(graph: Graph) -> None:
    """Cut each tree of operators, wherever it has come to read many tensors."""
    leaves: dict[Value, set[Value]] = {}
    for node in graph.nodes():
        if kind(node) in _NEVER_FUSED or bodies(node):
            continue
        read: set[Value] = set()
        for at, x in enumerate(operands(node)):
            if is_tensor(x) and scalar(x) is None:
                if len(leaves.get(x, ())) > _MOST_LEAVES:
                    node.replace_input_with(at, x := computed_apart(graph, x))
                read |= leaves.get(x, {x})
        leaves.update((value, read) for value in node.outputs if only_user(value))
