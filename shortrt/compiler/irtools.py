"""Small conveniences over MLIR's Python bindings."""

from collections.abc import Iterable, Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler._mlir_libs._mlirDialectsLinalg import get_indexing_maps  # Its public home takes 0.1 s to import.

EXECUTABLES = ("flow.executable", "stream.executable", "hal.executable")
FUNCTIONS = ("func.func", "util.func")


def children(op: ir.Operation) -> Iterator[ir.Operation]:
    """The operations directly inside one."""
    for region in op.regions:
        for block in region.blocks:
            for child in list(block.operations):
                yield child.operation


def descendants(op: ir.Operation, skip: str | tuple[str, ...] = ()) -> Iterator[ir.Operation]:
    """The operations inside one, at any depth, but not inside those whose name starts with `skip`."""
    for child in children(op):
        yield child
        if not child.name.startswith(skip):
            yield from descendants(child, skip)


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


def returns(function: ir.Operation) -> list[ir.Operation]:
    """The operations through which a function returns."""
    return [op for op in children(function) if op.name in ("util.return", "func.return")]


def producer(value: ir.Value) -> ir.Operation | None:
    """The operation whose result a value is; None for a block's argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def users(value: ir.Value) -> list[ir.Operation]:
    """The operations that take a value."""
    return [use.owner.operation for use in value.uses]


def constant(value: ir.Value) -> int | None:
    """A value's number, if it is an integer constant."""
    op = producer(value)
    return int(op.attributes["value"].value) if op is not None and op.name == "arith.constant" else None


def indexing_maps(op: ir.Operation) -> list[ir.AffineMap]:
    """For each operand of a structured operation, the map from its loops to the operand's axes. Else nothing."""
    maps = get_indexing_maps(op)
    if maps is None and op.name == "iree_linalg_ext.attention":
        maps = op.attributes["indexing_maps"]
    return [attribute.value for attribute in maps or ()]


def of_type(values: Iterable[ir.Value], prefix: str) -> list[ir.Value]:
    """The values whose type's spelling starts with `prefix`."""
    return [value for value in values if str(value.type).startswith(prefix)]


def set_attribute_at(function: ir.Operation, index: int, name: str, attribute: ir.Attribute) -> None:
    """Give one argument of a function an attribute."""
    count = len(function_type(function).inputs)
    table = [as_dict(attributes_at(function, "arg_attrs", i)) for i in range(count)]
    table[index][name] = attribute
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(row) for row in table])


def as_dict(dictionary: Any) -> dict[str, ir.Attribute]:
    """A dictionary attribute's entries."""
    return {entry.name: entry.attr for entry in dictionary}


def reflection(function: ir.Operation) -> dict[str, ir.Attribute]:
    """What the runtime will be told about a function."""
    return as_dict(function.attributes.get("iree.reflection", ()))


def splice(before: ir.Operation, text: str, result: str = "", **values: ir.Value) -> Any:
    """Insert operations written as text, which may use `values` by name.

    With `result`, a type, the text defines `%result`, and that is returned.
    """
    parameters = ", ".join(f"%{name}: {value.type}" for name, value in values.items())
    end = f"util.return %result : {result}" if result else "util.return"
    holder = ir.Operation.parse(f"util.func private @spliced({parameters}) -> ({result}) {{\n{text}\n{end}\n}}")
    for parameter, value in zip(arguments(holder.operation), values.values(), strict=True):
        parameter.replace_all_uses_with(value)
    *body, last = children(holder.operation)
    answer = last.operands[0] if result else None
    for op in body:
        op.move_before(before)
    last.erase()
    return answer
