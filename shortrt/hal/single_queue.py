"""Keeping all of a Vulkan device's work on one queue.

Whichever thread finds that a piece of work has become ready wakes IREE's queue by raising a semaphore, with no lock.
If two do so out of order, the device is lost. So only one piece may become ready at a time: `Queue` puts operations
in order, and none may go to the second queue that IREE has for transfers, which has a thread of its own.
A program leaves the choice of queue to IREE, so the imports that would choose that one are pointed at a stand-in.

Transfers go as command buffers. IREE's own `queue.copy` and the like each hold one of 64 pooled slots while they wait,
and the caller who finds none free retires finished work itself, which makes it a second thread that wakes the queue.
"""

from functools import cache
from typing import Any

from shortrt.formats.vmfb.container import Container
from shortrt.hal.backend import Backend
from shortrt.hal.queue import NativeCall
from shortrt.hal.runtime import pin, python_module

_IMPORTS = 6  # the field of IREE's BytecodeModuleDef table
_REAL, _STAND_IN = b"hal", b"HAL"
# Each function's calling convention, and which argument is its mask of queues.
_CHOOSERS = {
    "command_buffer.create": ("0riiIi_r", 3),
    "device.queue.fill": ("0rIrrrIIIiI_v", 1),
    **{f"device.queue.{name}": ("0rIrrrIrIII_v", 1) for name in ("copy", "update", "read", "write")},
}
# For each transfer: the command that does the same, and where in its arguments that takes unused binding slots.
_COMMANDS = {
    "device.queue.copy": ("command_buffer.copy_buffer", 0, (0, 0)),
    "device.queue.fill": ("command_buffer.fill_buffer", 3, (0,)),
    "device.queue.update": ("command_buffer.update_buffer", 5, (0,)),
}
_ONE_SHOT = _TRANSFER = 1  # a command buffer's mode and category


def prepare_transfer(device: Backend, name: str, wait: Any, signal: Any, *arguments: Any) -> NativeCall:
    """The HAL's queued copy, fill or update, in the form that is safe on this device."""
    where = device.ref, device.call_queue, wait, signal
    if device.driver != "vulkan":
        return device.prepare_hal(name, *where, *arguments)
    command, at, slots = _COMMANDS[name]
    created = device.call_hal("command_buffer.create", device.ref, _ONE_SHOT, _TRANSFER, device.call_queue, 0)
    commands = created.get_as_ref(0)
    device.call_hal(command, commands, *arguments[:at], *slots, *arguments[at:])
    device.call_hal("command_buffer.finalize", commands)
    return device.prepare_hal("device.queue.execute", *where, commands, 0)


def redirect(vmfb: memoryview, undo: bool = False) -> None:
    """Change a module's import table in place, so that it needs `stand_in`."""
    for item in Container(vmfb, checked=False).root.tables(_IMPORTS):
        module, _, function = item.blob(0).partition(b".")
        if module in (_REAL, _STAND_IN) and function.decode(errors="replace") in _CHOOSERS:
            at = item.vector(0, 1)[0]
            vmfb[at : at + len(module)] = _REAL if undo else _STAND_IN


@cache
def stand_in(device: Backend) -> Any:
    def on_call_queue(name: str, convention: str, mask: int) -> Any:
        def call(*arguments: Any) -> Any:
            results = device.call_hal(name, *arguments[:mask], device.call_queue, *arguments[mask + 1 :])
            return results.get_as_ref(0) if len(results) else None

        def transfer(_device: Any, _mask: int, *arguments: Any) -> None:
            native, *rest = prepare_transfer(device, name, *arguments)
            native(*rest)

        return convention, transfer if name in _COMMANDS else call

    return pin(python_module(_STAND_IN.decode(), {name: on_call_queue(name, *how) for name, how in _CHOOSERS.items()}))
