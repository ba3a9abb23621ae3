"""What cannot be compiled. All that a node shows by itself is found before any work is done."""

from collections.abc import Iterator

from onnx import AttributeProto, NodeProto, TensorProto
from onnx_ir import Node

from shortrt.compiler.graph.core import kind, refusal
from shortrt.compiler.graph.operators.bodies import BODIES
from shortrt.compiler.graph.operators.functions import definition
from shortrt.compiler.graph.operators.microsoft.limits import unsupported_parts
from shortrt.compiler.graph.operators.table import CONTAINERS, is_handled

_CONVERTED = ("Scatter", "Upsample")  # by the upgrade of the opset
_WITHOUT = "Export the model without it."
_NO_TEXT = "A device holds only numbers: encode text as integers before the model, and decode labels after it."
_REMEDIES = {
    "com.microsoft.nchwc": "Save the model at ONNX Runtime's extended level of optimisation, or at none.",
    "com.microsoft": "Use the file as it was before ONNX Runtime optimised it.",
    "": "Export the model without it, and compute that step before or after the model.",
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
    if node.domain == "com.microsoft":
        for part in unsupported_parts(node):
            yield f"{name} with {part}", "Quantise the model without reordering." if "g_idx" in part else _WITHOUT


def refuse_leftovers(node: Node) -> None:
    """A sequence or an optional value exists only while the graph is rewritten."""
    if kind(node) in (*CONTAINERS, "shortrt.Sequence"):
        raise refusal(node, "whose result is used as a whole")
