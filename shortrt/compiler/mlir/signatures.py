"""Writing `shortrt.signature`, the JSON that tells the runtime how to call a function, into a module's reflection."""

import json
import math
import re
from typing import Any

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.compiler.mlir import guards
from shortrt.compiler.mlir.axes import constraints
from shortrt.compiler.mlir.effects import STATE, Effects, Memory, overlap
from shortrt.compiler.mlir.interface import Interface, is_fenced
from shortrt.compiler.mlir.repairs import ownership as repairs
from shortrt.compiler.mlir.workload import is_small, small_up_to

VERSION = 1

_STRING = r'"((?:[^"\\]|\\.)*)"'
_PARAMETER = re.compile(rf"#(?:flow|stream)\.parameter\.named<(?:{_STRING}::)?{_STRING}>")


class Signer:
    """Reads and guards a module just after input conversion, and signs it once it is in the `stream` dialect."""

    def __init__(self, module: ir.Operation, interfaces: dict[str, Interface]) -> None:
        self._module, self._interfaces = module, interfaces
        self._parameters = _declared_parameters(module)
        functions, exports = irtools.functions(module), irtools.exports(module)
        self._axes = {name: constraints(exports[name], each, functions) for name, each in interfaces.items()}
        for name, axes in self._axes.items():
            guards.insert(exports[name], axes.needs)

    def sign(self) -> None:
        """Analyse, repair and describe each exported function."""
        module, interfaces = self._module, self._interfaces
        functions, exports = irtools.functions(module), irtools.exports(module)
        effects = {name: Effects(exports[name], functions) for name in interfaces}
        repairs.free_only_own_memory(effects.values())
        stateful = any(op.name == "util.global" and "is_mutable" in op.attributes for op in irtools.children(module))
        stateful |= any(each.calls_out or STATE in each.written for each in effects.values())
        parameters = _still_needed(module, self._parameters)
        for name, interface in interfaces.items():
            function, does = exports[name], effects[name]
            static = not any("?" in value.type for value in (*interface.inputs, *interface.outputs))
            small = static and not stateful and not parameters and is_small(function, module)
            copies = _separate_results(function, interface, does)
            signature = {
                "version": VERSION,
                "inputs": [
                    {
                        "name": value.name,
                        "type": value.type,
                        "effect": _effect(function, interface, index, does, copies),
                    }
                    for index, value in enumerate(interface.inputs)
                ],
                "outputs": [{"name": v.name, "type": v.type, "aliases": v.aliases} for v in interface.outputs],
                "equal_axes": self._axes[name].equal,
                "fixed_axes": self._axes[name].fixed,
                "stateful": stateful,
                "small": small,
                "small_up_to": 0 if static or stateful or parameters else small_up_to(function, module),
                "parameters": parameters,
            }
            fenced = is_fenced(function)
            repairs.finish_call(function, does, fenced, copies)
            if fenced:
                raw = {Memory("argument", index) for index, value in enumerate(interface.inputs) if value.is_reference}
                repairs.start_after_wait_fence(function, does, raw)
            for twin in {name, name.removesuffix("$async")} & exports.keys():
                _reflect(exports[twin], json.dumps(signature, separators=(",", ":")))


def _declared_parameters(module: ir.Operation) -> list[dict[str, Any]]:
    found = {}
    for top in irtools.children(module):
        for op in (top, *irtools.descendants(top, skip="linalg.")):
            name = {"util.global": "initial_value", "flow.tensor.constant": "value"}.get(op.name)
            # Dense constants have classes of their own, and can be far too large to print.
            if name and name in op.attributes and type(attribute := op.attributes[name]) is ir.Attribute:
                match, kind = _PARAMETER.match(str(attribute)), attribute.type
                if match and isinstance(kind, ir.RankedTensorType) and kind.has_static_shape:
                    scope, key = (ir.Attribute.parse(f'"{text or ""}"').value for text in match.groups())
                    nbytes = -(-math.prod(kind.shape) * _bits(kind.element_type) // 8)
                    found[scope, key] = {"scope": scope, "key": key, "type": str(kind), "nbytes": nbytes}
    return list(found.values())


def _returned(function: ir.Operation, index: int, effects: Effects) -> set[Memory]:
    return {memory for end in irtools.returns(function) for memory in effects.memories(end.operands[index])}


def _separate_results(function: ir.Operation, interface: Interface, effects: Effects) -> dict[int, str]:
    """The tensor results that need a copy to be the caller's alone, with their types. Notes raw results' aliases."""
    # An argument that is overwritten unasked is a private copy anyway, so one result may as well live in it.
    arguments = {Memory("argument", index): value for index, value in enumerate(interface.inputs)}
    private = {memory for memory, value in arguments.items() if not (value.written or value.is_reference)}
    taken = {STATE, *effects.kept, *(arguments.keys() - (private & effects.written))}
    copies = {}
    for index, value in enumerate(interface.outputs):
        memories = _returned(function, index, effects)
        if value.is_reference and len(memories) == 1 and memories <= arguments.keys() - private:
            value.aliases = list(arguments).index(next(iter(memories)))
        if value.is_tensor and value.aliases is None and overlap(memories, taken):
            copies[index] = value.type
        else:
            taken |= memories
    return copies


def _effect(function: ir.Operation, interface: Interface, index: int, effects: Effects, copies: dict[int, str]) -> str:
    value, memory = interface.inputs[index], Memory("argument", index)
    returned = any(memory in _returned(function, i, effects) for i in range(len(interface.outputs)) if i not in copies)
    if not (value.written or returned or memory in effects.written or memory in effects.kept):
        return "read"
    return "write" if value.written or value.is_reference else "clobber"


def _still_needed(module: ir.Operation, parameters: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out parameters that nothing uses, and those that a flag has inlined."""
    if not parameters:
        return []
    bodies = [op for op in irtools.children(module) if op.name in ("util.initializer", "util.func")]
    constants = [op for body in bodies for op in irtools.descendants(body) if op.name == "util.buffer.constant"]
    strings = {value.value for op in constants if isinstance(value := op.attributes["value"], ir.StringAttr)} | {""}
    return [parameter for parameter in parameters if {parameter["scope"], parameter["key"]} <= strings]


def _bits(element: ir.Type) -> int:
    if isinstance(element, ir.ComplexType):
        return 2 * _bits(element.element_type)
    width = 64 if isinstance(element, ir.IndexType) else int(element.width)
    return 8 if width == 1 else width


def _reflect(function: ir.Operation, signature: str) -> None:
    entries = irtools.reflection(function)
    entries["shortrt.signature"] = ir.StringAttr.get(signature)
    if is_fenced(function):  # The torch importer does not say so.
        entries["iree.abi.model"] = ir.StringAttr.get("coarse-fences")
    function.attributes["iree.reflection"] = ir.DictAttr.get(entries)
