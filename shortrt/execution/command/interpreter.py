"""Replaying one operation at a time, through the ordinary calls and copies."""

from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, fresh, uploaded, wrap
from shortrt.arrays.values import as_numbers, convert
from shortrt.dtypes import BITS, Array, describe, pack_nibbles
from shortrt.errors import ArgumentError
from shortrt.execution.barriers import Barrier
from shortrt.execution.caller import Caller
from shortrt.execution.command.operations import HOST, Number, Step, View, views
from shortrt.execution.command.recording import Recording, Slot
from shortrt.execution.function import caller_of
from shortrt.execution.marshal import as_bytes, gathered
from shortrt.execution.program import Program
from shortrt.hal.backend import Backend
from shortrt.hal.recording import recorders
from shortrt.hal.storage import Storage

Values = dict[str, Any]  # by tag: a contiguous DeviceArray, or a number


def resolve(operand: Any, values: Values) -> Any:
    """What an operand is in this replay."""
    if type(operand) is not View:
        return values[operand.tag] if type(operand) is Number else operand
    value = values[operand.tag]
    if value._layout is operand.layout or (
        not operand.start
        and value.dtype == operand.dtype
        and value._layout == operand.layout
        and not value._layout.offset
    ):
        array = value
    else:
        start = value._start + (value._layout.offset * BITS[value.dtype] >> 3) + operand.start
        array = wrap(value._allocation, start, operand.layout, operand.dtype)
    found = array.storage if operand.raw else array
    return Barrier(found, operand.access) if operand.access else found


def allocate(recording: Recording, tags: Sequence[str], values: Values, device: Backend) -> None:
    """Make the new arrays among `tags` that do not exist yet."""
    for tag in tags:
        if tag not in values:
            values[tag] = fresh(device, *recording.types[tag], f"{recording.name}()")


def run(recording: Recording, operation: Step, values: Values, device: Backend, caller: Caller | None) -> None:
    allocate(recording, [view.tag for view, _ in views(operation)], values, device)
    operands = [resolve(operand, values) for operand in operation.operands]
    if caller is None:
        target, source = operands
        target.copy_from(np.frombuffer(source, target.dtype).reshape(()) if operation.kind == "fill" else source)
        return
    results = caller.call(*operands)
    for tag, result in zip(operation.results, [results] if len(operation.results) == 1 else results or (), strict=True):
        array = as_bytes(result) if isinstance(result, Storage) else result
        if tag in recording.measured and (array.shape, array.dtype) != recording.types[tag]:
            shape, dtype = recording.types[tag]
            raise ArgumentError(
                f"{recording.name}(): {tag} was {describe(dtype, shape)} when it was recorded, "
                f"but is {describe(array.dtype, array.shape)} now.\nRecord the function again for this shape."
            )
        values[tag] = result if tag not in recording.types else array


def host_data(recording: Recording, slot: Slot, args: Sequence[Any]) -> Array:
    """A host slot's data for this replay, checked."""
    value, what = (
        slot.source if slot.position is None else args[slot.position],
        f"{recording.name}(): argument {slot.name!r}",
    )
    literal = slot.position is None or isinstance(value, int | float | complex | list | tuple | range | np.generic)
    data = convert(value, slot.dtype, what) if literal else as_numbers(value, what)
    check_type(recording, slot, data.dtype.newbyteorder("=") if data.dtype.byteorder == ">" else data.dtype, data.shape)
    return data


def check_type(recording: Recording, slot: Slot, dtype: Any, shape: tuple[int, ...]) -> None:
    if shape != slot.shape or dtype != slot.dtype:
        raise ArgumentError(
            f"{recording.name}(): argument {slot.name!r} was recorded as {describe(slot.dtype, slot.shape)}, "
            f"but got {describe(dtype, shape)}.\nA command's shapes and dtypes are fixed: record another for these."
        )


def pack(recording: Recording, args: Sequence[Any], device: Backend) -> DeviceArray:
    """Upload all host data, as one block. A DeviceArray that comes in place of some is copied in on the device."""
    block, resident = np.empty(recording.types[HOST][0], np.uint8), []
    for slot in recording.slots:
        if slot.offset is None or not slot.packed:
            continue
        if slot.position is not None and isinstance(array := args[slot.position], DeviceArray):
            check_type(recording, slot, array.dtype, array.shape)
            if slot.written:
                raise ArgumentError(
                    f"{recording.name}(): argument {slot.name!r} was recorded as host data, so the write to it would "
                    "be lost.\nRecord it with a DeviceArray as the example."
                )
            resident.append((slot.offset, array))
        elif BITS[slot.dtype] < 8:
            block[slot.offset : slot.offset + slot.nbytes] = pack_nibbles(host_data(recording, slot, args))
        else:
            np.ndarray(slot.shape, slot.dtype, block, slot.offset)[...] = host_data(recording, slot, args)
    whole = uploaded(device, block, f"{recording.name}()'s host arguments")
    for offset, array in resident:
        DeviceArray(whole.storage.subspan(offset, array.nbytes), array.shape, array.dtype).copy_from(array)
    return whole


class Rehearsal:
    """Finds the shape of a dynamic result, by running the operations so far on the examples.

    It writes only to copies, and calls a program that has state on a new instance, so nothing changes.
    """

    def __init__(self, recording: Recording, examples: Sequence[Any]) -> None:
        self._recording = recording
        self._examples = examples
        self._values: Values = dict(zip(recording.names, examples, strict=True))
        self._copied: set[str] = set()
        self._instances: dict[object, Mapping[str, Any]] = {}
        self._done = 0
        self.dropped: list[str] = []  # the values that no operation still to be recorded can use

    def value(self, tag: str) -> Any:
        recorder = recorders.pop(get_ident())
        try:
            self._catch_up()
        finally:
            recorders[get_ident()] = recorder
        return self._values[tag]

    def _catch_up(self) -> None:
        recording, values = self._recording, self._values
        device = next(operation.caller.device for operation in recording.operations[::-1] if operation.caller)
        if HOST in recording.types:
            values[HOST] = pack(recording, self._examples, device)
        for operation in recording.operations[self._done :]:
            for view, effect in views(operation):
                value: Any = values.get(view.tag, recording.closed_over.get(view.tag))
                value = as_bytes(value) if isinstance(value, Storage) else value
                outside = view.tag in recording.closed_over or view.tag in recording.names
                if outside and view.tag not in self._copied and (effect != "read" or not value.is_contiguous):
                    self._copied.add(view.tag)
                    value = gathered(value)
                if value is not None:
                    values[view.tag] = value
            run(recording, operation, values, device, operation.caller and self._harmless(operation.caller))
            self._done += 1
            for tag in operation.results:  # queued calls would hold on to values that are dropped
                if isinstance(values[tag], DeviceArray) and (writer := values[tag]._allocation.writer):
                    writer.wait()
                    if writer.failure and writer.failure.is_fault:  # an example's values need not be good ones
                        writer.failure.reported = True
        while self.dropped:
            values.pop(self.dropped.pop(), None)

    def _harmless(self, caller: Caller) -> Caller:
        if not caller.signature.stateful:
            return caller
        context = caller.open_context()
        if context not in self._instances and caller.code is not None:
            self._instances[context] = Program(caller.code).functions
        twin: Caller = caller_of(self._instances[context][caller.signature.name])
        return twin
