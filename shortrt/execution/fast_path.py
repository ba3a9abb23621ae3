"""A short path for calls whose cost is mostly the binding's own.

It serves a function of little work, which has finished when it returns. If no other thread
is using the device, and the arguments have passed their checks before and have no queued work on them, barriers
have nothing to order. Any other call, and every mistake, goes to `Caller.call`. Calling a Python function costs
2% of the whole here, hence the one long one.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from threading import get_ident
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import BITS
from shortrt.execution.arguments import Input, array_type
from shortrt.execution.caller import Caller
from shortrt.execution.direct import bare_upload, can_be_lent
from shortrt.execution.handles import exact_storage
from shortrt.execution.signature import Signature, Value
from shortrt.hal.allocation import Allocation
from shortrt.hal.lent_arrays import lend_array
from shortrt.hal.modules import call_error
from shortrt.hal.recording import recorders
from shortrt.hal.runtime import FAILURES, BufferView, ValueList
from shortrt.hal.spans import buffer
from shortrt.layout import Layout

# Argument buffers and the last result are kept from one call to the next, if they are small.
_KEEP_UP_TO = 64 << 10
_TAKEN_FROM = 8 << 10  # bytes of a result from which it pays to let `numpy` take its memory


class _Slot:
    """One tensor input, and the buffer that its host arguments reuse."""

    __slots__ = ("dtype", "host", "input", "lends", "ref", "shape", "type")

    def __init__(self, input: Input, value: Value) -> None:
        self.dtype, self.shape, self.type = input.host_dtype, value.shape, input.type
        self.input = input
        self.lends = _nbytes(value) > _KEEP_UP_TO
        self.host: Any = None  # the memory of the buffer view `ref`
        self.ref: Any = None


def _nbytes(value: Value) -> int:
    """The size of a tensor of fixed shape and whole-byte elements, else 0."""
    if value.dtype is None or value.shape is None or BITS[value.dtype] < 8 or value.is_index:
        return 0
    return prod(size or 0 for size in value.shape) * value.dtype.itemsize


def _qualifies(signature: Signature) -> bool:
    arrays, results = [value for value in signature.inputs if value.kind != "scalar"], signature.outputs
    if signature.small:
        are_plain = all(value.kind == "tensor" and value.dtype is not None and not value.is_index for value in results)
        is_known = signature.described and all(_nbytes(value) and value.effect == "read" for value in arrays)
        if results and are_plain and is_known:
            return True
    if len(results) != 1 or not (signature.small or not signature.fenced):
        return False
    # A foreign function's result could be part of a larger argument, which takes more to find out.
    limit, effect = (_KEEP_UP_TO, "read") if signature.described else (_nbytes(results[0]), "unknown")
    return 0 < _nbytes(results[0]) <= _KEEP_UP_TO and all(
        0 < _nbytes(value) <= limit and value.effect == effect for value in arrays
    )


def fixed_call(caller: Caller, signature: Signature) -> Callable[..., Any] | None:
    """`signature` is the caller's, or that with its dynamic axes fixed. Then the arguments' shapes must be those."""
    device, general, label = caller.device, caller.call, caller.entry.label
    if not device.is_cpu or not _qualifies(signature):
        return None
    foreign, result, pairs = (
        not signature.described,
        signature.outputs[0],
        zip(caller.inputs, signature.inputs, strict=True),
    )
    slots: list[Any] = [_Slot(input, value) if value.kind == "tensor" else input for input, value in pairs]
    context = home = caller.open_context()
    if signature.small:
        context = context.inline() or context
    if (signature.fenced or signature.small) and context.device.is_async:
        return None

    count, locks, held, lock = len(slots), device.locks, device.locks.held, context.lock
    invoke, function = context.vm.invoke, caller.entry.function
    no_fence = device.queue.no_fence.ref if signature.fenced else None  # a small function fails only by raising
    layout, nbytes, outputs = Layout([size or 0 for size in result.shape or ()]), _nbytes(result), ValueList(1)
    faults, is_foreseen = caller.entry.faults, len(signature.outputs) == 1 and nbytes > 0
    is_kept = is_foreseen and nbytes <= _KEEP_UP_TO  # by the list of outputs, until the next call
    is_stateful = signature.stateful
    may_be_taken = nbytes > _TAKEN_FROM and not foreign
    # The shape of a model's result may follow the values of its arguments, as that of NonZero does.
    sizes = list(layout.shape)
    may_vary = signature.unaligned and None in (caller.signature.outputs[0].shape or ())
    dtype: Any = result.dtype
    result_type = array_type(device, result.kind, dtype, caller.signature.outputs[0].shape, not foreign)
    host_inputs = None  # the argument list of a call on reused buffers alone
    freed, release = device.freed, partial(device.freed.append, nbytes)
    new, ndarray = object.__new__, np.ndarray

    def call(*args: Any, **named: Any) -> Any:
        nonlocal host_inputs, outputs
        if named:
            args = caller.in_order(args, named)
        if held or recorders or len(args) != count:
            return general(*args)
        me = get_ident()
        try:
            held[me] = ((), args) if foreign else (args, ())
            if len(held) > 1:
                raise _NotFast
            with lock:
                if is_stateful and home.last and not home.last.poll():
                    raise _NotFast
                inputs, at = None, 0
                if host_inputs is not None and type(args[0]) is ndarray:
                    for x in args:
                        slot = slots[at]
                        if type(x) is not ndarray or x.dtype is not slot.dtype or x.shape != slot.shape:
                            break
                        slot.host[...] = x
                        at += 1
                    else:
                        inputs = host_inputs
                if inputs is None:
                    inputs, at, reused = ValueList(count + 2), 0, 0
                    for x in args:
                        slot = slots[at]
                        at += 1  # noqa: SIM113 (enumerate is slower)
                        if type(slot) is not _Slot:
                            number = slot.scalar(x)
                            inputs.push_int(number) if type(number) is int else inputs.push_float(number)
                        elif type(x) is DeviceArray:
                            if x._type is not slot.type or x._allocation.writer or (foreign and x._allocation.readers):
                                raise _NotFast
                            inputs.push_ref(x._ref)
                        elif type(x) is not ndarray or x.dtype is not slot.dtype or x.shape != slot.shape:
                            raise _NotFast
                        elif slot.lends:
                            if not can_be_lent(x, slot.input):
                                raise _NotFast
                            inputs.push_ref(lend_array(device, x))
                        elif slot.host is not None:
                            slot.host[...] = x
                            inputs.push_ref(slot.ref)
                            reused += 1
                        else:
                            host, ref = bare_upload(device, x)
                            inputs.push_ref(ref)
                            if not foreign:  # which might keep or return it
                                slot.host, slot.ref = host, ref
                    if no_fence is not None:
                        inputs.push_ref(no_fence)
                        inputs.push_ref(no_fence)
                    if reused == count > 0:
                        host_inputs = inputs
                try:
                    invoke(function, inputs, outputs)
                except FAILURES as error:
                    raise call_error(label, error) from None
                made, status = outputs, faults and context.fault_of(faults)
                if not is_kept:
                    outputs = ValueList(1)
                ref = made.get_as_ref(0)
                if status or not is_foreseen or (may_vary and ref.deref(BufferView).shape != sizes):
                    event = device.queue.conclude(label, [status], ()) if status else None
                    return caller.direct.plain_results(made, event, args)
                array = new(DeviceArray)
                array._ref = ref
                if foreign:
                    array._memory = memory = ref.deref(BufferView).get_buffer().ref
                    for x in args:
                        if type(x) is DeviceArray and (x._memory or _memory_of(x)) == memory:
                            return DeviceArray(exact_storage(x), layout._shape, dtype)
                array._allocation = allocation = new(Allocation)  # as its constructor does
                allocation.device = device
                allocation.nbytes = nbytes
                allocation.origin = label
                allocation.view = ref
                allocation.release = release
                if may_be_taken:
                    allocation.is_own = True
                try:
                    while freed:
                        size = freed.pop()
                        device.counted_bytes -= size
                except IndexError:
                    pass
                device.counted_bytes = live = device.counted_bytes + nbytes
                if live > device.peak_bytes:
                    device.peak_bytes = live
                array._start = 0
                array._layout = layout
                array._dtype = dtype
                array._type = result_type
                array._storage = None
                return array
        except _NotFast:
            pass
        finally:
            held.pop(me, None)
            if locks.waiting:
                locks.wake()
        return general(*args)

    return call


def _memory_of(array: DeviceArray) -> Any:
    array._memory = buffer(exact_storage(array)).ref
    return array._memory


class _NotFast(Exception):
    """The arguments need the general path."""
