"""The shortest path: a short call of a model runs the commands of an earlier one again, on the same buffers.

Its arguments are copied into those, and its results out of them. Calling a Python function costs 2% of the whole
here, hence the one long one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import BITS, Array
from shortrt.execution.arguments import check_axes
from shortrt.execution.caller import Caller
from shortrt.execution.direct import bare_upload
from shortrt.execution.handles import view_ref
from shortrt.execution.signature import Signature
from shortrt.hal.allocation import Allocation
from shortrt.hal.backend import Backend
from shortrt.hal.locks import Locked
from shortrt.hal.modules import Context, call_error
from shortrt.hal.recording import recorders
from shortrt.hal.runtime import FAILURES, BufferView, value_list
from shortrt.hal.tapes import Stretch, can_be_taped, taped_call
from shortrt.layout import Layout

# The arguments may have so many bytes, and so may the results. Beyond that the copies cost what a replay saves.
_MOST_BYTES, _BYTES_PER_SECOND = 48 << 10, 400e6  # for any call, or by the time that it takes
_MOST_STRETCHES = 8

Path = Callable[..., Any]
# What a replay gives if the call needs another path, and if all further calls do.
MISSED, SPOILED = object(), object()


def record(caller: Caller, context: Context, arguments: Sequence[Any], seconds: float) -> tuple[Any, Path | None]:
    """Call with checked arrays, which takes about `seconds`.

    Gives the results, or `MISSED` if it made no call. If it can, it also gives a path for calls with those shapes.
    """
    device, most_bytes = caller.device, max(_MOST_BYTES, seconds * _BYTES_PER_SECOND)
    if not (can_be_taped(caller.open_context()) and _are_plain(caller.signature, arguments, most_bytes)):
        return MISSED, None
    check_axes(caller.signature, caller.inputs, arguments)
    with Locked(device.locks, [x for x in arguments if type(x) is DeviceArray], ()):
        try:
            slots = [bare_upload(device, x if type(x) is np.ndarray else _idle_values(x, device)) for x in arguments]
        except _NotNow:
            return MISSED, None
        outputs, event, stretches = taped_call(context, caller.entry, value_list([ref for _, ref in slots]))
    views = [outputs.get_as_object(at, BufferView) for at in range(len(outputs))]
    sizes = [view.byte_length for view in views]
    # A replay that breaks off is done again from the start, so it must not have changed any state by then.
    most = 1 if caller.signature.stateful else _MOST_STRETCHES
    if event or len(stretches) > most or not 0 < sum(sizes) <= most_bytes or 0 in sizes:
        return caller.direct.plain_results(outputs, event, arguments), None
    dtypes: list[Any] = [value.dtype for value in caller.signature.outputs]
    memories = [np.ndarray(view.shape, dtype, view.map()) for view, dtype in zip(views, dtypes, strict=True)]
    replay, results = _replay(caller, context, [host for host, _ in slots], stretches, memories)
    return results(), replay


def record_with_state(caller: Caller, arguments: Sequence[Any]) -> tuple[Any, Path | None]:
    """`record` for a model with one result, whose DeviceArrays nobody else uses. The path takes only the ndarrays."""
    device, context = caller.device, caller.open_context()
    if recorders or not (device.is_cpu and can_be_taped(context) and device.queue.is_idle()):
        return MISSED, None
    with Locked(device.locks, (), [x for x in arguments if type(x) is DeviceArray]):
        slots = {at: bare_upload(device, x) for at, x in enumerate(arguments) if type(x) is np.ndarray}
        refs = [slots[at][1] if at in slots else view_ref(x) for at, x in enumerate(arguments)]
        outputs, event, stretches = taped_call(context, caller.entry, value_list(refs))
    result = caller.direct.plain_results(outputs, event, arguments)
    if len(stretches) != 1:
        return result, None
    memory = np.ndarray(result.shape, result.dtype, outputs.get_as_object(0, BufferView).map())
    replay, results = _replay(caller, context, [host for host, _ in slots.values()], stretches, [memory])
    return results(), replay


def _are_plain(signature: Signature, arguments: Sequence[Any], most_bytes: float) -> bool:
    values = (*signature.inputs, *signature.outputs)
    has_whole_bytes = all(value.dtype is not None and BITS[value.dtype] >= 8 for value in values)
    pairs = zip(arguments, signature.inputs, strict=True)
    can_be_copied = all(x.nbytes and x.dtype == value.dtype and value.effect == "read" for x, value in pairs)
    return has_whole_bytes and can_be_copied and sum(x.nbytes for x in arguments) <= most_bytes


def _replay(
    caller: Caller, context: Context, slots: list[Array], stretches: list[Stretch], memories: list[Array]
) -> tuple[Path, Callable[[], Any]]:
    """The path, and what makes arrays of the results that are now in `memories`."""
    device, label = caller.device, caller.entry.label
    needs_idle = (
        context.device.is_async or caller.signature.stateful
    )  # or a queued call may have the arena or the state
    locks, held, lock, freed = device.locks, device.locks.held, context.lock, device.freed
    forms = [(x, Layout(x.shape), x.dtype, x.nbytes, partial(freed.append, x.nbytes)) for x in memories]
    is_single = len(memories) == 1
    steps = [(run, read) for run, read in stretches]  # as plain tuples, which unpack sooner
    new, ndarray = object.__new__, np.ndarray
    is_sound = True

    def results() -> Any:
        found = []
        for memory, layout, dtype, nbytes, release in forms:
            array = new(DeviceArray)
            array._allocation = allocation = new(Allocation)  # as its constructor does
            allocation.device = device
            allocation.nbytes = nbytes
            allocation.origin = label
            allocation.values = memory.copy()
            allocation.layout = layout
            array._start = 0
            array._layout = layout
            array._dtype = dtype
            array._storage = array._type = None
            found.append(array)
            device.counted_bytes += nbytes
            allocation.release = release
        try:
            while freed:
                size = freed.pop()
                device.counted_bytes -= size
        except IndexError:
            pass
        if device.counted_bytes > device.peak_bytes:
            device.peak_bytes = device.counted_bytes
        return array if is_single else tuple(found)

    def replay(*args: Any) -> Any:
        nonlocal is_sound
        if held or recorders:
            return MISSED
        me = get_ident()
        try:
            held[me] = (args, ())
            if len(held) > 1:
                raise _NotNow
            with lock:
                if not is_sound or (needs_idle and not device.queue.is_idle()):
                    raise _NotNow
                at = 0
                for x in args:
                    slot = slots[at]
                    at += 1  # noqa: SIM113 (enumerate is slower)
                    if type(x) is not ndarray:
                        x = _idle_values(x, device)
                    if x.dtype != slot.dtype:
                        raise _NotNow
                    slot[...] = x
                is_sound = False  # as it stays after a fault, or if Ctrl-C comes before one is seen
                for run, read in steps:
                    run()
                    for memory, expected in read:
                        if memory != expected:
                            raise _NotNow
                is_sound = True
                return results()
        except _NotNow:
            pass
        except FAILURES as error:
            raise call_error(label, error) from None
        finally:
            held.pop(me, None)
            if locks.waiting:
                locks.wake()
        return MISSED if is_sound else SPOILED

    return replay, results


def _idle_values(x: Any, device: Backend) -> Array:
    """Those of an argument that is no ndarray, to be read at once."""
    if type(x) is not DeviceArray:
        raise _NotNow
    allocation, layout = x._allocation, x._layout
    if allocation.device is not device or allocation.writer or not allocation.origin:
        raise _NotNow
    values = allocation.values
    if values is not None and layout is allocation.layout and x._dtype is values.dtype:
        return values
    if not layout.is_contiguous or BITS[x._dtype] < 8:
        raise _NotNow
    return np.ndarray(layout._shape, x._dtype, allocation.host_bytes(), x._start + layout._offset * x._dtype.itemsize)


class _NotNow(Exception):
    """The call needs another path."""
