"""The short path on a GPU: a call of a model whose shapes come again queues a recorded command buffer."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray, dense, uploaded, wrap
from shortrt.execution.arguments import Input, check_axes
from shortrt.execution.caller import Caller
from shortrt.execution.signature import Value
from shortrt.hal import copies
from shortrt.hal.backend import Backend
from shortrt.hal.gpu_pool import gpu_pool
from shortrt.hal.gpu_tapes import Form, GpuTape, can_be_replayed
from shortrt.hal.locks import Locked
from shortrt.hal.recording import recorders
from shortrt.hal.runtime import FAILURES
from shortrt.hal.spans import Span

# What the tapes of one function may hold. A call that needs more by itself is too long to gain from a replay.
_MOST_TAPES, _MOST_BYTES = 32, 256 << 20
_KEPT_COUNTS = 256
# How many calls with some shapes take the general path first. Making a graph costs as much as several of those.
_LEAST_PATIENCE, _MOST_PATIENCE = 2, 64

Shapes = tuple[tuple[int, ...], ...]


def replaying_call(caller: Caller) -> Callable[..., Any] | None:
    """What to call in place of `Caller.call`, if the function can be replayed."""
    signature = caller.signature
    # An argument that is written may be a large cache, which would have to be copied in and out.
    only_reads = all(value.effect == "read" for value in signature.inputs)
    if only_reads and can_be_replayed(caller.open_context(), caller.entry):
        return _Replays(caller).call
    return None


class _Replays:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._tapes: dict[Shapes, GpuTape] = {}  # oldest first
        self._counts: Counter[Shapes] = Counter()  # of the calls that found no tape
        self._patience = _LEAST_PATIENCE  # which doubles whenever a tape has to make room

    def call(self, /, *args: Any, **named: Any) -> Any:
        caller = self._caller
        if named or len(args) != len(caller.inputs):
            args = caller.in_order(args, named)
        if recorders:
            return caller.call(*args)
        arguments = list(map(Input.check, caller.inputs, args))
        if all(map(_can_be_copied, arguments, caller.inputs)):
            shapes = tuple([x.shape for x in arguments])
            if tape := self._tapes.get(shapes) or self._learn(shapes, arguments):
                return self._replay(tape, arguments)
        return caller.call(*arguments)

    def _learn(self, shapes: Shapes, arguments: Sequence[Any]) -> GpuTape | None:
        """Count a call that has no tape, and make one when it is due. Shapes that cannot have one are tried once."""
        caller, context = self._caller, self._caller.open_context()
        check_axes(caller.signature, caller.inputs, arguments)
        with Locked(caller.device.locks, (), ()), context.lock:
            if len(self._counts) >= _KEPT_COUNTS:
                self._counts.clear()
            self._counts[shapes] += 1
            if self._counts[shapes] != self._patience + 1 or sum(x.nbytes for x in arguments) > _MOST_BYTES:
                return None
            try:
                tape = GpuTape(context, caller.entry, [Form(x.shape, x.dtype) for x in arguments])
            except FAILURES:  # If that is an error of the call itself, the general path raises it.
                return None
            if tape.nbytes > _MOST_BYTES:
                return None
            self._make_room(tape)
            self._tapes[shapes] = tape
        return tape

    def _make_room(self, new: GpuTape) -> None:
        tapes = self._tapes
        # These keep alive an arena that the program has since replaced with a larger one.
        for shapes in [shapes for shapes, tape in tapes.items() if tape.arena_bytes < new.arena_bytes]:
            del tapes[shapes], self._counts[shapes]
        while len(tapes) >= _MOST_TAPES or sum(tape.nbytes for tape in tapes.values()) + new.nbytes > _MOST_BYTES:
            del tapes[next(iter(tapes))]
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self._counts.clear()

    def _replay(self, tape: GpuTape, arguments: Sequence[Any]) -> Any:
        caller, context, device = self._caller, self._caller.open_context(), self._caller.device
        with Locked(device.locks, [x for x in arguments if type(x) is DeviceArray], ()), ExitStack() as stages:
            results = list(map(self._new_result, tape.result_shapes, caller.signature.outputs))
            sources = _within_reach(device, arguments, stages)
            event = tape.replay(context, sources, [y.storage for y in results])
        if event:
            device.queue.charge(event, tape.nbytes)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _new_result(self, shape: tuple[int, ...], value: Value) -> DeviceArray:
        assert value.dtype is not None
        layout, nbytes = dense(shape, value.dtype)
        return wrap(gpu_pool(self._caller.device).allocate(nbytes, self._caller.entry.label), 0, layout, value.dtype)


def _can_be_copied(x: Any, input: Input) -> bool:
    """Whether a checked argument is one run of the bytes that the program takes, or can be made one on the host."""
    if type(x) is DeviceArray:
        return x.is_contiguous and input.host_dtype is not None and bool(x._allocation.origin)
    return type(x) is np.ndarray and input.host_dtype is not None and x.dtype == input.host_dtype


def _within_reach(device: Backend, arguments: Sequence[Any], stages: ExitStack) -> list[Span]:
    """The memory from which the device can copy each argument. Small ndarrays share one staging buffer."""
    arrays = [x for x in arguments if type(x) is np.ndarray]
    if not 0 < sum(x.nbytes for x in arrays) <= copies.CHUNK:
        return [(uploaded(device, x, "an argument") if type(x) is np.ndarray else x).storage for x in arguments]
    staged = iter(stages.enter_context(copies.staged(device, arrays)))
    return [next(staged) if type(x) is np.ndarray else x.storage for x in arguments]
