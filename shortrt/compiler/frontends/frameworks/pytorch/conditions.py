"""What an export assumed of the sizes, as nodes that fail a call. PyTorch's ONNX exporter drops it."""

import ast
import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from shortrt.compiler.contracts import DOMAIN
from shortrt.compiler.frontends.frameworks.pytorch.interface import Interface

_OPERATORS: dict[object, str] = {
    ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.FloorDiv: "Div", ast.Mod: "Mod", ast.USub: "Neg",
    ast.Eq: "Equal", ast.Lt: "Less", ast.LtE: "LessOrEqual", ast.Gt: "Greater", ast.GtE: "GreaterOrEqual",
    ast.And: "And", ast.Or: "Or", ast.Not: "Not", "min": "Min", "max": "Max",
}  # fmt: skip


def add_conditions(model: ir.Model, interface: Interface) -> None:
    """Conditions on anything but sizes, such as strides, do not matter to a program and are left out."""
    graph, names, nodes = model.graph, (f"\1condition{n}" for n in itertools.count()), list[ir.Node]()

    def add(operator: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        nodes.append(ir.node(operator, inputs, attributes, domain=domain, outputs=[ir.Value(name=next(names))]))
        return nodes[-1].outputs[0]

    def number(value: int) -> ir.Value:
        return add("Constant", value=ir.tensor(np.array(value, np.int64)))

    def place(path: ast.expr) -> Any:
        if not isinstance(path, ast.Subscript):
            return interface.places if isinstance(path, ast.Name) else getattr(place(path.value), path.attr)  # type: ignore[attr-defined]
        key = ast.literal_eval(path.slice)
        return key if isinstance(path.value, ast.Name) and isinstance(key, int) else place(path.value)[key]

    def value(node: ast.expr) -> ir.Value:
        match node:
            case ast.Constant(int(whole)):
                return number(whole)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                spelled[ast.unparse(node)] = f"{interface.inputs[place(tensor)]}.shape[{axis}]"
                return add("Gather", add("Shape", graph.inputs[place(tensor)]), number(axis))
            case ast.Compare(left, [ast.NotEq()], [right]):
                return add("Not", add("Equal", value(left), value(right)))
            case ast.BinOp(left, ast.FloorDiv(), right):
                a, b = value(left), value(right)
                return add("Div", add("Sub", a, add("Mod", a, b)), b)
            case ast.Compare(left, [op], [right]) | ast.BinOp(left, op, right) | ast.BoolOp(op, [left, right]):
                return add(_OPERATORS[type(op)], value(left), value(right))
            case ast.UnaryOp(op, operand):
                return add(_OPERATORS[type(op)], value(operand))
            case ast.Call(ast.Name(name), operands):
                return add(_OPERATORS[name], *map(value, operands))
        raise KeyError(node)

    checks: list[ir.Node] = []
    for condition in interface.conditions:
        spelled: dict[str, str] = {}
        try:
            holds = value(parsed := ast.parse(condition, mode="eval").body)
        except (KeyError, IndexError, AttributeError, TypeError, ValueError, SyntaxError):
            nodes.clear()
            continue
        text = ast.unparse(parsed)
        for old, new in spelled.items():
            text = text.replace(old, new)
        add("Assert", holds, domain=DOMAIN, message=f"the export's condition {text} does not hold")
        checks += nodes
        nodes.clear()
    if checks:
        graph.insert_before(graph[0], checks)
        model.opset_imports[DOMAIN] = 1
