"""What an export assumed of its inputs' sizes, as Python in which `L[2].size()[0]` is an axis of the third tensor."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from shortrt.errors import CompileError

_LAYOUT = ("stride", "storage_offset", "IsNonOverlappingAndDenseIndicator")


def unenforceable(condition: object) -> CompileError:
    return CompileError(
        f"The export holds only if {condition!s:.200}, which a program cannot test.\n"
        "Leave the axes that it concerns out of dynamic_shapes."
    )


class Symbols(PythonPrinter):  # type: ignore[misc]
    """Spells PyTorch's formulas in terms of the axes of some fake tensors."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self._tensors = tensors
        dynamic = [
            (f"L[{at}].size()[{axis}]", size)
            for at, tensor in enumerate(tensors)
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        ]
        self.axes = {text: size.node.expr for text, size in dynamic}
        self.environment: Any = dynamic[0][1].node.shape_env if dynamic else None
        self.spelled: dict[Any, str] = {}
        for text, formula in sorted(self.axes.items(), key=lambda pair: not pair[1].is_Symbol):
            offset, rest = formula.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol:  # with 2 * Dim("half"), no axis is the symbol itself
                shifted = f"({text} - {offset})" if offset else text
                self.spelled.setdefault(symbol, shifted if factor == 1 else f"({shifted} // {factor})")

    def _print_Symbol(self, symbol: Any) -> str:
        return self.spelled[symbol]

    def text(self, formula: Any) -> str:
        try:
            return str(self.doprint(formula))
        except (KeyError, NotImplementedError):
            raise unenforceable(formula) from None

    def relations(self) -> Iterator[str]:
        """Between axes that have a symbol in common."""
        for text, formula in self.axes.items():
            if (other := self.text(formula)) != text:
                yield f"{text} == {other}"

    def ranges(self, limits: Mapping[Any, Any]) -> Iterator[str]:
        """A least size of 2 is only how PyTorch traces. Whether less will do is found out by trying."""
        for symbol, text in self.spelled.items():
            if symbol in limits and limits[symbol].lower > 2:
                yield f"{text} >= {limits[symbol].lower}"
            elif symbol not in self.axes.values():
                yield f"{text} >= 0"
            if symbol in limits and limits[symbol].upper < 2**62:
                yield f"{text} <= {limits[symbol].upper}"

    def guards(self) -> Iterator[str]:
        """Those so far. Each further trace of the graph, as in a decomposition, may add some."""
        numbers = [n for tensor in self._tensors for n in (*tensor.stride(), tensor.storage_offset())]
        in_layouts = {each for n in numbers if isinstance(n, torch.SymInt) for each in n.node.expr.free_symbols}
        for guard in self.environment.guards if self.environment else ():
            formula = self.environment.replace(guard.expr)
            if formula is not sympy.true and not formula.free_symbols & (in_layouts - self.spelled.keys()):
                yield from () if _is_about_layout(text := self.text(formula)) else [text]


def _is_about_layout(condition: str) -> bool:
    """A program takes the values of its arguments, however those lay in memory."""
    names = (getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(_parsed(condition)))
    return any(name in _LAYOUT for name in names)


def _parsed(condition: str) -> ast.expr:
    try:
        return ast.parse(condition, mode="eval").body
    except (SyntaxError, ValueError, TypeError):
        raise unenforceable(condition) from None


def saved_guards(guards: Sequence[str], arguments: Mapping[str, Any]) -> Iterator[str]:
    """A file has only their text, with paths into the `arguments`, which hold each tensor's number in its place."""

    def place(path: ast.expr) -> Any:
        match path:
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                return arguments[name]
            case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant(str(name))), ast.Constant(key)) if (
                name not in arguments
            ):  # one of *args or of **kwargs
                return arguments[f"{name}_{key}" if isinstance(key, int) else str(key)]
            case ast.Subscript(parent, key):
                return place(parent)[ast.literal_eval(key)]
            case ast.Attribute(parent, field) if not field.startswith("_"):
                return getattr(place(parent), field)
        raise KeyError(path)

    class Numbered(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            return _parsed(f"L[{int(place(node.value))}].size") if node.attr == "size" else node

    for guard in guards:
        try:
            yield from () if _is_about_layout(guard) else [ast.unparse(Numbered().visit(_parsed(guard)))]
        except (LookupError, AttributeError, TypeError, ValueError):
            raise unenforceable(guard) from None
