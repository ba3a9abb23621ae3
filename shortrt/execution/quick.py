"""A short path for calls whose cost is mostly the binding's own.

It applies to a function of fixed shapes that finishes before it returns, called while no other thread uses the
device, on arguments that nothing queued is using and that can be passed as they are. In that state barriers
have nothing to order. Any other call, and every mistake, goes to `Caller.call`.
"""

from collections.abc import Callable
from functools import cache
from math import prod
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.recording import recorders
from shortrt.dtypes import BITS, TO_HAL
from shortrt.execution.marshal import Passed, is_direct, view_ref
from shortrt.execution.results import Results
from shortrt.execution.signature import Value
from shortrt.hal.allocation import DEVICE_MEMORY, USAGE, Allocation
from shortrt.hal.device import Device
from shortrt.hal.modules import call_error
from shortrt.hal.runtime import FAILURES, BufferView, ValueList
from shortrt.layout import Layout

if TYPE_CHECKING:
    from shortrt.execution.function import Caller

# A host argument larger than this is not worth a buffer that stays allocated.
_REUSE_UP_TO = 256 << 10


def _is_fixed(value: Value) -> bool:
    return value.dtype is not None and BITS[value.dtype] >= 8 and value.shape is not None and None not in value.shape


@cache
def _array_type(device: Device, dtype: object, shape: object) -> object:
    """One object for each type of array, so that a check is one `is`."""
    return object()


class _Slot:
    """One tensor input."""

    __slots__ = ("device", "dtype", "host", "nbytes", "ref", "reusable", "shape", "type")

    def __init__(self, device: Device, value: Value) -> None:
        self.device = device
        self.dtype: Any = value.dtype
        self.shape: Any = value.shape
        self.nbytes: int = prod(self.shape) * self.dtype.itemsize
        self.type = _array_type(device, self.dtype, self.shape)
        self.reusable = value.effect == "read"  # else the program might keep or return the buffer
        self.host: Any = None  # the memory of the buffer `ref`
        self.ref: Any = None

    def accepts(self, array: DeviceArray) -> bool:
        allocation = array._allocation
        fits = allocation.device is self.device and array._dtype == self.dtype and array.shape == self.shape
        if fits and is_direct(array) and allocation.writer is None and not allocation.shared:
            view_ref(array)
            array._type = self.type
        return array._type is self.type

    def upload(self, data: Any) -> Any:
        memory = self.device._allocator.allocate_buffer(DEVICE_MEMORY, USAGE, self.nbytes)
        host, ref = (
            np.ndarray(self.shape, self.dtype, memory.map()),
            BufferView(memory, self.shape, TO_HAL[self.dtype]).ref,
        )
        host[...] = data
        if self.reusable:
            self.host, self.ref = host, ref
        return ref


def quick_call(caller: "Caller") -> Callable[..., Any] | None:
    """The short path for a function, if it can have one."""
    signature, device, general, label = caller.signature, caller.device, caller.call, caller.entry.label
    tensors = [value for value in (*signature.inputs, *signature.outputs) if value.kind != "scalar"]
    if not device._is_cpu or not all(_is_fixed(value) and 0 not in (value.shape or ()) for value in tensors):
        return None
    effects = {value.effect for value in signature.inputs if value.kind != "scalar"}
    if (signature.fenced and not signature.small) or not effects <= {"read", "unknown"}:
        return None
    if not signature.outputs or any(value.kind == "scalar" for value in signature.outputs):
        return None
    slots: list[Any] = [_Slot(device, i.value) if i.value.kind == "tensor" else i for i in caller.inputs]
    made = [_Slot(device, value) for value in signature.outputs]
    foreign = "unknown" in effects
    # A foreign function could return part of a larger argument, which takes more to detect.
    limit = min(_REUSE_UP_TO, *(slot.nbytes for slot in made)) if foreign else _REUSE_UP_TO
    if foreign and any(type(slot) is _Slot and slot.nbytes > limit for slot in slots):
        return None
    plain = len(made) == 1 and not foreign
    context = caller.open_context()
    if signature.small:
        context = context.inline() or context
    if signature.fenced and context.device._is_async:
        return None

    count, turns, held, lock = len(slots), device._turns, device._turns.held, context.lock
    invoke, function = context.vm.invoke, caller.entry.function
    no_fence = device._queue.no_fence.ref if signature.fenced else None
    result = made[0]
    layout, dtype, nbytes, result_type = Layout(result.shape), result.dtype, result.nbytes, result.type
    new, ndarray = object.__new__, np.ndarray

    def run(args: tuple[Any, ...]) -> Any:
        """The results, or None if the arguments need the general path."""
        inputs, at = ValueList(count + 2), 0
        for argument in args:
            slot = slots[at]
            at += 1
            if type(slot) is not _Slot:
                number = slot.scalar(argument)
                inputs.push_int(number) if type(number) is int else inputs.push_float(number)
            elif type(argument) is DeviceArray:
                allocation = argument._allocation
                if allocation.writer or (foreign and allocation.readers):
                    return None
                if argument._type is not slot.type and not slot.accepts(argument):
                    return None
                inputs.push_ref(argument._ref)
            elif type(argument) is not ndarray or argument.dtype is not slot.dtype or argument.shape != slot.shape:
                return None
            elif slot.host is not None:
                slot.host[...] = argument
                inputs.push_ref(slot.ref)
            elif slot.nbytes <= limit:
                inputs.push_ref(slot.upload(argument))
            else:
                return None
        if no_fence:
            inputs.push_ref(no_fence)
            inputs.push_ref(no_fence)
        outputs = ValueList(1)
        try:
            invoke(function, inputs, outputs)
        except FAILURES as error:
            raise call_error(label, error) from None
        if not plain:
            return collect(args, outputs)
        array = new(DeviceArray)
        array._ref = ref = outputs.get_as_ref(0)
        array._allocation = Allocation(device, ref.deref(BufferView).get_buffer(), nbytes, label)
        array._start = 0
        array._layout = layout
        array._dtype = dtype
        array._type = result_type
        array._storage = None
        return array

    def collect(args: tuple[Any, ...], outputs: Any) -> Any:
        passed = [Passed(i, x) for i, x in zip(caller.inputs, args, strict=True) if type(x) is DeviceArray]
        return Results(device, label, None, passed).collect(signature, outputs, ())

    def call(*args: Any, **named: Any) -> Any:
        if not (named or held or recorders or context.last) and len(args) == count:
            me = get_ident()
            try:
                held[me] = ((), args) if foreign else (args, ())
                if len(held) == 1:
                    with lock:
                        if (results := run(args)) is not None:
                            return results
            finally:
                held.pop(me, None)
                if turns.waiting:
                    turns.wake()
        return general(*args, **named)

    return call
