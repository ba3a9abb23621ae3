"""The command buffers of one call of a model, kept so that they can run again without the host program.

What that program does follows from the arguments' shapes, and from the numbers that it reads back from the device.
So the same commands are right for other values of the arguments, for as long as those numbers come out the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shortrt.formats.vmfb.module import KEEP, REPLAY
from shortrt.hal.events import Event, politely
from shortrt.hal.faults import NO_INPUTS
from shortrt.hal.modules import Context, Entry
from shortrt.hal.runtime import ValueList, rt, value_list


class Stretch(NamedTuple):
    """The commands up to where the host waits for the device."""

    run: Callable[[], object]
    read: list[tuple[memoryview, bytes]]  # what the host looks at next, and what it found there


def can_be_taped(context: Context) -> bool:
    """Not if the host program has more to do: to show values to a trace, or to say where random numbers start."""
    module, *others = context.modules
    does_more = "hal.buffer_view.trace" in module.info.imports or module.info.set_seed is not None
    return not others and not does_more and module.vm.lookup_function(REPLAY) is not None


def taped_call(context: Context, entry: Entry, inputs: Any) -> tuple[Any, Event | None, list[Stretch]]:
    """Call on idle arguments, and wait. Gives the results, an event if the call failed, and its stretches.

    Those may run only within the context's lock and on an idle device, since they use the arena without asking.
    """
    tape, given = ValueList(8), ValueList(1)
    given.push_list(tape)
    with context.lock:
        context.vm.invoke(context.modules[0].vm.lookup_function(KEEP), given, ValueList(0))
        outputs, event = context.invoke(entry, inputs, (), ())
        statuses = []
        if entry.faults:
            context.vm.invoke(entry.faults.function, NO_INPUTS, found := ValueList(1))
            status = found.get_as_object(0, rt.HalBuffer)
            statuses.append((memoryview(status.map()), bytes(status.byte_length())))
    if event:
        event.wait()
        if event.failure:
            return outputs, event, []

    stretches: list[Stretch] = []
    for at in range(len(tape)):
        item = tape.get_as_ref(at)
        if item.isinstance(rt.HalBuffer):
            memory = memoryview(item.deref(rt.HalBuffer).map())
            stretches[-1].read.append((memory, bytes(memory)))
        else:
            stretches.append(Stretch(_runner(context, item), list(statuses)))
    return outputs, None, stretches


def _runner(context: Context, commands: Any) -> Callable[[], object]:
    device = context.device
    if device.is_async:  # in one native call, so that Ctrl-C cannot leave them running
        replay = context.modules[0].vm.lookup_function(REPLAY)
        return partial(politely, context.vm.invoke, replay, value_list([commands]), ValueList(0))
    no_fence = device.queue.no_fence
    invoke, *given = device.prepare_hal("device.queue.execute", device.ref, -1, no_fence, no_fence, commands, 0)
    return partial(invoke, *given)
