"""Calls whose arrays can all be passed as they are, which is nearly every call.

There is nothing to gather, separate or write back, so this skips `marshal`. `call` gives `INDIRECT` for any other.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, uploaded, wrap
from shortrt.arrays.creation import shared
from shortrt.dtypes import BITS, TO_HAL, Array
from shortrt.execution.arguments import Input
from shortrt.execution.handles import exact_storage, view_ref
from shortrt.execution.marshal import Passed
from shortrt.execution.results import Results
from shortrt.execution.signature import Signature, Value
from shortrt.hal.allocation import ALIGNMENT, DEVICE_MEMORY, USAGE, Allocation
from shortrt.hal.backend import Backend
from shortrt.hal.copies import is_idle
from shortrt.hal.locks import Locked
from shortrt.hal.modules import Context, Entry
from shortrt.hal.recycling import SMALLEST
from shortrt.hal.runtime import BufferView, ValueList
from shortrt.hal.spans import buffer
from shortrt.layout import Layout

INDIRECT = object()

_layout = lru_cache(maxsize=1024)(Layout)


def bare_upload(device: Backend, data: Array) -> tuple[Array, Any]:
    """A copy on a CPU device that no array owns: its memory, and a reference to its buffer view."""
    memory = device.allocator.allocate_buffer(DEVICE_MEMORY, USAGE, data.nbytes)
    host = np.ndarray(data.shape, data.dtype, memory.map())
    host[...] = data
    return host, BufferView(memory, data.shape, TO_HAL[data.dtype]).ref


class Direct:
    def __init__(self, device: Backend, entry: Entry, signature: Signature, inputs: Sequence[Input]) -> None:
        self._device, self._entry, self._signature, self._inputs = device, entry, signature, inputs
        self._effects = [value.effect for value in signature.inputs]
        arrays = {value.effect for value in signature.inputs if value.kind != "scalar"}
        self._foreign = "unknown" in arrays or not signature.described
        self._must_be_apart = "write" in arrays or {"read", "unknown"} <= arrays
        self._plain_results = (not self._foreign or len(signature.outputs) == 1) and all(
            value.kind == "tensor" and value.dtype is not None and not value.is_index for value in signature.outputs
        )

    def call(self, context: Context, arguments: list[Any]) -> Any:
        """Call with checked arguments."""
        device, inputs, nbytes = self._device, ValueList(len(arguments) + 2), 0
        reads: list[Any] = []
        writes: list[Any] = []
        for at, x in enumerate(arguments):
            kind = type(x)
            if kind is DeviceArray:
                effect = self._effects[at]
                if x._type is not self._inputs[at].type or effect == "clobber":
                    return INDIRECT
                inputs.push_ref(x._ref)
                (reads if effect == "read" else writes).append(x)
            elif kind is int:
                inputs.push_int(x)
            elif kind is float:
                inputs.push_float(x)
            elif kind is not np.ndarray or x.dtype is not self._inputs[at].host_dtype:
                return INDIRECT
            elif device.is_cpu and 0 < x.nbytes < SMALLEST:
                inputs.push_ref(bare_upload(device, x)[1])
            elif not device.is_async and self._effects[at] == "read" and _can_be_lent(x):
                arguments[at] = x = shared(x, None, device)  # the call has ended before the caller can change it
                inputs.push_ref(view_ref(x))
                reads.append(x)
            else:
                arguments[at] = x = uploaded(device, x, "an argument")
                inputs.push_ref(view_ref(x))
                writes.append(x)
                nbytes += x.nbytes
        if self._must_be_apart and writes:
            allocations = {x._allocation for x in (*reads, *writes) if not x._allocation.shared}
            if len(allocations) < len(reads) + len(writes):
                return INDIRECT
        with Locked(device.locks, reads, writes):
            if self._signature.small and device.is_async and is_idle(reads, writes):
                context = context.inline() or context
            outputs, event = context.invoke(self._entry, inputs, reads, writes)
            if nbytes and event is not None:
                device.queue.charge(event, nbytes)
            if not self._plain_results or (self._foreign and _may_alias(outputs, writes)):
                passed = [
                    Passed(i, x) if type(x) is DeviceArray else None
                    for i, x in zip(self._inputs, arguments, strict=True)
                ]
                results = Results(device, self._entry.label, event, [each for each in passed if each is not None])
                return results.collect(self._signature, outputs, passed)
            found = []
            for at, value in enumerate(self._signature.outputs):
                found.append(array := self._result(value, outputs.get_as_object(at, BufferView), arguments))
                if event is not None and array._ref is not None:
                    device.queue.produces(event, array._allocation, device.is_cpu)
        return found[0] if len(found) == 1 else tuple(found) or None

    def _result(self, value: Value, view: Any, arguments: list[Any]) -> DeviceArray:
        dtype: Any = value.dtype
        layout = _layout(tuple(view.shape))
        if value.aliases is not None and type(home := arguments[value.aliases]) is DeviceArray:
            array = wrap(home._allocation, home._start + (home._layout._offset * BITS[home._dtype] >> 3), layout, dtype)
            array._ref = None
            return array
        array = wrap(Allocation(self._device, view.get_buffer(), view.byte_length, self._entry.label), 0, layout, dtype)
        array._ref, array._type = view.ref, True
        return array


def _can_be_lent(data: Array) -> bool:
    return data.size > 0 and data.flags.c_contiguous and not data.ctypes.data % ALIGNMENT


def _may_alias(outputs: Any, arguments: list[DeviceArray]) -> bool:
    """Whether the one result of a foreign function could be the memory of an argument."""
    view = outputs.get_as_object(0, BufferView)
    nbytes, memory = view.byte_length, view.get_buffer().ref
    return any(x.nbytes > nbytes or (x.nbytes == nbytes and buffer(exact_storage(x)).ref == memory) for x in arguments)
