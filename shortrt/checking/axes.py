"""The dynamic axes of a model's inputs: their symbols, and the shapes that sizes for those give."""

import ast
import bisect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shortrt.compiler.frontends.sources import Port

Shape = tuple[int, ...]
Sizes = dict[str, int]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceiling": math.ceil,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}


class Axes:
    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports = ports
        self._formulas: dict[str, ast.expr] = {}
        self.places: dict[str, int] = {}  # for each symbol, the lowest axis that it is in
        # Of the inputs in which more than the batch is dynamic.
        self.ranks = {len(port.axes) for port in ports if any(isinstance(axis, str) for axis in port.axes[1:])}
        names = {axis for port in ports for axis in port.axes if isinstance(axis, str)}
        for at, axis in ((at, axis) for port in ports for at, axis in enumerate(port.axes) if isinstance(axis, str)):
            if formula := _formula(axis, names):
                self._formulas[axis] = formula
            for symbol in self._symbols(axis):
                self.places[symbol] = min(at, self.places.get(symbol, at))

    def shapes(self, sizes: Mapping[str, int]) -> list[Shape] | None:
        """Each input's shape, unless a formula has no size for these."""
        with suppress(ZeroDivisionError):
            shapes = [tuple(self._size(axis, sizes) for axis in port.axes) for port in self._ports]
            return shapes if all(size >= 0 for shape in shapes for size in shape) else None
        return None

    def of_example(self) -> Sizes | None:
        """The sizes that the example has, if there is one."""
        if not self._ports or any(port.example is None for port in self._ports):
            return None
        pairs = [pair for port in self._ports for pair in zip(port.axes, port.example.shape, strict=True)]
        sizes: Sizes = {}
        for axis, size in sorted(pairs, key=lambda pair: pair[0] in self._formulas):
            if isinstance(axis, str) and (unknown := [name for name in self._symbols(axis) if name not in sizes]):
                sizes |= dict.fromkeys(unknown[1:], 2)
                sizes[unknown[0]] = self._solve(axis, size, unknown[0], sizes)
        return sizes

    def total(self) -> tuple[str, list[str]] | None:
        """The length of a decoder's mask, which exporters name apart although it is that of the past and the new."""
        masks = [port for port in self._ports if "mask" in port.name.lower() and port.axes]
        others = {axis for port in self._ports if all(port is not mask for mask in masks) for axis in port.axes}
        parts = [symbol for symbol, place in self.places.items() if place and symbol in others]
        lengths = [str(mask.axes[-1]) for mask in masks if mask.axes[-1] in self.places.keys() - others]
        return (lengths[0], parts) if len(set(lengths)) == 1 and len(parts) == 2 else None

    def _symbols(self, axis: str) -> list[str]:
        return _names(self._formulas[axis]) if axis in self._formulas else [axis]

    def _size(self, axis: int | str, sizes: Mapping[str, int]) -> int:
        if isinstance(axis, int):
            return axis
        return int(_evaluate(self._formulas[axis], sizes)) if axis in self._formulas else sizes[axis]

    def _solve(self, axis: str, size: int, symbol: str, known: Sizes) -> int:
        return bisect.bisect_left(range(64 * size + 64), size, key=lambda n: self._size(axis, known | {symbol: n}))


def _formula(axis: str, others: set[str]) -> ast.expr | None:
    """A name such as `past + new` or `2*half` is a formula. One such as `batch-size` is only a name."""
    with suppress(SyntaxError, ValueError, KeyError, TypeError, ZeroDivisionError):
        formula = ast.parse(axis, mode="eval").body
        _evaluate(formula, dict.fromkeys(_names(formula), 1))
        has_number = any(isinstance(node, ast.Constant) for node in ast.walk(formula))
        if not isinstance(formula, ast.Name) and (has_number or others.intersection(_names(formula))):
            return formula
    return None


def _names(formula: ast.expr) -> list[str]:
    called = [node.func for node in ast.walk(formula) if isinstance(node, ast.Call)]
    return [node.id for node in ast.walk(formula) if isinstance(node, ast.Name) and node not in called]


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return sizes[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, sizes)
        case ast.BinOp(left=left, op=sign, right=right):
            return _OPERATORS[type(sign)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return _FUNCTIONS[name.lower()](*(_evaluate(each, sizes) for each in arguments))
    raise ValueError("not arithmetic")
