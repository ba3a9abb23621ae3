"""Conditions on sizes as nodes that fail a call. PyTorch's ONNX exporter drops them.

Integers are computed on the host before any work is queued. What Python rounds is computed in float64, on the device.
"""

import ast
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from shortrt.compiler.contracts import DOMAIN
from shortrt.compiler.frontends.frameworks.pytorch.guards import unenforceable

_BOOL, _INTEGER, _FLOAT = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE
_COMPARISONS = ("Equal", "Unequal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_ROUNDINGS = ("Floor", "Ceil", "Trunc", "Round")
_FINEST = 1024  # the largest denominator of a constant whose products with sizes are exact

# By Python's operator or function: its name here, which is mostly ONNX's, and what it computes.
_OPERATORS: dict[object, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("Add", operator.add),
    ast.Sub: ("Sub", operator.sub),
    ast.Mult: ("Mul", operator.mul),
    ast.Div: ("Div", operator.truediv),
    ast.FloorDiv: ("FloorDiv", operator.floordiv),
    ast.Mod: ("Mod", operator.mod),
    ast.USub: ("Neg", operator.neg),
    ast.Eq: ("Equal", operator.eq),
    ast.NotEq: ("Unequal", operator.ne),
    ast.Lt: ("Less", operator.lt),
    ast.LtE: ("LessOrEqual", operator.le),
    ast.Gt: ("Greater", operator.gt),
    ast.GtE: ("GreaterOrEqual", operator.ge),
    ast.And: ("And", operator.and_),
    ast.Or: ("Or", operator.or_),
    ast.Not: ("Not", operator.not_),
    ast.IfExp: ("Where", lambda condition, then, otherwise: then if condition else otherwise),
    "abs": ("Abs", abs),
    "max": ("Max", max),
    "min": ("Min", min),
    "round": ("Round", round),
    "math.ceil": ("Ceil", math.ceil),
    "math.floor": ("Floor", math.floor),
    "math.trunc": ("Trunc", math.trunc),
    "torch.sym_float": ("Float", float),
    "torch._sym_sqrt": ("Sqrt", math.sqrt),
}
_FUNCTIONS = dict(_OPERATORS.values())

# A number, ("Axis", tensor, axis), or the name of an operator followed by its operands.
Term = Any


def _term(node: ast.expr) -> Term:
    """Raises a KeyError for anything but arithmetic on sizes."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(
            ast.Call(ast.Attribute(ast.Subscript(ast.Name("L"), ast.Constant(int(tensor))), "size")),
            ast.Constant(int(axis)),
        ):
            return "Axis", tensor, axis
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.BinOp(base, ast.Pow(), ast.Constant(0.5)):
            return "Sqrt", _term(base)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(count))) if 1 <= count <= 4:
            return functools.reduce(lambda a, b: ("Mul", a, b), [_term(base)] * count)
        case ast.Compare(left, [op], [right]) | ast.BinOp(left, op, right):
            return _OPERATORS[type(op)][0], _term(left), _term(right)
        case ast.BoolOp(op, operands):
            return functools.reduce(lambda a, b: (_OPERATORS[type(op)][0], a, b), map(_term, operands))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)][0], _term(operand)
        case ast.IfExp(condition, then, otherwise):
            return "Where", _term(condition), _term(then), _term(otherwise)
        case ast.Call(function, operands, []) if len(operands) == 1 or ast.unparse(function) in ("min", "max"):
            return _OPERATORS[ast.unparse(function)][0], *map(_term, operands)
    raise KeyError(node)


def _read(condition: str) -> Term:
    try:
        return _term(ast.parse(condition, mode="eval").body)
    except KeyError:
        raise unenforceable(condition) from None


def holds(condition: str, shapes: Sequence[Sequence[int]]) -> bool:
    def value(term: Term) -> Any:
        if not isinstance(term, tuple):
            return term
        return shapes[term[1]][term[2]] if term[0] == "Axis" else _FUNCTIONS[term[0]](*map(value, term[1:]))

    return bool(value(_read(condition)))


def _is_float(term: Term) -> bool:
    if not isinstance(term, tuple):
        return isinstance(term, float)
    is_whole = term[0] in (*_COMPARISONS, *_ROUNDINGS, "Axis")
    return term[0] in ("Div", "Float", "Sqrt") or (not is_whole and any(map(_is_float, term[1:])))


def _exact(term: Term) -> tuple[Term, int] | None:
    """A number that floats compute without rounding, as an integer over a power of two."""
    match term:
        case _ if not _is_float(term):
            return term, 1
        case float() if abs(term) < 2**31 and term.as_integer_ratio()[1] <= _FINEST:
            return term.as_integer_ratio()
        case ("Float", inner):
            return _exact(inner)
        case ("Mul", left, right) if (a := _exact(left)) and (b := _exact(right)):
            return ("Mul", a[0], b[0]), a[1] * b[1]
        case ("Add" | "Sub" as name, left, right) if (a := _exact(left)) and (b := _exact(right)):
            return (name, ("Mul", a[0], b[1]), ("Mul", b[0], a[1])), a[1] * b[1]
    return None


def _ratio(term: Term) -> tuple[Term, Term] | None:
    """A number over a positive one, if floats round it once at most. That takes it past no other such number."""
    match term:
        case ("Div", left, right) if (a := _exact(left)) and (b := _exact(right)):
            sign = "Where", ("Less", b[0], 0), -1, 1
            return ("Mul", ("Mul", a[0], b[1]), sign), ("Mul", ("Abs", b[0]), a[1])
    return _exact(term)


def _in_integers(term: Term) -> Term:
    """The same with as few floats as give exactly Python's result."""
    if not isinstance(term, tuple):
        return term
    name, *operands = term[0], *map(_in_integers, term[1:])
    ratios = [ratio for ratio in map(_ratio, operands) if ratio]
    if len(ratios) < len(operands) or not any(map(_is_float, operands)):
        return name, *operands
    if name in _COMPARISONS:
        (a, below_a), (b, below_b) = ratios
        return name, ("Mul", a, below_b), ("Mul", b, below_a)
    above, below = ratios[0]
    rounded = {
        "Floor": ("FloorDiv", above, below),
        "Ceil": ("FloorDiv", ("Add", above, ("Sub", below, 1)), below),
        "Trunc": ("TruncDiv", above, below),
    }
    return rounded.get(name, (name, *operands))


class _Writer:
    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self.nodes: list[ir.Node] = []
        self._known: dict[str, ir.Value] = {}
        self._inputs, self._names = inputs, (f"\1condition{n}" for n in itertools.count())

    def add(self, name: str, result: Any, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        value = ir.Value(name=next(self._names), type=ir.TensorType(result))
        self.nodes.append(ir.node(name, inputs, attributes, domain=domain, outputs=[value]))
        return value

    def cast(self, value: ir.Value, kind: ir.DataType) -> ir.Value:
        return value if value.dtype == kind else self.add("Cast", kind, value, to=int(kind))

    def value(self, term: Term) -> ir.Value:
        if (key := repr(term)) not in self._known:  # 1 and 1.0 are equal, but not alike
            self._known[key] = self._computed(term)
        return self._known[key]

    def _computed(self, term: Term) -> ir.Value:
        if not isinstance(term, tuple):
            number = ir.tensor(np.array(term, np.int64 if type(term) is int else type(term)))
            return self.add("Constant", number.dtype, value=number)
        name, *operands = term
        if name == "Axis":
            shape = self.add("Shape", _INTEGER, self._inputs[operands[0]])
            return self.add("Gather", _INTEGER, shape, self.value(operands[1]))
        if name == "Unequal":
            return self.value(("Not", ("Equal", *operands)))
        if name in ("And", "Or", "Not"):
            return self.add(name, _BOOL, *(self.cast(self.value(each), _BOOL) for each in operands))
        choice = [self.cast(self.value(operands.pop(0)), _BOOL)] if name == "Where" else []
        kind = _FLOAT if _is_float(term) or any(map(_is_float, operands)) else _INTEGER
        values = [self.cast(self.value(each), kind) for each in operands]
        if name == "Float" or (name in _ROUNDINGS and kind == _INTEGER):
            return values[0]
        if name in _ROUNDINGS:
            return self.cast(values[0] if name == "Trunc" else self.add(name, kind, *values), _INTEGER)
        if name in ("FloorDiv", "Mod") and kind == _FLOAT:
            raise KeyError(name)
        if name == "TruncDiv":
            return self.add("Div", kind, *values)
        if name == "FloorDiv":
            multiple = self.add("Sub", kind, values[0], self.add("Mod", kind, *values))
            return self.add("Div", kind, multiple, values[1])
        return self.add(name, _BOOL if name in _COMPARISONS else kind, *choice, *values)


def add_conditions(model: ir.Model, conditions: Iterable[str], names: Sequence[str]) -> None:
    """Each is enforced, or the model is refused. `names` are those of its inputs."""
    graph, writer = model.graph, _Writer(model.graph.inputs)
    for condition in dict.fromkeys(ast.unparse(ast.parse(each, mode="eval")) for each in conditions):
        text = re.sub(r"L\[(\d+)\]\.size\(\)", lambda found: f"{names[int(found[1])]}.shape", condition)
        try:
            truth = writer.cast(writer.value(_in_integers(_term(ast.parse(condition, mode="eval").body))), _BOOL)
        except (LookupError, OverflowError):
            raise unenforceable(text) from None
        writer.add("Assert", _BOOL, truth, domain=DOMAIN, message=f"the export's condition {text} does not hold")
    if writer.nodes:
        graph.insert_before(graph[0], writer.nodes)
        model.opset_imports[DOMAIN] = 1
