"""The shortest path: a small call of a model runs the commands of an earlier one again, on the same buffers.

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
from shortrt.hal.allocation import Allocation
from shortrt.hal.backend import Backend
from shortrt.hal.locks import Locked
from shortrt.hal.modules import Context, call_error
from shortrt.hal.recording import recorders
from shortrt.hal.runtime import FAILURES, BufferView, value_list
from shortrt.hal.tapes import Stretch, can_be_taped, taped_call
from shortrt.layout import Layout

_MOST_BYTES = 48 << 10  # of the arguments, and of the results. Beyond that the copies cost what a replay saves.
_MOST_STRETCHES = 8

Path = Callable[..., Any]


def record(caller: Caller, arguments: Sequence[Any], other: Path, spoiled: Path) -> tuple[Any, Path | None]:
    """Call with checked arrays. Gives the results, and if it can, a path for further calls with those shapes.

    That hands a call to `other` if it cannot take it, and to `spoiled` if it can take none any more.
    """
    device, home = caller.device, caller.open_context()
    if not (context := _can_replay(caller, home, arguments) and home.inline()):
        return caller.call(*arguments), None
    check_axes(caller.signature, caller.inputs, arguments)
    on_device = [x for x in arguments if type(x) is DeviceArray]
    with Locked(device.locks, on_device, ()):
        try:
            slots = [bare_upload(device, x if type(x) is np.ndarray else _idle_values(x, device)) for x in arguments]
        except _NotNow:
            slots = None
        if slots is None:
            return caller.call(*arguments), None
        outputs, event, stretches = taped_call(context, caller.entry, value_list([ref for _, ref in slots]))
    views = [outputs.get_as_object(at, BufferView) for at in range(len(outputs))]
    sizes = [view.byte_length for view in views]
    # A replay that breaks off is done again from the start, so it must not have changed any state by then.
    most = 1 if caller.signature.stateful else _MOST_STRETCHES
    if event or len(stretches) > most or not 0 < sum(sizes) <= _MOST_BYTES or 0 in sizes:
        return caller.direct.plain_results(outputs, event, arguments), None
    dtypes: list[Any] = [value.dtype for value in caller.signature.outputs]
    memories = [np.ndarray(view.shape, dtype, view.map()) for view, dtype in zip(views, dtypes, strict=True)]
    replay, results = _replay(caller, context, [host for host, _ in slots], stretches, memories, other, spoiled)
    return results(), replay


def _can_replay(caller: Caller, home: Context, arguments: Sequence[Any]) -> bool:
    signature = caller.signature
    values = (*signature.inputs, *signature.outputs)
    is_plain = all(value.dtype is not None and BITS[value.dtype] >= 8 for value in values)
    only_reads = all(value.effect == "read" for value in signature.inputs)
    is_native = all(x.dtype == value.dtype for x, value in zip(arguments, signature.inputs, strict=True))
    is_light = all(x.nbytes for x in arguments) and sum(x.nbytes for x in arguments) <= _MOST_BYTES
    return is_plain and only_reads and is_native and is_light and can_be_taped(home)


def _replay(
    caller: Caller,
    context: Context,
    slots: list[Array],
    stretches: list[Stretch],
    memories: list[Array],
    other: Path,
    spoiled: Path,
) -> tuple[Path, Callable[[], Any]]:
    device, label, home = caller.device, caller.entry.label, caller.open_context()
    locks, held, lock, freed = device.locks, device.locks.held, context.lock, device.freed
    forms = [(x, Layout(x.shape), x.dtype, x.nbytes, partial(freed.append, x.nbytes)) for x in memories]
    is_single = len(memories) == 1
    steps = [tuple(stretch) for stretch in stretches]  # which unpack sooner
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
            return other(*args)
        me = get_ident()
        try:
            held[me] = (args, ())
            if len(held) > 1:
                raise _NotNow
            with lock:
                if not is_sound or (home.last and not home.last.poll()):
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
        return (other if is_sound else spoiled)(*args)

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
