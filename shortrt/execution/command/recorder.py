"""Running a function on stand-ins, and noting what it does to them."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, wrap
from shortrt.arrays.values import as_numbers, convert
from shortrt.dtypes import Array, DType, as_dtype, byte_count
from shortrt.errors import ArgumentError
from shortrt.execution.arguments import Input, check_axes
from shortrt.execution.barriers import Barrier
from shortrt.execution.caller import Caller
from shortrt.execution.command.command import Command
from shortrt.execution.command.interpreter import Rehearsal
from shortrt.execution.command.operations import HOST, Number, Step, View
from shortrt.execution.command.recording import Recording, Slot, map_nested
from shortrt.execution.command.standins import Placeholder, Unknown
from shortrt.execution.function import Function
from shortrt.execution.marshal import as_bytes
from shortrt.execution.signature import Value
from shortrt.hal import recording
from shortrt.hal.allocation import ALIGNMENT, Allocation
from shortrt.hal.backend import Backend
from shortrt.hal.device import backend_of
from shortrt.hal.storage import Storage
from shortrt.layout import Layout, is_broadcast

_BYTE = np.dtype(np.uint8)


def record(fn: Callable[..., Any], /, *example_args: Any) -> Command:
    """Run `fn` on stand-ins for the examples, and return its calls, copies and fills as a `Command`.

    No array or state changes. A replay takes arrays of the examples' shapes and dtypes, and any scalars.

    >>> add = load("programs/add.mlir")
    >>> triple = record(lambda x: add(add(x, x), x), np.zeros(8, np.float32))
    >>> triple(np.ones(8, np.float32)).numpy()[0]
    np.float32(3.0)
    """
    if recording.current():
        raise ArgumentError("record() cannot be called while recording. Record the inner function first.")
    recorder = Recorder(fn, example_args)
    recording.recorders[get_ident()] = recorder
    try:
        recorder.finish(fn(*recorder.stand_ins))
    finally:
        del recording.recorders[get_ident()]
    return Command(recorder.recording)


class Recorder:
    """Builds a `Recording`. Arrays and functions hand it their operations, in place of running them."""

    def __init__(self, fn: Callable[..., Any], examples: Sequence[Any]) -> None:
        self.recording = Recording(
            getattr(fn, "__name__", None) or getattr(fn, "name", "command"), _names(fn, examples)
        )
        self._device: Backend | None = None
        self._elsewhere: set[Backend] = set()
        self._guessed: list[Placeholder] = []  # those made before the device was known
        self._closed_over: dict[Allocation, str] = {}
        self._unknowns: dict[tuple[str, DType], DeviceArray] = {}
        self._held: list[tuple[Slot, Array, bytes]] = []  # host data, and what it held when a slot took it
        self._rehearsal = Rehearsal(self.recording, examples)
        for example in examples:
            if isinstance(example, DeviceArray | Storage):
                self._on(example._allocation.device)
        self._host = self._placeholder(0, HOST)
        self.stand_ins = [self._stand_in(at, example) for at, example in enumerate(examples)]

    def _guess(self) -> Backend:
        return self._device or backend_of(None)

    def _placeholder(self, nbytes: int, tag: str) -> Placeholder:
        self._guessed.append(placeholder := Placeholder(self._guess(), nbytes, tag, self))
        weakref.finalize(placeholder, self._rehearsal.dropped.append, tag)
        return placeholder

    def _on(self, device: Backend) -> None:
        if self._device not in (None, device):
            raise ArgumentError(f"A command runs on one device, but this one uses {self._device} and {device}.")
        self._device = device
        while self._guessed:
            self._guessed.pop().device = device

    def _stand_in(self, at: int, example: Any) -> Any:
        name = self.recording.names[at]
        if isinstance(example, DeviceArray | Storage):
            array = example if isinstance(example, DeviceArray) else as_bytes(example)
            stand_in = self._value(name, array.shape, array.dtype)
            self.recording.slots.append(Slot(name, at, array.dtype, array.shape, None, isinstance(example, Storage)))
            return stand_in if isinstance(example, DeviceArray) else stand_in.storage
        if isinstance(example, Barrier):
            raise ArgumentError("record() takes bare arrays as examples. Put barriers inside the function.")
        if isinstance(example, list | tuple) and any(isinstance(each, DeviceArray | Storage) for each in example):
            raise ArgumentError(
                f"record(): the example for {name!r} holds DeviceArrays.\nMake each an argument, or close over them."
            )
        data = as_numbers(example, f"record(): the example for {name!r}")
        if isinstance(example, int | float | complex | list | tuple | range | np.generic):
            return Unknown(name, example, self)
        return self._slot(name, at, as_dtype(data.dtype), data.shape)

    def _slot(self, name: str, source: Any, dtype: DType, shape: tuple[int, ...]) -> DeviceArray:
        """Room in the host block for an argument, by position, or for data that the function holds."""
        slot = Slot(name, source, dtype, shape, self._host.size)
        self.recording.slots.append(slot)
        self._host.size += max(1, -(-slot.nbytes // ALIGNMENT)) * ALIGNMENT
        self.recording.types[HOST] = (self._host.size,), _BYTE
        return wrap(self._host, slot.offset or 0, Layout(shape), dtype)

    def _slot_at(self, byte: int) -> Slot:
        return next(s for s in reversed(self.recording.slots) if s.offset is not None and s.offset <= byte)

    def _value(self, tag: str, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        self.recording.types[tag] = shape, dtype
        layout = Layout(shape)
        return wrap(self._placeholder(byte_count(layout.size, dtype), tag), 0, layout, dtype)

    def allocate(self, device: Backend, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """A new array in every replay."""
        self._elsewhere |= {device} - {self._guess()}
        self.recording.fresh.append(tag := f"new.{len(self.recording.fresh)}")
        array = self._value(tag, shape, dtype)
        array._allocation.device = device
        return array

    def _follow_host_data(self) -> None:
        """Have each replay read the function's ndarrays again, except for those that the function itself changes."""
        changed = [held for _, held, contents in self._held if held.tobytes() != contents]
        for slot, held, _ in self._held:
            if not any(np.may_share_memory(held, other) for other in changed):
                slot.source = held

    def _array(self, value: Any, dtype: DType, what: str) -> DeviceArray:
        """Host data as an array in the host block, with the values that it has now."""
        if not isinstance(value, Unknown):
            now = np.array(convert(value, dtype, what))
            held = value if isinstance(value, np.ndarray) else now
            for slot, earlier, _ in self._held:
                if earlier is held and slot.dtype == dtype and slot.source.tobytes() == now.tobytes():
                    return wrap(self._host, slot.offset or 0, Layout(now.shape), dtype)
            array = self._slot(f"data.{len(self.recording.slots)}", now, dtype, now.shape)
            self._held.append((self.recording.slots[-1], held, held.tobytes()))
            return array
        if self._own(value).tag not in self.recording.names:
            raise ArgumentError(f"{what} must be an array, but got a scalar that a recorded call returns.")
        if (value.tag, dtype) not in self._unknowns:
            again = any(tag == value.tag for tag, _ in self._unknowns)
            name, at = f"{value.tag} as {dtype.name}" if again else value.tag, self.recording.names.index(value.tag)
            shape = convert(value.example, dtype, what).shape
            self._unknowns[value.tag, dtype] = self._slot(name, at, dtype, shape)
        return self._unknowns[value.tag, dtype]

    def _own(self, stand_in: Any) -> Any:
        if stand_in.recorder is not self:
            raise ArgumentError("This is a stand-in from another recording, with no values. Use what a replay returns.")
        return stand_in

    def _view(self, value: DeviceArray | Storage | Barrier) -> View:
        if isinstance(value, Barrier):
            return self._view(value.value)._replace(access=None if value.access == "no" else value.access)
        array = value if isinstance(value, DeviceArray) else as_bytes(value)
        allocation = array._allocation
        if isinstance(allocation, Placeholder):
            tag = self._own(allocation).tag
        elif (tag := self._closed_over.get(allocation, "")) == "":
            self._on(allocation.device)
            tag = self._closed_over[allocation] = f"ref.{len(self._closed_over)}"
            self.recording.closed_over[tag] = wrap(allocation, 0, Layout(allocation.nbytes), _BYTE)
            self.recording.types[tag] = (allocation.nbytes,), _BYTE
        return View(tag, array._start, array._layout, array.dtype, array is not value)

    def write(self, target: DeviceArray, source: Any) -> None:
        """Note `target.copy_from(source)`."""
        if target._allocation is self._host:
            raise ArgumentError("A replay never changes a NumPy argument. Give record() a DeviceArray to write to.")
        if is_broadcast(target._layout) or target._allocation.read_only:
            raise ValueError("A broadcast view, or one of read-only memory, cannot be written. Use .copy().")
        if isinstance(source, int | float | complex | np.generic):
            pattern = convert(source, target.dtype, "The value to write").tobytes()
            self._add("fill", (self._view(target), pattern), f"{{}} <- {source}")
            return
        if not isinstance(source, DeviceArray):
            source = self._array(source, target.dtype, "The value to write")
        self._add("copy", (self._view(target), self._view(source._fitted(target.shape))), "{} <- {}")

    def call(self, caller: Caller, arguments: Sequence[Any]) -> Any:
        """Note a call, and return stand-ins for its results."""
        self._on(caller.device)
        signature = caller.signature
        checked = list(map(self._argument, caller.inputs, arguments))
        check_axes(signature, caller.inputs, checked)
        inputs = tuple(self._view(x) if isinstance(x, DeviceArray | Storage | Barrier) else x for x in checked)
        tag = f"{signature.name}.{len(self.recording.operations)}"
        tags = (tag,) if len(signature.outputs) == 1 else tuple(f"{tag}:{at}" for at in range(len(signature.outputs)))
        self._add("call", inputs, f"{signature.name}({', '.join(['{}'] * len(inputs))})", caller, tags)
        results = [self._result(value, name, checked) for value, name in zip(signature.outputs, tags, strict=True)]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _argument(self, input: Input, argument: Any) -> Any:
        value = input.value
        if value.kind in ("list", "bytes"):
            raise ArgumentError(f"{input.what} is a VM {value.kind}, which a command cannot hold. Call it directly.")
        if value.kind == "scalar":
            if not isinstance(argument, Unknown):
                input.scalar(argument)
                return np.asarray(argument).item()
            input.scalar(self._own(argument).example)
            return Number(argument.tag)
        if isinstance(argument, Unknown):
            argument = self._array(argument, value.dtype or argument.dtype, input.what)
        elif isinstance(data := input.check(argument), np.ndarray):
            argument = self._array(data, as_dtype(data.dtype), input.what)
        # As in a direct call, what the function may overwrite is a copy.
        array = argument.value if isinstance(argument, Barrier) else argument
        on_host = array is not None and array._allocation is self._host
        if on_host and value.effect == "write":
            self._slot_at(array._start if isinstance(array, DeviceArray) else array.offset).written = True
        if isinstance(array, DeviceArray) and (value.effect == "clobber" or (on_host and value.effect != "read")):
            argument = array.copy()
        return input.check(argument)

    def _result(self, value: Value, tag: str, arguments: Sequence[Any]) -> Any:
        if value.kind == "scalar":
            return Unknown(tag, self._rehearsal.value(tag), self)
        if value.dtype is not None and value.shape is not None and None not in value.shape:
            shape, dtype, raw = tuple(size or 0 for size in value.shape), value.dtype, False
        else:
            example = self._rehearsal.value(tag)
            if not isinstance(example, DeviceArray | Storage):
                raise ArgumentError(f"{tag} is {value.type}, which a command cannot hold. Call the function directly.")
            raw = isinstance(example, Storage)
            shape, dtype = (
                ((example.nbytes,), _BYTE) if isinstance(example, Storage) else (example.shape, example.dtype)
            )
            self.recording.measured.add(tag)
        if value.aliases is None:
            result = self._value(tag, shape, dtype)
            return result.storage if raw else result
        self.recording.types[tag] = shape, dtype
        home = arguments[value.aliases]
        home = home.value if isinstance(home, Barrier) else home
        if isinstance(home, DeviceArray) and (home.shape, home.dtype) == (shape, dtype) and not raw:
            return home[...]
        if value.kind != "tensor" or not (isinstance(home, Storage) or home.is_contiguous):
            raise ArgumentError(
                f"{tag} lies somewhere in an argument, which a command cannot follow. Call it directly."
            )
        return DeviceArray(home if isinstance(home, Storage) else home.storage, shape, dtype)

    def _add(
        self, kind: Any, inputs: tuple[Any, ...], form: str, caller: Any = None, results: tuple[str, ...] = ()
    ) -> None:
        tag = f"{caller.signature.name if caller else kind}.{len(self.recording.operations)}"
        text = f"{tag} = {kind} {form.format(*map(self._show, inputs))}"
        self.recording.operations.append(Step(tag, kind, inputs, results, caller, text))

    def _show(self, operand: Any) -> str:
        if type(operand) is not View:
            return operand.tag if type(operand) is Number else repr(operand)
        name, start, (shape, dtype) = operand.tag, operand.start, self.recording.types[operand.tag]
        if name == HOST:
            slot = self._slot_at(start)
            name, start, shape, dtype = slot.name, start - (slot.offset or 0), slot.shape, slot.dtype
        if (start, operand.layout, operand.dtype) == (0, Layout(shape), dtype):
            return name
        return f"{name}[{operand.dtype.name} {operand.layout}{f' from byte {start}' * bool(start)}]"

    def finish(self, returned: Any) -> None:
        def output(value: Any) -> Any:
            if isinstance(value, Unknown):
                return Number(self._own(value).tag)
            if isinstance(value, DeviceArray) and value._allocation is self._host:
                value = value.copy()  # the block is the command's own
            return self._view(value) if isinstance(value, DeviceArray | Storage) else value

        self.recording.returns = map_nested(output, returned)
        self._follow_host_data()
        for device in self._elsewhere:
            self._on(device)
        self.recording.device = self._guess()
        for at, stand_in in enumerate(self.stand_ins):  # scalars that only went to the VM have a row in the table too
            if isinstance(stand_in, Unknown) and not any(slot.position == at for slot in self.recording.slots):
                self._array(stand_in, as_dtype(stand_in.dtype), f"record(): the example for {stand_in.tag!r}")
                self.recording.slots[-1].packed = False


def _names(fn: Callable[..., Any], examples: Sequence[Any]) -> list[str]:
    """The name of each argument."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(examples)]
    if isinstance(fn, Function):
        names = [port.name or f"arg{at}" for at, port in enumerate(fn.signature.inputs)][: len(examples)]
    names += [f"arg{at}" for at in range(len(names), len(examples))]
    return [f"{name}_" if name == HOST else name for name in names]
