"""One call of a model on a GPU as a command buffer that can be queued again and again. On CUDA that is a graph.

A graph has its addresses built in. So a tape has buffers of its own, and each replay copies the arguments into those
and the results out of them, on the device.

All tapes of a program work in its arena, as its other calls do, without asking whether that is free. Nothing in the
arena outlives a command buffer, and a GPU runs one at a time: on Vulkan because `Queue` keeps all work in order, and
on CUDA and HIP because IREE has one stream.
"""

import operator
from collections.abc import Iterator, Sequence
from itertools import repeat, starmap
from math import prod
from typing import Any, NamedTuple

from shortrt.dtypes import DType, byte_count
from shortrt.formats.vmfb.module import FOOTPRINT, PREPARE, QUEUE_REPLAY
from shortrt.hal.allocation import allocate, whole_words
from shortrt.hal.backend import Backend
from shortrt.hal.device import recorder_of
from shortrt.hal.events import Event
from shortrt.hal.faults import NO_INPUTS, STATUS_BYTES
from shortrt.hal.modules import Context, Entry
from shortrt.hal.runtime import BufferView, ValueList, rt, value_list
from shortrt.hal.spans import Span, buffer, buffer_view, span
from shortrt.hal.tapes import can_be_taped

_STATUS_BLOCK = 4096  # bytes that are allocated at once, since pinned memory is slow to get and to free


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return byte_count(prod(self.shape), self.dtype)


def can_be_replayed(context: Context, entry: Entry) -> bool:
    """Only a model's own function. That of a command may be in a model's context too, and queues several pieces."""
    models = [module for module in context.modules if module.vm.lookup_function(PREPARE) is not None]
    return any(entry.symbol == f"{model.info.name}.main$async" for model in models) and can_be_taped(context)


class GpuTape:
    def __init__(self, context: Context, entry: Entry, arguments: Sequence[Form]) -> None:
        """Record a call with such arguments, within the context's lock. Nothing runs, and no state changes.

        It raises what IREE does if the call would, or if the host has to wait for the device in the middle of it.
        """
        self._device = device = context.device
        find = context.modules[0].vm.lookup_function
        self._entry = entry._replace(function=find(QUEUE_REPLAY))
        self._slots = [_own_memory(device, form.nbytes) for form in arguments]
        self._status = _own_memory(device, STATUS_BYTES)._allocation
        self._statuses: Iterator[Span] = iter(())  # that no call has had yet
        views = [buffer_view(slot, *form).ref for slot, form in zip(self._slots, arguments, strict=True)]

        tape, setting, outputs, sizes = ValueList(1), ValueList(3), ValueList(2), ValueList(2)
        setting.push_list(tape)
        setting.push_ref(recorder_of(device).ref)
        setting.push_ref(self._status.buffer)
        inputs = value_list([*views, device.queue.no_fence, device.queue.no_fence])
        calls = [
            (context.vm.invoke, find(PREPARE), setting, ValueList(0)),
            (context.vm.invoke, entry.function, inputs, outputs),
            (context.vm.invoke, find(FOOTPRINT), NO_INPUTS, sizes),
        ]
        list(starmap(operator.call, calls))  # in one step, or after Ctrl-C a call that is to run might only record

        self._commands = tape.get_as_ref(0)
        results = [outputs.get_as_object(at, BufferView) for at in range(len(outputs))]
        self._results = [view.get_buffer() for view in results]
        self.result_shapes = [tuple(view.shape) for view in results]
        self.nbytes: int = sizes.get_variant(0) + sum(slot.nbytes for slot in self._slots)  # without the arena
        self.arena_bytes: int = sizes.get_variant(1)

    def __del__(self) -> None:
        if self._device.enter:  # its graph is destroyed next, by whichever thread lets go of it
            self._device.enter()

    def replay(self, context: Context, arguments: Sequence[Span], results: Sequence[Span]) -> Event | None:
        """Queue the call, within the caller's lock. Each span starts with the bytes of an argument or a result."""
        device = self._device
        if device.enter:
            device.enter()
        copy_in, copy_out = rt.HalCommandBuffer(device.hal), rt.HalCommandBuffer(device.hal)
        for given, slot in zip(arguments, self._slots, strict=True):
            if slot.nbytes:
                copy_in.copy(given._allocation.buffer, slot._allocation.buffer, given.offset, 0, slot.nbytes)
        for computed, result in zip(self._results, results, strict=True):
            if result.nbytes:
                copy_out.copy(computed, result._allocation.buffer, 0, result.offset, result.nbytes)
        status = self._status.buffer
        if self._entry.faults:  # The host may read a call's status when later calls have run, so each has its own.
            status = self._new_status()
            copy_in.fill(self._status.buffer, bytes(STATUS_BYTES), 0, STATUS_BYTES)
            copy_out.copy(self._status.buffer, status, 0, 0, STATUS_BYTES)
        copy_in.end()
        copy_out.end()
        inputs = value_list([copy_in, self._commands, copy_out, status])
        return context.invoke(self._entry, inputs, arguments, results, lent=self)[1]

    def _new_status(self) -> Any:
        while (status := next(self._statuses, None)) is None:
            block = allocate(self._device, 0, "", host=True, room=_STATUS_BLOCK)
            self._statuses = map(span, repeat(block), range(0, _STATUS_BLOCK, STATUS_BYTES), repeat(STATUS_BYTES))
        return buffer(status)


def _own_memory(device: Backend, nbytes: int) -> Span:
    """Like a program's other temporaries, it stays out of `Device.memory()`."""
    return span(allocate(device, 0, "", room=whole_words(nbytes)), 0, nbytes)
