"""Turning what the VM returns into arrays, storage and numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, wrap
from shortrt.dtypes import BITS, FROM_HAL, DType, kind
from shortrt.errors import DeviceError
from shortrt.execution.handles import exact_storage
from shortrt.execution.marshal import Passed, gathered
from shortrt.execution.signature import Signature, Value
from shortrt.hal.allocation import Allocation, is_marked
from shortrt.hal.backend import Backend
from shortrt.hal.events import Event
from shortrt.hal.runtime import BufferView, ValueList, rt
from shortrt.hal.spans import buffer
from shortrt.layout import Layout

_BYTE = np.dtype(np.uint8)
_ANY = Value(None, "any")


class Results:
    """The results of one call. One that is an argument's memory, or another result's, shares its barriers."""

    __slots__ = ("_device", "_event", "_label", "_made", "_suspects")

    def __init__(self, device: Backend, label: str, event: Event | None, arguments: Sequence[Passed]) -> None:
        self._device = device
        self._label = label
        self._event = event
        self._suspects = [passed for passed in arguments if passed.effect != "read"]
        self._made: list[Allocation] = []

    def collect(self, signature: Signature, outputs: Any, values: Sequence[Any]) -> Any:
        found = [self._value(value, outputs, at, values) for at, value in enumerate(signature.outputs)]
        return found[0] if len(found) == 1 else tuple(found) or None

    def _value(self, value: Value, outputs: Any, at: int, values: Sequence[Any] = ()) -> Any:
        if value.kind == "tensor":
            view = outputs.get_as_object(at, BufferView) if value.shape is not None else outputs.get_variant(at)
        else:
            view = outputs.get_variant(at)
        if isinstance(view, int | float):
            self._check()
            return view if value.dtype is None else scalar_result(view, value.dtype)
        if isinstance(view, rt.VmRef):
            kinds = (BufferView, rt.HalBuffer, rt.VmBuffer, ValueList)
            view = next((view.deref(known) for known in kinds if view.isinstance(known)), view)
        declared: Any = None if value.aliases is None else values[value.aliases]
        if isinstance(view, BufferView | rt.HalBuffer):
            if raw := isinstance(view, rt.HalBuffer):
                found = view, view.byte_length(), Layout(view.byte_length()), _BYTE
            else:
                found = view.get_buffer(), view.byte_length, Layout(view.shape), self._dtype(view, value)
            # A tensor starts where its argument does, but a reference may be to any part of it.
            anywhere = declared is not None and value.dtype is None and found[1]
            array = self._part_of([declared], *found) if anywhere else self._array(*found, declared)
            return array.storage if raw else array
        if isinstance(view, ValueList):
            return [self._value(_ANY, view, item) for item in range(len(view))]
        self._check()
        return bytes(view) if isinstance(view, rt.VmBuffer) else view

    def _check(self) -> None:
        """A result that is no array is read here and now, so it cannot hold a fault for later."""
        if self._event is not None:
            self._event.check()

    def _dtype(self, view: Any, value: Value) -> DType:
        found = FROM_HAL.get(view.element_type)
        if value.dtype is not None and BITS[value.dtype] == (view.element_type & 0xFF):
            return value.dtype  # the HAL's type has lost the sign
        if found is None:
            raise DeviceError(f"{self._label} returned elements of HAL type {view.element_type:#x}, which NumPy lacks.")
        return found

    def _array(self, memory: Any, nbytes: int, layout: Layout, dtype: DType, declared: Passed | None) -> DeviceArray:
        if nbytes:
            if declared is not None:
                return _alias(declared, 0, layout, dtype)
            for allocation in self._made:
                if allocation.buffer.ref == memory.ref:
                    return wrap(allocation, 0, layout, dtype)
            for passed in self._suspects:
                if passed.array.nbytes == nbytes and buffer(exact_storage(passed.array)).ref == memory.ref:
                    return _alias(passed, 0, layout, dtype)
            if hosts := self._hosts_of(memory, nbytes):
                return self._part_of(hosts, memory, nbytes, layout, dtype)
        return wrap(self._adopt(memory, nbytes), 0, layout, dtype)

    def _adopt(self, memory: Any, nbytes: int) -> Allocation:
        allocation = Allocation(self._device, memory, nbytes, self._label)
        self._made.append(allocation)
        if self._event is not None:
            self._device.queue.produces(self._event, [allocation], self._device.is_cpu)
        return allocation

    def _hosts_of(self, memory: Any, nbytes: int) -> list[Passed]:
        """The arguments that a result may be a part of."""
        larger = [p for p in self._suspects if (p.raw or p.input.value.effect == "unknown") and p.array.nbytes > nbytes]
        for passed in larger:
            passed.array._allocation.mark_as_argument()
        return larger if larger and is_marked(self._device, memory) else []

    def _part_of(self, hosts: list[Passed], memory: Any, nbytes: int, layout: Layout, dtype: DType) -> DeviceArray:
        offset, total = _place(memory)
        places = [(passed, *_place(buffer(exact_storage(passed.array)))) for passed in hosts]
        fitting = [
            (p, offset - at) for p, at, size in places if size == total and 0 <= offset - at <= p.array.nbytes - nbytes
        ]
        if len(fitting) == 1:
            return _alias(*fitting[0], layout, dtype)
        # There is no telling whose it is, so it becomes a copy before anything else can change it.
        return gathered(wrap(self._adopt(memory, nbytes), 0, layout, dtype)).wait()


def _place(memory: Any) -> tuple[int, int]:
    """A buffer's offset in its allocation, and that allocation's size."""
    offset, total = re.findall(r"at offset (\d+) into (\d+)", repr(memory))[0]
    return int(offset), int(total)


def _alias(passed: Passed, offset: int, layout: Layout, dtype: DType) -> DeviceArray:
    """A result in an argument's memory: in the caller's array, even if the call worked on a copy of it."""
    home = passed.home
    if home is not None and (home.shape, home.dtype, offset) == (layout.shape, dtype, 0):
        return home._with(home._layout)
    storage = (home if home is not None and home.is_contiguous else passed.array).storage
    return wrap(storage._allocation, storage.offset + offset, layout, dtype)


def scalar_result(number: int | float, dtype: DType) -> bool | int | float:
    """The VM widens small integers and knows no signs."""
    if isinstance(number, float):
        return number
    bits = 1 if kind(dtype) == "b" else BITS[dtype]
    number &= (1 << bits) - 1
    if kind(dtype) == "f":
        return float(np.array(number, f"u{dtype.itemsize}").view(dtype))
    if kind(dtype) == "i":
        return number - (number >> bits - 1 << bits)
    return bool(number) if bits == 1 else number
