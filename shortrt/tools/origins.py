"""A compiled model's dispatches in the terms of its source: which nodes each computes, their shapes and their work."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shortrt.formats.mapping import map_file
from shortrt.formats.vmfb.module import read_info

_OPERATIONS: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": pow,
    "Quotient": lambda a, b: int(a / (b or 1)),
    "Remainder": lambda a, b: int(math.fmod(a, b or 1)),
    "Least": min,
    "Greatest": max,
    "Less": lambda a, b: int(a < b),
    "Equal": lambda a, b: int(a == b),
    "Broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
    "Select": lambda condition, a, b: a if condition else b,
}


class Placed(NamedTuple):
    """What the launches of one dispatch do in a call. A figure is None where it is not known."""

    nodes: list[list[str]]  # for each place in the model that uses it, with its products first
    shape: list[int | None] | None  # of the first one's result
    flops: int | None
    nbytes: int | None


def read_origins(path: Path) -> dict[str, Any]:
    """Empty for a program that was not compiled from a model."""
    texts = (each.reflection.get("shortrt.origins") for each in read_info(map_file(path), str(path)).functions)
    return dict(json.loads(next(filter(None, texts), "{}")))


def place(origins: dict[str, Any], name: str, shapes: Sequence[Sequence[int]]) -> Placed:
    """For the dispatch of this name, in a call with inputs of these shapes."""

    def value(formula: Any) -> Any:
        if not isinstance(formula, list):
            return formula
        if formula[0] == "axis":
            return shapes[formula[1]][formula[2]] if formula[1] < len(shapes) else None
        operands = list(map(value, formula[1:]))
        return None if None in operands or formula[0] not in _OPERATIONS else _OPERATIONS[formula[0]](*operands)

    def total(formulas: list[Any]) -> int | None:
        return value(["Add", *formulas]) or None

    costs = origins.get("costs", {})
    uses = [each for each in origins.get("dispatches", ()) if each["name"] == name]
    flops = total([costs[node]["flops"] for each in uses for node in each.get("products", ()) if node in costs])
    nbytes = total([each.get("nbytes") for each in uses])
    shapes_in_first = [costs[node]["shape"] for each in uses[:1] for node in each["nodes"] if node in costs]
    shape = list(map(value, shapes_in_first[-1])) if shapes_in_first else None
    nodes = [list(dict.fromkeys([*each.get("products", ()), *each["nodes"]])) for each in uses]
    return Placed(nodes, shape, flops, nbytes)


def headline(nodes: Sequence[str], most: int = 60) -> str:
    """The first node, and the operators of those that are fused with it."""
    if not nodes:
        return ""
    operator, _, name = nodes[0].partition(" ")
    others = list(dict.fromkeys(node.partition(" ")[0] for node in nodes[1:]))
    fused = f" + {', '.join(others[:3])}{', ...' * (len(others) > 3)}" * bool(others)
    return f"{operator} {name if len(name) <= most else '...' + name[3 - most :]}{fused}"
