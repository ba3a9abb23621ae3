"""Keeping all of a Vulkan device's work in one lane.

Whichever thread finds that a piece of work has become ready wakes IREE's queue by raising a semaphore, with no lock.
If two do so out of order, the device is lost. So only one piece may become ready at a time: `Queue` puts operations
in single file, and none may go to the second queue that IREE has for transfers, which has a thread of its own.
A program leaves the choice of queue to IREE, so the imports that would choose that one are pointed at a stand-in.
"""

from functools import cache
from typing import Any

from shortrt.hal.device import Device
from shortrt.hal.runtime import pin, python_module
from shortrt.hal.vmfb_format import Container

_IMPORTS = 6  # the field of IREE's BytecodeModuleDef table
_REAL, _STAND_IN = b"hal", b"HAL"
# Each function's calling convention, and which argument is its mask of queues.
_CHOOSERS = {
    "command_buffer.create": ("0riiIi_r", 3),
    "device.queue.fill": ("0rIrrrIIIiI_v", 1),
    **{f"device.queue.{name}": ("0rIrrrIrIII_v", 1) for name in ("copy", "update", "read", "write")},
}


def redirect(vmfb: memoryview, undo: bool = False) -> None:
    """Change a module's import table in place, so that it needs `stand_in`."""
    for item in Container(vmfb, checked=False).root.tables(_IMPORTS):
        module, _, function = item.blob(0).partition(b".")
        if module in (_REAL, _STAND_IN) and function.decode(errors="replace") in _CHOOSERS:
            at = item.vector(0, 1)[0]
            vmfb[at : at + len(module)] = _REAL if undo else _STAND_IN


@cache
def stand_in(device: Device) -> Any:
    def on_call_queue(name: str, convention: str, mask: int) -> Any:
        def call(*arguments: Any) -> Any:
            results = device._call_hal(name, *arguments[:mask], device._call_queue, *arguments[mask + 1 :])
            return results.get_as_ref(0) if len(results) else None

        return convention, call

    return pin(python_module(_STAND_IN.decode(), {name: on_call_queue(name, *how) for name, how in _CHOOSERS.items()}))
