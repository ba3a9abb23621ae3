"""The command buffers of one call of a model, kept so that they can run again without the host program.

What that program does follows from the arguments' shapes, and from the numbers that it reads back from the device.
So the same commands are right for other values of the arguments, for as long as those numbers come out the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shortrt.formats.vmfb.module import KEEP
from shortrt.hal.events import Event
from shortrt.hal.faults import NO_INPUTS
from shortrt.hal.modules import Context, Entry
from shortrt.hal.runtime import ValueList, rt


class Stretch(NamedTuple):
    """The commands up to where the host waits for the device."""

    run: Callable[[], object]
    read: list[tuple[memoryview, bytes]]  # what the host looks at next, and what it found there


def can_be_taped(context: Context) -> bool:
    """Not if it draws random numbers, since where those start is a constant of the commands."""
    module, *others = context.modules
    return not others and module.info.set_seed is None and module.vm.lookup_function(KEEP) is not None


def taped_call(context: Context, entry: Entry, inputs: Any) -> tuple[Any, Event | None, list[Stretch]]:
    """As `Context.invoke` on the calling thread, with the stretches, which may run only within the same lock."""
    device, tape, given = context.device, ValueList(8), ValueList(1)
    given.push_list(tape)
    with context.lock:
        context.vm.invoke(context.modules[0].vm.lookup_function(KEEP), given, ValueList(0))
        outputs, event = context.invoke(entry, inputs, (), ())
        statuses = []
        if entry.faults:
            context.vm.invoke(entry.faults.function, NO_INPUTS, found := ValueList(1))
            statuses.append(_contents(found.get_as_object(0, rt.HalBuffer)))

    stretches: list[Stretch] = []
    no_fence = device.queue.no_fence
    for at in range(len(tape)):
        item = tape.get_as_ref(at)
        if item.isinstance(rt.HalBuffer):
            if (contents := _contents(item.deref(rt.HalBuffer)))[1]:
                stretches[-1].read.append(contents)
        else:
            native = device.prepare_hal("device.queue.execute", device.ref, -1, no_fence, no_fence, item, 0)
            stretches.append(Stretch(partial(*native), list(statuses)))
    return outputs, event, stretches


def _contents(buffer: Any) -> tuple[memoryview, bytes]:
    memory = memoryview(buffer.map())
    return memory, bytes(memory)
