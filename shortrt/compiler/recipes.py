"""Recipes: the graph rewrites and compiler flags that make a program fast on a target."""

from dataclasses import dataclass
from typing import Literal, Protocol

Kind = Literal["onnx", "mlir"]


class HasBackend(Protocol):
    @property
    def backend(self) -> str: ...


@dataclass(frozen=True)
class Recipe:
    """One way to compile. `rewrites` names the graph rewrites applied to an ONNX model, in order."""

    name: str
    flags: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()


PLAIN = Recipe("plain")


def default_recipes(target: HasBackend, kind: Kind) -> list[Recipe]:
    """The recipes to try in order until one compiles. The last is always the plain one."""
    if kind == "onnx":
        return [Recipe("simplified", rewrites=("simplify",)), PLAIN]
    return [PLAIN]


def candidates(target: HasBackend, kind: Kind) -> list[Recipe]:
    """The recipes that tuning tries, most promising first."""
    return default_recipes(target, kind)
