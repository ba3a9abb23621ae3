"""Where each dispatch comes from: the source nodes in its name, and `shortrt.origins` in the module's reflection."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from iree.compiler import ir

from shortrt.compiler import irtools

VERSION = 1


def record_origins(module: ir.Operation, origins: Mapping[str, Any]) -> None:
    """For a model in the `stream` dialect. Layers of one shape share their code, which is named after the first."""
    executables = {irtools.symbol(op): op for op in irtools.children(module) if op.name == "stream.executable"}
    names: dict[str, str] = {}
    dispatches = []
    for op in irtools.descendants(module, skip="stream.executable"):
        if op.name == "stream.cmd.dispatch" and len(entries := op.attributes["entry_points"]) == 1:
            (executable, old), nodes = entries[0].value, _computed(op, origins)
            if old not in names:
                # Only letters and digits, since every compiler's assembler has to take the name.
                names[old] = "_".join([old, *re.findall(r"[A-Za-z0-9]+", "".join(nodes[:1])[-60:])])
                _rename(executables[executable], old, names[old])
            op.attributes["entry_points"] = ir.ArrayAttr.get([ir.SymbolRefAttr.get([executable, names[old]])])
            dispatches.append({"name": names[old], "nodes": nodes})
    text = ir.StringAttr.get(json.dumps({"version": VERSION, **origins, "dispatches": dispatches}))
    function = irtools.exports(module)["main$async"]
    function.attributes["iree.reflection"] = ir.DictAttr.get(irtools.reflection(function) | {"shortrt.origins": text})


def number_traces(module: ir.Operation, origins: Mapping[str, Any] | None) -> None:
    """For a module in the `flow` dialect. Give the two traces of each dispatch a mark of their own, with its nodes.

    IREE names them after code that several dispatches may share, and later reorders them.
    """
    before, mark = None, ""
    for number, op in enumerate(irtools.descendants(module, skip=irtools.EXECUTABLES)):
        name, _, side = op.attributes["key"].value.rpartition(" ") if op.name == "flow.tensor.trace" else ("", "", "")
        if op.name == "flow.dispatch":
            mark = f" #{json.dumps([number, *(_computed(op, origins) if origins and before else ())])} "
            if before:
                before.attributes["key"] = ir.StringAttr.get(mark.join(before.attributes["key"].value.rsplit(" ", 1)))
        before = op if side == "inputs" and "::" in name else None if op.name == "flow.dispatch" else before
        if side == "outputs" and "::" in name:
            op.attributes["key"] = ir.StringAttr.get(f"{name}{mark}{side}")


def _computed(dispatch: ir.Operation, origins: Mapping[str, Any]) -> list[str]:
    """The source nodes of a dispatch, with those that its kernel has taken in, in the model's order."""
    nodes = dict.fromkeys(source_nodes(dispatch.location))
    nodes |= {node: None for layer in origins["layers"] if layer["node"] in nodes for node in layer["fused"]}
    return [node for node in origins["costs"] if node in nodes] or list(nodes)


def source_nodes(location: ir.Location) -> Iterator[str]:
    """The names in a location, each of which is a node's."""
    for text, is_file in re.findall(r'("(?:[^"\\]|\\.)*")(:?)', str(location)):
        if not is_file:
            yield ir.Attribute.parse(text).value


def _rename(executable: ir.Operation, old: str, new: str) -> None:
    for op in irtools.descendants(executable, skip="func.func"):
        if irtools.value_of(op.attributes, "sym_name") == old:
            op.attributes["sym_name"] = ir.StringAttr.get(new)
        if irtools.value_of(op.attributes, "function_ref") == old:
            op.attributes["function_ref"] = ir.FlatSymbolRefAttr.get(new)
