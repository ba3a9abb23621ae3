"""Command: a recording that can be replayed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, uploaded
from shortrt.errors import ArgumentError
from shortrt.execution.command import interpreter
from shortrt.execution.command.interpreter import Values, resolve
from shortrt.execution.command.operations import HOST, Argument, Number, Operation, Step, View, uses, views
from shortrt.execution.command.recording import Recording, Slot, map_nested
from shortrt.execution.command.segments import Segment, split
from shortrt.execution.marshal import as_bytes, gathered, neighbours, share_memory
from shortrt.hal import recording as recorders
from shortrt.hal.device import backend_of
from shortrt.hal.locks import Locked
from shortrt.hal.storage import Storage
from shortrt.layout import is_broadcast

# A step, and the values that are dead after it.
Plan = list[tuple[Segment | Step, list[str]]]


class UnknownTag(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__  # KeyError's would quote the message


class Command:
    """An immutable list of calls, copies and fills, made by `record()`. Call it to replay them.

    Commands are equal when they do the same to the same programs and closed-over arrays. Print one to see it.

    >>> add, x = load("programs/add.mlir"), full(8, 1, np.float32)
    >>> record(lambda x: add(add(x, x), x), x)(x)[0].item()
    3.0
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._device = recording.device or backend_of(None)
        self._operations = tuple(Operation(s.tag, s.kind, s.results, s) for s in recording.operations)
        leaves: list[Any] = []
        map_nested(leaves.append, recording.returns)
        self._returned = {leaf.tag for leaf in leaves if type(leaf) in (View, Number)}
        found = [pair for operation in recording.operations for pair in views(operation)]
        written = {view.tag for view, effect in found if effect in ("write", "unknown")}
        self._resident = [slot for slot in recording.slots if slot.offset is None]
        self._written = written & {*recording.closed_over, *(slot.name for slot in self._resident)}
        self._must_write = {view.tag for view, effect in found if effect == "write"}
        self._uploads = any(slot.offset is not None and slot.packed for slot in recording.slots)
        self._stepwise = self._plan([[operation] for operation in recording.operations])
        self._fused = self._plan(list(split(recording)))
        self._key = self._structure()

    def _plan(self, runs: Sequence[Sequence[Step]]) -> Plan:
        from shortrt.compiler import CompilerMissing

        recording = self._recording
        touched = [{tag for operation in run for tag in (*uses(operation), *operation.results)} for run in runs]
        last = {tag: at for at, tags in enumerate(touched) for tag in tags} | dict.fromkeys(self._returned, len(runs))
        known, plan = {HOST, *recording.names, *recording.closed_over}, Plan()
        for at, (run, tags) in enumerate(zip(runs, touched, strict=True)):
            needed = {tag for tag in tags if last[tag] > at}
            try:
                step = run[0] if len(run) == 1 else Segment(recording, self._device, run, known, needed)
            except CompilerMissing:
                return self._stepwise
            plan.append((step, list(tags - needed)))
            known |= tags
        return plan

    @property
    def operations(self) -> tuple[Operation, ...]:
        """Each has a `.kind` (call, copy or fill), a unique `.tag`, and for a call a `.function` and `.results`."""
        return self._operations

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """Each has a `.name`, `.direction`, `.dtype`, `.shape`, `.nbytes` and, if it comes from the host, `.offset`."""
        slots = sorted((slot for slot in self._recording.slots if slot.position is not None), key=lambda s: s.source)
        return tuple(
            Argument(s.name, "inout" if s.name in self._written else "in", s.dtype, s.shape, s.offset) for s in slots
        )

    def find(self, tag: str) -> Operation:
        """The operation with this tag, or that makes the result with this tag."""
        for operation in self._operations:
            if tag == operation.tag or tag in operation.results:
                return operation
        raise UnknownTag(f"{self._recording.name}() has no operation tagged {tag!r}. Print the command for its tags.")

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        recording = self._recording
        if named or len(args) != len(recording.names):
            args = self._bind(args, named)
        if recorders.recorders and recorders.current():
            raise ArgumentError(
                "A command cannot be replayed while recording. Call the function that it was made from."
            )
        values = dict(zip(recording.names, args, strict=True))
        if recording.closed_over:
            values.update(recording.closed_over)
        strided = False
        for slot in self._resident:
            value = values[slot.name]
            if type(value) is not DeviceArray or value._dtype is not slot.dtype or value._layout._shape != slot.shape:
                value = values[slot.name] = self._as_resident(slot, value, args)
            if value._allocation.device is not self._device:
                raise ArgumentError(
                    f"{recording.name}(): argument {slot.name!r} is on {value.device}, but the command is on "
                    f"{self._device}.\nMove it with .to()."
                )
            strided = strided or not value._layout.is_contiguous
        if self._uploads:
            values[HOST] = interpreter.pack(recording, args, self._device)
        if not (self._written or strided):
            return self._replay(self._fused, values)
        outside = {tag: values[tag] for tag in (*recording.closed_over, *(slot.name for slot in self._resident))}
        reads, writes = ([x.storage for t, x in outside.items() if (t in self._written) == w] for w in (False, True))
        with Locked(self._device.locks, reads, writes):
            return self._replay_in_place(values, outside)

    def _bind(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = self._recording.names
        if len(args) > len(names) or set(named) != set(names[len(args) :]):
            raise ArgumentError(
                f"{self._recording.name}() was recorded with {len(names)} arguments ({', '.join(names)}), "
                f"but got {len(args)}{''.join(f', {name}=' for name in named)}."
            )
        return (*args, *(named[name] for name in names[len(args) :]))

    def _as_resident(self, slot: Slot, value: Any, args: Sequence[Any]) -> DeviceArray:
        if isinstance(value, DeviceArray | Storage):
            array = value if isinstance(value, DeviceArray) else as_bytes(value)
            interpreter.check_type(self._recording, slot, array.dtype, array.shape)
            return array
        return uploaded(self._device, interpreter.host_data(self._recording, slot, args), "an argument")

    def _replay_in_place(self, values: Values, outside: dict[str, DeviceArray]) -> Any:
        """Replay with arguments that are written or strided. The operations see each as one dense block."""
        name, plan = self._recording.name, self._fused
        tags, near = list(outside), neighbours(list(outside.values())) if self._written else []
        for a, b in ((tags[at], tags[other]) for at, others in enumerate(near) for other in others if other > at):
            if (a in self._written or b in self._written) and share_memory(outside[a], outside[b]):
                if not (outside[a].is_contiguous and outside[b].is_contiguous):
                    raise ArgumentError(
                        f"{name}(): {a!r} and {b!r} share memory that it writes, and one is strided.\n"
                        "Pass the whole array, and take the views inside the recorded function."
                    )
                plan = self._stepwise  # the generated code takes them to be separate
        homes = {tag: array for tag, array in outside.items() if not array.is_contiguous}
        for tag, array in homes.items():
            if tag in self._must_write and is_broadcast(array._layout):
                raise ArgumentError(f"{name}(): argument {tag!r} is written, but is a broadcast view.\nPass a .copy().")
        copies = {tag: gathered(array) for tag, array in homes.items()}
        values |= copies
        try:
            results = self._replay(plan, values)
        finally:
            for tag in self._written.intersection(homes):
                if not is_broadcast(homes[tag]._layout):
                    homes[tag].copy_from(copies[tag])
        originals = {id(copies[tag]): array for tag, array in homes.items()}
        return map_nested(lambda x: originals.get(id(x), x), results) if homes else results

    def _replay(self, plan: Plan, values: Values) -> Any:
        recording = self._recording
        for step, dead in plan:
            if isinstance(step, Segment):
                step.run(values)
            else:
                interpreter.run(recording, step, values, self._device, step.caller)
            for tag in dead:
                values.pop(tag, None)
        if recording.fresh:
            interpreter.allocate(recording, list(self._returned.intersection(recording.fresh)), values, self._device)
        if type(recording.returns) is View:
            return resolve(recording.returns, values)
        return map_nested(lambda x: resolve(x, values), recording.returns)

    def _structure(self) -> tuple[Any, ...]:
        """What makes it this command. The names of the function and its arguments do not."""
        recording = self._recording
        position = {name: at for at, name in enumerate(recording.names)}

        def plain(x: Any) -> Any:
            if type(x) in (View, Number):
                return type(x), position.get(x.tag, x.tag), *x[1:]
            return repr(x) if not isinstance(x, np.ndarray) else (x.dtype, x.shape, x.tobytes())

        def frozen(x: Any) -> Any:
            if type(x) in (View, Number) or not isinstance(x, tuple | list | dict):
                return plain(x)
            return type(x), *map(frozen, x.items() if isinstance(x, dict) else x)

        return (
            self._device,
            tuple((o.kind, o.caller, frozen(o.operands)) for o in recording.operations),
            tuple((plain(s.source), s.dtype, s.shape, s.offset, s.raw) for s in recording.slots),
            tuple(array._allocation for array in recording.closed_over.values()),
            tuple(recording.types[tag] for tag in recording.fresh),
            frozen(recording.returns),
        )

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Command) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Command refers to live programs and arrays, so it cannot be pickled. Record it where it runs."
        )

    def __str__(self) -> str:
        recording = self._recording
        lines = [f"{recording.name}({', '.join(recording.names)}) on {self._device}"]
        lines += [f"  argument {argument}" for argument in self.arguments]
        lines += [f"  {operation}" for operation in self._operations]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Command {self._recording.name}: {len(self._operations)} operations on {self._device}>"
