"""What cannot be compiled. All that a node shows by itself is found before any work is done."""

from collections.abc import Iterator

from onnx import AttributeProto, NodeProto, TensorProto
from onnx_ir import Node

from shortrt.compiler.graph.core import attributes, dtype, kind, operands, refusal
from shortrt.compiler.graph.operators.bodies import BODIES
from shortrt.compiler.graph.operators.functions import definition
from shortrt.compiler.graph.operators.table import is_handled

_CONVERTED = ("Scatter", "Upsample")  # by the upgrade of the opset
_WITHOUT = "Export the model without it."
_NO_TEXT = "A device holds only numbers: encode text as integers before the model, and decode labels after it."
_REMEDIES = {
    "com.microsoft.nchwc": "Save the model at ONNX Runtime's extended level of optimisation, or at none.",
    "com.microsoft": "Use the file as it was before ONNX Runtime optimised it.",
    "": "Export the model without it, and compute that step before or after the model.",
}
# Attributes that must be left out or zero, and the number of inputs and of results that are supported.
_LIMITS: dict[str, tuple[tuple[str, ...], int, int]] = {
    "com.microsoft.Attention": (("do_rotary", "past_present_share_buffer"), 6, 2),
    "com.microsoft.GroupQueryAttention": (
        ("smooth_softmax", "qk_output", "kv_cache_bit_width", "sliding_window_cache"),
        11,
        3,
    ),
    "com.microsoft.MatMulNBits": (("weight_prepacked",), 6, 1),
    "com.microsoft.MultiHeadAttention": ((), 8, 3),
    "com.microsoft.QAttention": (("do_rotary", "past_present_share_buffer"), 9, 2),
    "com.microsoft.RotaryEmbedding": (("is_packed_batching",), 4, 1),
}


def plain_refusals(node: NodeProto, opsets: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Each unsupported thing about a node, with a remedy."""
    name = f"{node.domain}.{node.op_type}".lstrip(".")
    options = {each.name: each for each in node.attribute}
    known = is_handled(name) or name in BODIES or name in _CONVERTED
    if not known and not definition(node.op_type, node.domain, opsets.get(node.domain, 0)):
        textual = any(word in name for word in ("String", "Regex", "Tokenizer", "Category", "Dict"))
        yield name, _NO_TEXT if textual else _REMEDIES.get(node.domain, _REMEDIES[""])
        return
    for key, each in options.items():
        lists_text = each.type == AttributeProto.STRINGS and key not in ("activations", "nodes_modes")
        if lists_text or TensorProto.STRING in (each.t.data_type, each.i if key == "to" else None):
            yield f"{name} with text in {key}", _NO_TEXT
    unset, inputs, outputs = _LIMITS.get(name, ((), len(node.input), len(node.output)))
    yield from (
        (f"{name} with {key}={options[key].i}", _WITHOUT) for key in unset if key in options and options[key].i > 0
    )
    if any(node.input[inputs:]) or any(node.output[outputs:]):
        yield f"{name} with more than {inputs} inputs or {outputs} results", _WITHOUT
    if name == "com.microsoft.MatMulNBits" and any(node.input[4:5]):
        yield f"{name} with g_idx", "Quantise the model without reordering."
    if name == "com.microsoft.GroupQueryAttention" and "causal" in options and not options["causal"].i:
        yield f"{name} with causal=0", _WITHOUT


def refuse_miscompiled(node: Node) -> None:
    """For what is left in the end, and IREE would compile without complaint to something else."""
    name, options = kind(node), attributes(node)
    if name in ("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "Optional", "shortrt.Sequence"):
        raise refusal(node, "whose result is used as a whole")
    if name == "ScatterElements" and options.get("reduction") == "mean" and dtype(operands(node)[0]).kind in "iu":
        raise refusal(node, "as a mean of integers")
    if name == "QuantizeLinear" and (options.get("block_size") or options.get("precision")):
        raise refusal(node, f"to {dtype(node.outputs[0]).name} in blocks, or with a precision of its own")
