"""Small conveniences over MLIR's Python bindings."""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

FUNCTIONS = ("func.func", "util.func")


def children(op: ir.Operation) -> Iterator[ir.Operation]:
    """The operations directly inside one."""
    for region in op.regions:
        for block in region.blocks:
            for child in list(block.operations):
                yield child.operation


def descendants(op: ir.Operation) -> Iterator[ir.Operation]:
    """The operations inside one, at any depth."""
    for child in children(op):
        yield child
        yield from descendants(child)


def value_of(attributes: Any, name: str) -> Any:
    """The string, integer or symbol that an attribute holds, or None if it is not there."""
    return attributes[name].value if name in attributes else None


def symbol(op: ir.Operation) -> str:
    """The name of a function or a global."""
    return str(op.attributes["sym_name"].value)


def has_body(function: ir.Operation) -> bool:
    """False for a function that another module defines."""
    return len(function.regions[0].blocks) > 0


def arguments(function: ir.Operation) -> list[ir.Value]:
    """The arguments of a function that has a body."""
    return list(function.regions[0].blocks[0].arguments)


def function_type(function: ir.Operation) -> ir.FunctionType:
    """A function's argument and result types."""
    return function.attributes["function_type"].value


def functions(module: ir.Operation) -> dict[str, ir.Operation]:
    """A module's functions by name."""
    return {symbol(op): op for op in children(module) if op.name in FUNCTIONS}


def exports(module: ir.Operation) -> dict[str, ir.Operation]:
    """The functions that a caller will see."""
    return {
        name: op
        for name, op in functions(module).items()
        if value_of(op.attributes, "sym_visibility") in (None, "public") and has_body(op)
    }


def attributes_at(function: ir.Operation, group: str, index: int) -> Any:
    """The attributes of one argument (group "arg_attrs") or result ("res_attrs")."""
    return function.attributes[group][index] if group in function.attributes else {}
