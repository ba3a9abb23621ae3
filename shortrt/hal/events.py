"""Work in flight: one event for each queued operation."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from math import inf
from typing import Any, Protocol

from shortrt.hal.faults import Failure, Status
from shortrt.hal.runtime import FAILURES, reason

# A native wait defers Ctrl-C, so long waits are made of short ones.
SLICE_NS = 50_000_000

# Set when the interpreter starts to shut down.
exiting = threading.Event()
waiters: set[int] = set()  # the threads that may be in a native wait, which they must have left by then
_awaiting: list[None] = []  # an item for each task that polls. The more there are, the less often each does.


def park_if_exiting() -> None:
    """Stop a daemon thread here. One that returns from native code during shutdown aborts the process."""
    if exiting.is_set() and threading.current_thread() is not threading.main_thread():
        waiters.discard(threading.get_ident())
        threading.Event().wait()


def politely(wait: Callable[..., object], *arguments: Any) -> bool:
    """Call something native that waits for the workers.

    A woken thread spins in IREE until its waker has taken one more step. If Linux has just given it the waker's
    core, that takes until the next tick, 4 ms later. Under the batch policy a thread takes no core from another.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return bool(wait(*arguments))
    usual = os.sched_param(0)
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, usual)
        return bool(wait(*arguments))
    except OSError:  # a sandbox may have only one policy
        return bool(wait(*arguments))
    finally:
        try:  # noqa: SIM105 (Ctrl-C could come as `suppress` starts)
            os.sched_setscheduler(0, os.SCHED_OTHER, usual)
        except OSError:
            pass


class Guarded:
    """Memory with barriers. The class attributes are the state of a fresh result: leaving them keeps a call cheap."""

    writer: "Event | None" = None  # the queued operation that writes it last, or that failed to
    readers: "set[Event] | None" = None  # the queued operations that read it
    shared = False  # other libraries hold pointers into it
    has_other_streams = False  # and on a GPU, their work on it may be running
    read_only = False
    uncommitted = False  # a result whose memory the device may not have allocated yet
    nbytes: int


class Part(Protocol):
    """A span or an array, which shares the barriers of its allocation."""

    @property
    def _allocation(self) -> Guarded: ...


class Event:
    """A queued operation. Until it ends, it keeps alive everything that the operation touches.

    Each has its own semaphore: unordered work cannot share a timeline, and a failure spoils one for good.
    """

    __slots__ = (
        "after", "awaited_from", "done", "ended_by", "failure", "fallible", "keep", "label", "nbytes", "reads",
        "semaphore", "statuses", "writes",
    )  # fmt: skip
    ended_by: float  # the `time.monotonic()` at which it was found to be done

    def __init__(self, label: str, semaphore: Any, after: Sequence["Event"], fallible: bool, keep: object) -> None:
        self.label = label
        self.semaphore = semaphore
        self.after = after
        self.fallible = fallible
        self.keep = keep
        self.nbytes = 0
        self.reads: Sequence[Guarded] = ()
        self.writes: Sequence[Guarded] = ()
        self.statuses: Sequence[Status] = ()  # of the calls that its inputs are computed from, and then its own
        self.done = False
        self.awaited_from = inf  # the `time.monotonic()` at which a thread first waited for it
        self.failure: Failure | None = None

    def poll(self, nanoseconds: int = 0) -> bool:
        """Whether the operation has ended, well or badly, within the given time."""
        if self.done:
            return True
        after = self.after
        try:
            # A failed semaphore reads as a huge value, and only a wait tells why.
            state = self.semaphore.query()
            if state != 1 and not ((state or nanoseconds) and politely(self.semaphore.wait, 1, nanoseconds)):
                return False
            if self.statuses:
                self.find_fault()
        except FAILURES as error:
            # One failed input ends the operation early, while its other inputs may still be running.
            if not all(event.poll(nanoseconds) for event in after):
                return False
            inherited = next((event.failure for event in after if event.failure), None)
            self.failure = self.failure or inherited or Failure(f"{self.label} failed on the device: {reason(error)}.")
        self.release()
        return True

    def find_fault(self) -> None:
        """Take on the first fault in the statuses. Their calls have all ended when this operation has."""
        for status in self.statuses:
            if failure := status.read():
                self.failure, self.statuses = failure, (status,)
                return

    def release(self) -> None:
        """Take the ended operation off its barriers. A failed one stays on what it should have written."""
        self.ended_by = time.monotonic()
        self.done = True
        for allocation in self.reads:
            if readers := allocation.readers:
                readers.discard(self)
        if self.failure is None:
            self.statuses = ()
            for allocation in self.writes:
                if allocation.writer is self:
                    allocation.writer = None
        self.after = self.reads = self.writes = ()
        self.keep = None

    def wait(self, deadline: float | None = None) -> None:
        """Block until the operation has ended. `deadline` is a `time.monotonic()` value."""
        me = threading.get_ident()
        self.awaited_from = min(self.awaited_from, time.monotonic())
        try:
            waiters.add(me)
            while not self.done:
                park_if_exiting()
                left = SLICE_NS if deadline is None else max(0, min(SLICE_NS, int((deadline - time.monotonic()) * 1e9)))
                if not self.poll(left) and not left:
                    raise TimeoutError(f"{self.label} is still running. Wait again, or with a longer timeout.")
        finally:
            waiters.discard(me)

    def check(self) -> None:
        if self.failure:
            raise self.failure.error()

    def check_device(self) -> None:
        """Raise unless what it wrote can be computed with. After a fault it can, and only reading it raises."""
        if self.failure and not self.failure.is_fault:
            raise self.failure.error()


def deadline_for(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + min(timeout, 1e9)


def completion(events: Iterable[Event]) -> Generator[Any, None, None]:
    """Await `events`.

    Polling needs no thread and leaves nothing behind when cancelled. IREE's own bridge to asyncio
    never resolves after a failure.
    """
    import asyncio

    started = time.monotonic()
    _awaiting.append(None)
    try:
        for event in events:
            while not event.poll():
                waited, longest = time.monotonic() - started, max(0.005, len(_awaiting) * 2e-4)
                yield from asyncio.sleep(0 if waited < 2e-4 else min(waited / 16, longest)).__await__()
    finally:
        _awaiting.pop()
