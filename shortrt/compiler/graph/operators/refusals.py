"""Operators that IREE compiles without complaint to something else, and that have no repair."""

from typing import Any

from onnx_ir import Node

from shortrt.compiler.graph.core import attributes, constant, dims, dtype, kind, operands, rank, refusal


def refuse_miscompiled(node: Node) -> None:
    if case := _miscompiled(node):
        raise refusal(node, case)


def _miscompiled(node: Node) -> str | None:
    name, options, inputs = kind(node), attributes(node), operands(node, 8)
    if name == "SplitToSequence":
        return "whose parts are not taken one by one"
    if name == "QLinearMatMul" and rank(inputs[3]) > 2:
        return "of a stack of matrices"
    if name == "SoftmaxCrossEntropyLoss" and inputs[2] and options.get("reduction", "mean") == "mean":
        return "as a weighted mean"
    if name == "ScatterElements" and options.get("reduction") == "mean" and dtype(inputs[0]).kind in "iu":
        return "as a mean of integers"
    if name in ("DequantizeLinear", "QuantizeLinear") and options.get("block_size"):
        return "in blocks"
    if name == "QuantizeLinear" and options.get("precision", 0) not in (0, inputs[1].dtype):
        return "with a precision of its own"
    if name in ("LSTM", "GRU", "RNN"):
        return _ignored_in_recurrence(inputs, options)
    return None


def _ignored_in_recurrence(inputs: list[Any], options: dict[str, Any]) -> str | None:
    """IREE drops these without a word, which is right only where they have no effect."""
    if inputs[4] is not None:
        lengths, steps = constant(inputs[4]), dims(inputs[0])[options.get("layout", 0)]
        if lengths is None or any(length != steps for length in lengths.tolist()):
            return "with sequence_lens that may be short of the whole sequence"
    if inputs[7] is not None and ((peepholes := constant(inputs[7])) is None or peepholes.any()):
        return "with peepholes"
    return "with clip" if "clip" in options else None
