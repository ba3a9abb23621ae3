"""Calls whose arrays can all be passed as they are, which is nearly every call.

There is nothing to gather, separate or write back, so this skips `marshal`. `call` gives `INDIRECT` for any other.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, dense, uploaded, wrap
from shortrt.dtypes import BITS, TO_HAL, Array
from shortrt.execution.arguments import Input, array_type
from shortrt.execution.handles import exact_storage, is_direct, view_ref
from shortrt.execution.lending import LEND_FROM, Patience
from shortrt.execution.marshal import Passed
from shortrt.execution.racing import Race, Races, start
from shortrt.execution.results import Results
from shortrt.execution.signature import Signature
from shortrt.hal.allocation import ALIGNMENT, Allocation, filled_buffer
from shortrt.hal.backend import Backend
from shortrt.hal.copies import is_idle
from shortrt.hal.events import Event
from shortrt.hal.lent_arrays import lend_array
from shortrt.hal.locks import Locked
from shortrt.hal.modules import Context, Entry
from shortrt.hal.queue import running_task
from shortrt.hal.recycling import SMALLEST
from shortrt.hal.runtime import BufferView, ValueList
from shortrt.hal.spans import buffer

INDIRECT = object()

_new = object.__new__


def bare_upload(device: Backend, data: Array) -> tuple[Array, Any]:
    """A copy on a CPU device that no array owns: its memory, and a reference to its buffer view."""
    host, memory = filled_buffer(device, data)
    return host, BufferView(memory, data.shape, TO_HAL[data.dtype]).ref


class Direct:
    def __init__(self, context: Context, entry: Entry, signature: Signature, inputs: Sequence[Input]) -> None:
        device = context.device
        self._device, self._entry, self._signature, self._inputs = device, entry, signature, inputs
        has_choice = device.is_cpu and device.is_async and (not signature.stateful or context.can_share_state)
        self.races = Races(signature) if has_choice and signature.is_model else None
        self._patience = Patience(signature)
        self._effects = [value.effect for value in signature.inputs]
        arrays = {value.effect for value in signature.inputs if value.kind != "scalar"}
        self._foreign = "unknown" in arrays or not signature.described
        self._must_be_apart = "write" in arrays or {"read", "unknown"} <= arrays
        # A foreign function's results have yet to be checked against the types that it declares.
        self._outputs: list[tuple[Any, int | None, object]] = [
            (x.dtype, x.aliases, self._foreign or array_type(device, x.kind, x.dtype, x.shape, True))
            for x in signature.outputs
        ]
        self._plain_results = (not self._foreign or len(signature.outputs) == 1) and all(
            value.kind == "tensor" and value.dtype is not None and not value.is_index for value in signature.outputs
        )

    def call(self, context: Context, arguments: list[Any]) -> Any:
        """Call with checked arguments."""
        reads: list[Any] = []
        writes: list[Any] = []
        lendable: list[int] = []  # the places of the ndarrays that kernels could read in place
        lendable_bytes = 0
        for at, x in enumerate(arguments):
            kind, input, effect = type(x), self._inputs[at], self._effects[at]
            if kind is DeviceArray:
                if effect == "clobber" or (x._type is not input.type and not _is_readable_in_place(x, input)):
                    return INDIRECT
                (reads if effect == "read" else writes).append(x)
            elif kind is np.ndarray and x.dtype is input.host_dtype:
                if x.nbytes >= LEND_FROM and can_be_lent(x, input):
                    lendable.append(at)
                    lendable_bytes += x.nbytes
            elif kind is not int and kind is not float:
                return INDIRECT
        if writes:
            if self._must_be_apart and not _are_apart(reads, writes):
                return INDIRECT
            if any(x._allocation.shared for x in writes):  # an ndarray may be that very memory
                lendable = []
        device, lends = self._device, not self._device.is_async
        with Locked(device.locks, reads, writes):
            race = None
            if not lends and (not (reads or writes) or is_idle(reads, writes)):
                is_small, race = self._choose(context, arguments)
                inline = context.inline() if is_small else None
                lends = inline is not None or self._patience.allows(lendable_bytes)
                context = inline or context
            lent, started = set(lendable if lends else ()), start()
            results, event = self._invoke(context, arguments, reads, writes, lent)
        if race and not context.device.is_async:
            race.ran(started, is_inline=True)
        elif race and event:
            race.queued(started, event)
        if lendable and event is not None and context.device.is_async:
            self._patience.note(event, started.clock, lendable_bytes)
            if lent:
                event.wait()  # a failure raises when a result is read, as it does after any other call
        return results

    def _choose(self, context: Context, arguments: list[Any]) -> tuple[bool, Race | None]:
        """Whether a call on idle arguments is to run on this thread, and the race in which to enter its time."""
        if self._signature.stateful and context.last and not context.last.poll():
            return False, None
        # Other threads and tasks have a use for the time that a queued call leaves them.
        if self.races is None or len(self._device.locks.held) > 1 or running_task():
            return self._signature.is_small(arguments), None
        race = self.races.find(arguments)
        return race.runs_inline(), race

    def _invoke(
        self, context: Context, arguments: list[Any], reads: list[Any], writes: list[Any], lent: set[int]
    ) -> tuple[Any, Event | None]:
        device, inputs, nbytes = self._device, ValueList(len(arguments) + 2), 0
        for at, x in enumerate(arguments):
            kind = type(x)
            if kind is DeviceArray:
                inputs.push_ref(x._ref if x._type else view_ref(x))
            elif kind is int:
                inputs.push_int(x)
            elif kind is float:
                inputs.push_float(x)
            elif at in lent:
                inputs.push_ref(lend_array(device, x))
            elif device.is_cpu and 0 < x.nbytes < SMALLEST:
                inputs.push_ref(bare_upload(device, x)[1])
            else:
                arguments[at] = x = uploaded(device, x, "an argument")
                inputs.push_ref(view_ref(x))
                writes.append(x)
                nbytes += x.nbytes
        outputs, event = context.invoke(self._entry, inputs, reads, writes, arguments if lent else None)
        if nbytes and event is not None:
            device.queue.charge(event, nbytes)
        if not self._plain_results or (self._foreign and _may_alias(outputs, writes)):
            passed = [
                Passed(i, x) if type(x) is DeviceArray else None for i, x in zip(self._inputs, arguments, strict=True)
            ]
            results = Results(device, self._entry.label, event, [each for each in passed if each is not None])
            return results.collect(self._signature, outputs, passed), event
        return self.plain_results(outputs, event, arguments), event

    def plain_results(self, outputs: Any, event: Event | None, arguments: Sequence[Any]) -> Any:
        """The results of a function that gives only tensors, which alias nothing that it does not declare."""
        device, label, is_own = self._device, self._entry.label, not self._foreign
        found, made = [], []
        for at, (dtype, aliases, kind) in enumerate(self._outputs):
            ref = outputs.get_as_ref(at)
            layout, nbytes = dense(tuple(ref.deref(BufferView).shape), dtype)
            if aliases is not None and type(home := arguments[aliases]) is DeviceArray:
                first = home._start + (home._layout._offset * BITS[home._dtype] >> 3)
                found.append(wrap(home._allocation, first, layout, dtype))
                continue
            allocation = _new(Allocation)  # as its constructor does, but the buffer is left for whoever needs it
            allocation.device, allocation.nbytes, allocation.origin = device, nbytes, label
            allocation.view, allocation.is_own = ref, is_own
            allocation.release = device.account(nbytes)
            array = wrap(allocation, 0, layout, dtype)
            array._ref, array._type, array._memory = ref, kind, None
            found.append(array)
            made.append(allocation)
        if event is not None:
            device.queue.produces(event, made, device.is_cpu)
        return found[0] if len(found) == 1 else tuple(found) or None


def can_be_lent(data: Array, input: Input) -> bool:
    flags = data.flags
    if not (input.device.is_cpu and input.value.effect == "read" and flags.c_contiguous):
        return False
    return flags.aligned if input.alignment <= data.dtype.alignment else not data.ctypes.data % input.alignment


def _is_readable_in_place(array: DeviceArray, input: Input) -> bool:
    """For a function that takes views which are not aligned enough for others."""
    if input.alignment == ALIGNMENT or input.value.effect != "read" or not array._allocation.origin:
        return False
    return is_direct(array, input.alignment)


def _are_apart(reads: list[DeviceArray], writes: list[DeviceArray]) -> bool:
    allocations = {x._allocation for x in (*reads, *writes) if not x._allocation.shared}
    return len(allocations) == len(reads) + len(writes)


def _may_alias(outputs: Any, arguments: list[DeviceArray]) -> bool:
    """Whether the one result of a foreign function could be the memory of an argument."""
    view = outputs.get_as_object(0, BufferView)
    nbytes, memory = view.byte_length, view.get_buffer().ref
    return any(x.nbytes > nbytes or (x.nbytes == nbytes and buffer(exact_storage(x)).ref == memory) for x in arguments)
