"""Faults: what a model's kernels find wrong with its values, such as an index out of range.

The call goes on with harmless values, and its semaphore succeeds. Only its status buffer tells of the fault.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from shortrt.errors import ArgumentError, DeviceError, Error
from shortrt.hal.runtime import ValueList, rt

NO_INPUTS = ValueList(0)
STATUS_BYTES = 4


class Failure:
    """Why an operation failed. Everything that depended on it shares this object."""

    def __init__(self, message: str, is_fault: bool = False) -> None:
        self.message = message
        self.is_fault = is_fault  # later work runs all the same, and passes it on to what it writes
        self.reported = False

    def error(self) -> Error:
        self.reported = True
        return ArgumentError(self.message) if self.is_fault else DeviceError(self.message)


class Faults(NamedTuple):
    """The faults that a function can have."""

    function: Any  # gives the status buffers of its newest call: one, or for a command one for each call in it
    symbol: str  # `module.function`
    messages: tuple[tuple[str, ...], ...]  # for each buffer, what its values from 1 up mean


class Status:
    """The status buffers of one call. `Faults.function` fills `buffers`, and the call's kernels fill those."""

    __slots__ = ("_device", "_messages", "buffers", "failure")

    def __init__(self, device: Any, faults: Faults) -> None:
        self._device = device
        self._messages = faults.messages
        self.buffers: Any = ValueList(len(faults.messages))  # None once they have been read
        self.failure: Failure | None = None

    def read(self) -> Failure | None:
        """The call's fault, if it had one. The call must have ended."""
        if (buffers := self.buffers) is not None:
            for at, messages in enumerate(self._messages):
                if number := self._load(buffers.get_as_object(at, rt.HalBuffer)):
                    found = Failure(messages[number - 1], is_fault=True)
                    self.failure = self.failure or found  # another thread may have been quicker
                    break
            self.buffers = None
        return self.failure

    def _load(self, buffer: Any) -> int:
        device = self._device
        if device.is_cpu:
            return int.from_bytes(buffer.map(), "little")
        if device.enter:  # the buffer is freed next
            device.enter()
        return int(device.call_hal("buffer.load", buffer, 0, STATUS_BYTES).get_variant(0))


def explain(label: str, fault: str) -> str:
    return f"{label}: with these arguments, {fault}.\nCorrect the values that reach that node, and call it again."


def open_statuses(statuses: Iterable[Status]) -> list[Status]:
    """Those that may hold the first fault. Leaving out the others keeps the list short in a long chain of calls."""
    found = []
    for status in dict.fromkeys(statuses):
        if status.buffers is not None or status.failure:
            found.append(status)
        if status.failure:
            break
    return found
