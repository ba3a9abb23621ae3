"""When a queued call reads its NumPy arguments in place, and so has to end before it returns.

That saves their copy, but takes from the caller the time in which the call would have run beside it. So a function
does it only while its calls are so short that the copy would be a real part of them.
"""

from shortrt.execution.signature import Signature
from shortrt.hal.events import Event
from shortrt.hal.queue import running_task

LEND_FROM = 8 << 10  # bytes of one array. A smaller one is copied as quickly as it is lent.
_WAIT_FROM = 64 << 10  # bytes of all that a call could lend
_SECONDS_PER_BYTE = 4e-9  # about 50 times what the copy takes


class Patience:
    """Whether the next call of one function is worth waiting for, going by how long the last one took."""

    def __init__(self, signature: Signature) -> None:
        # Ctrl-C ends the wait but not the call, which may then see its arguments change. Nothing of it may last.
        leaves_nothing = not signature.stateful and all(
            value.effect != "write" for value in signature.inputs if value.kind != "scalar"
        )
        # Only a model takes NumPy's alignment. It also raises only while none of its work is running.
        self._applies = signature.unaligned and signature.fenced and leaves_nothing
        self._last: tuple[Event, float] | None = None  # a call, and the time by which a short one would have ended

    def allows(self, nbytes: int) -> bool:
        if not self._applies or nbytes < _WAIT_FROM or running_task():
            return False
        if self._last is None:
            return True
        event, deadline = self._last
        return event.poll() and event.ended_by <= deadline

    def note(self, event: Event, started: float, nbytes: int) -> None:
        """Judge by this call next, whether it lent its `nbytes` or copied them."""
        if self._applies and nbytes >= _WAIT_FROM:
            self._last = event, started + nbytes * _SECONDS_PER_BYTE
