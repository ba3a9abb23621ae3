"""Refusing a model for all that its nodes and its interface show, before anything is converted."""

from onnx import ModelProto, TensorProto

from shortrt.compiler.failures import Refusal
from shortrt.compiler.frontends.onnx.reading import all_nodes
from shortrt.compiler.graph.operators.refusals import plain_refusals
from shortrt.errors import CompileError


def screen(model: ModelProto) -> None:
    opsets = {each.domain: each.version for each in model.opset_import}
    own = {(function.domain, function.name) for function in model.functions}
    refused = [
        (f"{node.op_type} {node.name or ''.join(node.output[:1])}", *problem)
        for node in all_nodes(model)
        if (node.domain, node.op_type) not in own
        for problem in plain_refusals(node, opsets)
    ]
    lines = [
        f"{value.name!r} is not a tensor of numbers, and a program takes and gives no other.\n"
        "Export the model with numbers there: token ids for text, and one tensor for each item of a sequence."
        for value in (*model.graph.input, *model.graph.output)
        if not value.type.HasField("tensor_type") or value.type.tensor_type.elem_type == TensorProto.STRING
    ]
    if refused or lines:
        raise CompileError("\n".join([*lines, str(Refusal(refused))]).strip())
