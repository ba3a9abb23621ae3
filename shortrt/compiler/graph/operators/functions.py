"""Operators that ONNX itself defines in terms of others."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, NodeProto, helper
from onnx_ir import Node

from shortrt.compiler.graph.core import Graph, Result, refusal
from shortrt.compiler.graph.operators.bodies import inline


def definition(operator: str, domain: str, opset: int) -> tuple[onnx.defs.OpSchema, int] | None:
    """An operator's schema and the version of its function, if it has one."""
    if not onnx.defs.has(operator, opset, domain):
        return None
    schema = onnx.defs.get_schema(operator, opset, domain)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    return (schema, max((each for each in versions if each <= opset), default=min(versions))) if versions else None


def expand_function(graph: Graph, node: Node) -> Result:
    if (found := definition(node.op_type, node.domain, graph.model.opset_imports.get(node.domain, 0))) is None:
        raise refusal(node, "")
    (schema, version), call = found, ir.serde.serialize_node(node)
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [ir.serde.serialize_value(x).type if x else onnx.TypeProto() for x in node.inputs]
        arguments = call.SerializeToString(), [each.SerializeToString() for each in types]
        text = schema.get_context_dependent_function_with_opset_version(version, *arguments)  # type: ignore[attr-defined]
    if not (function := FunctionProto.FromString(text)).node:
        raise refusal(node, "with these attributes and types")
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    _bind(function.node, defaults | {each.name: each for each in call.attribute})
    wanted = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (function.input, wanted))
    body = ir.serde.deserialize_graph(helper.make_graph(function.node, "function", inputs, outputs))
    results = iter(inline(graph, body, [*node.inputs, *[None] * (len(body.inputs) - len(node.inputs))], adopt=True))
    return [next(results) if value.name else None for value in node.outputs]


def _bind(nodes: Iterable[NodeProto], given: dict[str, AttributeProto]) -> None:
    """Fill in the attributes that refer to the call's."""
    for node in nodes:
        for at, attribute in reversed(list(enumerate(node.attribute))):
            _bind(attribute.g.node, given)
            if (name := attribute.name) and attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[at]
