"""Operators that IREE compiles without complaint to something else."""

from typing import Any

from onnx import NodeProto

from shortrt.compiler.onnx_graph import Graph, attributes, kind
from shortrt.errors import CompileError


def refuse_miscompiled(graph: Graph) -> None:
    for node in graph.nodes:
        if case := _miscompiled(graph, node):
            raise CompileError(
                f"IREE computes wrong values for {node.op_type} {case}, which gives {node.output[0]!r}.\n"
                "Export the model without it."
            )


def _miscompiled(graph: Graph, node: NodeProto) -> str | None:
    name, options = kind(node), attributes(node)
    if name.startswith("Reduce") and any(node.input[1:]) and graph.follows_input_values(node.input[1]):
        fixed = all(isinstance(size, int) for size in graph.dims(node.output[0]) or ())
        return None if fixed else "whose axes are known only at run time"
    if name == "SpaceToDepth" and options.get("mode") == b"CRD":
        return "in the mode CRD"
    if name == "QLinearMatMul" and len(graph.dims(node.input[3]) or ()) > 2:
        return "of a stack of matrices"
    if name == "SoftmaxCrossEntropyLoss" and any(node.input[2:]) and options.get("reduction", b"mean") == b"mean":
        return "as a weighted mean"
    if name in ("LSTM", "GRU", "RNN"):
        return _ignored_in_recurrence(graph, node, options)
    return None


def _ignored_in_recurrence(graph: Graph, node: NodeProto, options: dict[str, Any]) -> str | None:
    """IREE drops these without a word, which is right only where they have no effect."""
    if any(node.input[4:5]):
        lengths, dims = graph.constant(node.input[4]), graph.dims(node.input[0])
        steps = dims[options.get("layout", 0)] if dims else None
        if lengths is None or any(length != steps for length in lengths.tolist()):
            return "with sequence_lens that may be short of the whole sequence"
    if any(node.input[7:]) and ((peepholes := graph.constant(node.input[7])) is None or peepholes.any()):
        return "with peepholes"
    return "with clip" if "clip" in options else None
