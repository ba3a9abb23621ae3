"""Runs of operations that replay in one entry into the VM."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from shortrt.execution.caller import Caller
from shortrt.execution.command.assembly import Assembly, is_assemblable
from shortrt.execution.command.interpreter import Values
from shortrt.execution.command.operations import Number, Step, uses, views
from shortrt.execution.command.recording import Recording
from shortrt.execution.function import Function, caller_of
from shortrt.execution.signature import Effect, Signature, Value
from shortrt.hal.backend import Backend
from shortrt.hal.faults import Faults
from shortrt.hal.modules import Context, Entry, Module
from shortrt.hal.runtime import FAILURES, ValueList

_MAX_VALUES = 256  # in and out of one segment: the VM passes them on its stack
_MAX_GUEST_BYTES = 4 << 20
_MAX_SMALL_BYTES = 64 << 10


def _home(caller: Caller) -> Context | None:
    """The context that a function must run in, or None if a copy of its module can run in any."""
    context = caller.open_context()
    module = context.modules[0]
    portable = len(context.modules) == 1 and not module.info.parameters and len(module.data) <= _MAX_GUEST_BYTES
    return None if portable and not caller.signature.stateful and len(module.info.name.encode()) > 2 else context


def _is_foreign(operation: Step) -> bool:
    return any(effect == "unknown" for _, effect in views(operation))


def split(recording: Recording) -> Iterator[list[Step]]:
    """The operations in runs: each is either one operation, or several that can be one function."""
    any_foreign = any(map(_is_foreign, recording.operations))
    last_use = {tag: at for at, operation in enumerate(recording.operations) for tag in uses(operation)}
    run: list[Step] = []
    home, crossing = None, set[object]()
    for at, operation in enumerate(recording.operations):
        fits = is_assemblable(operation, any_foreign)
        needs = operation.caller and _home(operation.caller)
        if run and (not fits or (needs and home and needs is not home) or len(crossing) > _MAX_VALUES):
            yield run
            run, home, crossing = [], None, set()
        if not fits:
            yield [operation]
            continue
        run.append(operation)
        home = home or needs
        # An estimate from above of what enters and leaves the run.
        crossing.update(uses(operation), operation.results, (x for x in operation.operands if isinstance(x, float)))
        if operation.caller and operation.caller.entry.faults:
            crossing.add(at)  # its status
        crossing -= {
            tag for tag in uses(operation) if last_use[tag] == at and not tag.startswith("ref.") and "." in tag
        }
    if run:
        yield run


class Segment:
    """A run of operations as a generated function. It is called like any other, with barriers for the whole."""

    def __init__(
        self, recording: Recording, device: Backend, operations: Sequence[Step], known: set[str], needed: set[str]
    ) -> None:
        """`known` are the values that exist before it, and `needed` those that are used after it."""
        from shortrt.compiler import build_vm

        used = list(dict.fromkeys(view.tag for operation in operations for view, _ in views(operation)))
        made = [tag for operation in operations for tag in operation.results] + [
            tag for tag in used if tag in recording.fresh
        ]
        self.inputs = [tag for tag in used if tag in known]
        self.outputs = [tag for tag in made if tag in needed and tag not in known]
        callers = list(dict.fromkeys(operation.caller for operation in operations if operation.caller))
        small = all(caller.signature.small for caller in callers) and all(
            operation.caller or operation.operands[0].nbytes <= _MAX_SMALL_BYTES for operation in operations
        )
        context = next(filter(None, map(_home, callers)), None) or Context(device, [])

        def symbol(caller: Caller, own: str) -> str:
            return context.symbol(caller.open_context(), own)

        lazy_results = device.driver == "local-task"
        assembly = Assembly(recording, operations, self.inputs, self.outputs, symbol, device.is_async, lazy_results)
        name = f"command_{hashlib.sha256(assembly.text('command').encode()).hexdigest()[:16]}"
        module = context.add(name, lambda: Module.open(build_vm(assembly.text(name))))

        effects: dict[str, Effect] = {}
        for operation in operations:
            for view, effect in views(operation):
                if effect == "unknown" or effects.get(view.tag) == "unknown":
                    effects[view.tag] = "unknown"  # which also has the results checked for aliases of it
                elif effect != "read" or view.access == "write":
                    effects[view.tag] = "write"

        def tensor(tag: str) -> Value:
            shape, dtype = recording.types[tag]
            return Value(tag, "tensor", dtype, shape, effect=effects.get(tag, "read"))

        self._scalars = [x if type(x) is Number else float.fromhex(x) for x, _ in assembly.scalars]
        scalars = [value._replace(name=x.tag if type(x) is Number else None) for x, value in assembly.scalars]
        stateful = any(caller.signature.stateful for caller in callers)
        described = all(caller.signature.described for caller in callers)
        inputs, outputs = (*map(tensor, self.inputs), *scalars), tuple(map(tensor, self.outputs))
        signature = Signature(recording.name, inputs, outputs, device.is_async, stateful, small, described)
        calls = ", ".join(dict.fromkeys(caller.entry.label for caller in callers))
        label = f"{recording.name}(){f', a command that calls {calls},' * bool(calls)}"
        entry = Entry(label, module.vm.lookup_function("run"), signature.fenced, stateful, "run")
        if assembly.faults:
            entry = entry._replace(faults=Faults(module.vm.lookup_function("faults"), "faults", tuple(assembly.faults)))
        self._function = Function(Caller(context, entry, signature, None))
        for caller in callers:
            caller.open_context().dependents.add(self._function)
        self._drain = module.vm.lookup_function("drain") if effects else None
        self._in_parts = list(assembly.in_parts) * lazy_results

    def run(self, values: Values) -> None:
        arguments: list[Any] = [values[tag] for tag in self.inputs]
        for scalar in self._scalars:
            arguments.append(values[scalar.tag] if type(scalar) is Number else scalar)
        for tag in self._in_parts:
            values[tag]._allocation.wait_for_memory(0)
        try:
            results = self._function(*arguments)
        except Exception:
            # No barrier knows of the writes that it had queued before it failed.
            if self._drain and (context := caller_of(self._function).context):
                with context.lock, suppress(*FAILURES):
                    context.vm.invoke(self._drain, ValueList(0), ValueList(0))
            raise
        if len(self.outputs) == 1:
            values[self.outputs[0]] = results
        elif self.outputs:
            values.update(zip(self.outputs, results, strict=True))
