"""Barriers: every operation runs after the earlier ones that it conflicts with."""

import _thread
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary

from shortrt.errors import ArgumentError, DeviceError
from shortrt.hal.driver import Driver
from shortrt.hal.events import SLICE_NS, Event, Guarded, Part, exiting
from shortrt.hal.faults import Failure, Status, open_statuses
from shortrt.hal.runtime import FAILURES, reason, rt

# Queueing blocks beyond these, so a loop that never reads stays in bounded memory.
MAX_OPERATIONS = 128
MAX_BYTES = 128 << 20
MAX_FOR_A_TASK = 8  # further operations of each asyncio task

NativeCall = tuple[Any, ...]  # a function of the bindings, then its arguments


def dependencies(reads: Sequence[Part], writes: Sequence[Part]) -> tuple[list[Event], list[Event]]:
    """The running operations whose output is needed, and those that only have to be out of the way.

    Raises if the memory is the output of an operation that failed. One that ended with a fault stays among the needed,
    so that the memory never counts as idle, and whatever is computed from it inherits the fault.
    """
    needed, earlier = [], []
    for storage in writes:
        allocation = storage._allocation
        if allocation.read_only:
            raise ArgumentError("This array shares read-only host memory, so it cannot be written. Use x.copy().")
        if allocation.readers:
            earlier += [event for event in allocation.readers.copy() if not event.poll()]
    for storage in (*reads, *writes):
        if (writer := storage._allocation.writer) is not None:
            if writer.poll():
                writer.check_device()
                if writer.failure is None:
                    continue
            if writer not in needed:
                needed.append(writer)
    return needed, earlier


def wait_for(reads: Sequence[Part], writes: Sequence[Part]) -> list[Status]:
    """Wait until nothing that conflicts is running on this memory. Gives the statuses of the faults in it."""
    needed, earlier = dependencies(reads, writes)
    faulty: list[Status] = []
    for event in needed:
        event.wait()
        event.check_device()
        faulty += event.statuses
    for event in earlier:
        event.wait()
    return faulty


def settle(reads: Sequence[Part], writes: Sequence[Part]) -> None:
    """Wait until the host may touch this memory, and raise if it holds no good values."""
    for status in wait_for(reads, writes):
        if status.failure:
            raise status.failure.error()


def running_task() -> object:
    """The asyncio task that this thread is in, if any."""
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop() and asyncio.current_task()


def _check_shared(event: Event, writes: Sequence[Part]) -> None:
    """Another library reads shared memory without asking, so a fault that is written to it has to raise at once."""
    event.check_device()
    if any(storage._allocation.shared for storage in writes):
        event.check()


class Queue:
    """A device's operations in flight. Callers hold a lock on the memory that they name."""

    def __init__(
        self, hal_device: Any, needs: Driver, enter: Callable[[], object] | None, wait_for_streams: Callable[[], None]
    ) -> None:
        self._wait_for_streams = wait_for_streams
        self._hal = hal_device
        self._enter = enter
        self._order = threading.RLock() if needs.in_order else None
        self._waits_on_host = needs.waits_on_host
        self._last: Event | None = None
        self._lock = threading.RLock()
        self._flying: deque[Event] = deque()
        self._nbytes = 0
        self._failures: deque[Failure] = deque(maxlen=MAX_OPERATIONS)
        self._proxies: deque[tuple[list[Event], Any]] = deque()
        self._overflow: WeakKeyDictionary[object, list[Event]] = WeakKeyDictionary()
        self._signaller: list[int] = []  # the thread that signals the proxies, while there is one
        self.no_fence = rt.HalFence(0)

    def submit(
        self,
        label: str,
        prepare: Callable[[Any, Any], NativeCall],
        reads: Sequence[Part],
        writes: Sequence[Part],
        *,
        fallible: bool = False,
        follows: Event | None = None,
        keep: object = None,
        watch: tuple[NativeCall, Status] | None = None,
    ) -> Event:
        """Queue `prepare(wait_fence, signal_fence)` behind what it conflicts with, and behind `follows`.

        `fallible` marks work that can fail by itself, as a call can. If queueing raises, nothing is recorded:
        its fence would never be signalled. For a call that can have faults, `watch` has what fetches its status.
        """
        if self._enter:
            self._enter()
        overflow = self._make_room() if self._flying else None
        if self._waits_on_host:
            wait_for(reads, writes)
            self.follow_other_libraries(reads, writes)
            if follows:
                follows.wait()
        if self._order is None:
            # Work beyond the limits gets no memory until it starts, and it starts one piece at a time.
            before = [follows, self._last if overflow is not None and not self._waits_on_host else None]
            event = self._submit(label, prepare, reads, writes, fallible, before, keep, watch)
        else:
            with self._order:  # it needs no proxies: Vulkan refuses work when it is queued, or else loses the device
                event = self._submit(label, prepare, reads, writes, False, [self._last], keep, watch)
        if overflow is not None:
            overflow.append(event)
        return event

    def follow_other_libraries(self, reads: Sequence[Part], writes: Sequence[Part]) -> None:
        if any(storage._allocation.has_other_streams for storage in (*reads, *writes)):
            self._wait_for_streams()

    def alone(self, work: Callable[..., object], *arguments: Any) -> None:
        """Do work that has no fences, and so cannot take its place in the order."""
        if self._enter:
            self._enter()
        with self._order or nullcontext():
            if self._order and self._last:
                self._last.wait()
            work(*arguments)

    def _submit(
        self,
        label: str,
        prepare: Callable[[Any, Any], NativeCall],
        reads: Sequence[Part],
        writes: Sequence[Part],
        fallible: bool,
        follows: Sequence[Event | None],
        keep: object,
        watch: tuple[NativeCall, Status] | None,
    ) -> Event:
        needed, earlier = dependencies(reads, writes)
        statuses: list[Status] = []
        if needed:
            statuses = open_statuses(status for event in needed for status in event.statuses)
            needed = [event for event in needed if event.semaphore is not None]  # see `conclude`
        earlier += [event for event in follows if event is not None and not event.poll()]
        wait = self.no_fence
        if needed or earlier:
            # A failed wait fails the waiter. That is right for an input, but not for work that was only in the way.
            proxied = [event for event in earlier if event.fallible and event not in needed]
            needed += [event for event in earlier if not event.fallible and event not in needed]
            wait = rt.HalFence(len(needed) + 1)
            for event in needed:
                wait.insert(event.semaphore, 1)
                fallible |= event.fallible
            if proxied:
                wait.insert(self._proxy(proxied), 1)
                needed += proxied
        event = Event(label, self._hal.create_semaphore(0), needed, fallible, keep)
        event.reads = [storage._allocation for storage in reads]
        event.writes = [storage._allocation for storage in writes]
        event.statuses = statuses
        queued: list[None] = []
        try:
            natives = [prepare(wait, rt.HalFence.create_at(event.semaphore, 1))]
            if watch:
                natives.append(watch[0])
                statuses.append(watch[1])
            # No bytecode runs between the native calls and the appends, so Ctrl-C cannot come between them.
            queued.extend(starmap(operator.call, natives))
            shared = self._record(event)
        except KeyboardInterrupt:
            if queued:
                self._record(event)
            raise
        except FAILURES:
            for input in dependencies(reads, writes)[0]:  # an input that has just failed is the better explanation
                input.check()
            raise
        if shared:  # the host can touch this memory at any time, so nothing may be left running on it
            event.wait()
            _check_shared(event, writes)
        return event

    def conclude(self, label: str, statuses: Sequence[Status], writes: Sequence[Part]) -> Event:
        """Note work that has run without being queued, and has one of these faults. Its event has no semaphore."""
        event = Event(label, None, (), False, None)
        event.statuses = statuses
        event.find_fault()
        event.release()
        with self._lock:
            for storage in writes:
                storage._allocation.writer = event
            self._forget(event)
        _check_shared(event, writes)
        return event

    def _record(self, event: Event) -> bool:
        shared = False
        with self._lock:
            for allocation in event.reads:
                if allocation.readers is None:
                    allocation.readers = set()
                allocation.readers.add(event)
                shared |= allocation.shared
            for allocation in event.writes:
                allocation.writer = event
                shared |= allocation.shared
            self._flying.append(event)
            self._last = event
        return shared

    def transfer(
        self,
        label: str,
        prepare: Callable[[Any, Any], NativeCall],
        reads: Sequence[Part],
        writes: Sequence[Part],
    ) -> Event:
        try:
            return self.submit(label, prepare, reads, writes)
        except ArgumentError:
            raise
        except FAILURES as error:
            raise DeviceError(f"{label} failed: {reason(error)}.") from None

    def produces(self, event: Event, allocations: Sequence[Guarded], uncommitted: bool) -> None:
        """Note that `event` fills new allocations, which a CPU gets only when that starts."""
        with self._lock:
            event.writes = [*event.writes, *allocations]
            for allocation in allocations:
                allocation.writer, allocation.uncommitted = event, uncommitted
            self.charge(event, sum([allocation.nbytes for allocation in allocations]))
        if event.done:
            event.release()

    def charge(self, event: Event, nbytes: int) -> None:
        """Count memory that exists only for `event` against the queue's limit."""
        with self._lock:
            if not event.done:
                event.nbytes += nbytes
                self._nbytes += nbytes

    def _make_room(self) -> list[Event] | None:
        """Wait for room. That would stop every task of an event loop, so each may go a little beyond the limits.

        Then this gives the list of what the task has queued there.
        """
        self.retire(everywhere=False)
        if self._is_full() and (task := running_task()):
            own = self._overflow[task] = [event for event in self._overflow.get(task, ()) if not event.poll()]
            if len(own) < MAX_FOR_A_TASK:
                return own
        while self._is_full():
            self.retire()
            for event in self.pending()[:1] if self._is_full() else ():
                event.wait()
        return None

    def _is_full(self) -> bool:
        return len(self._flying) >= MAX_OPERATIONS or (self._nbytes > MAX_BYTES and len(self._flying) > 2)

    def retire(self, everywhere: bool = True) -> None:
        """Let go of finished work: all of it, or only from the front."""
        with self._lock:
            flying = self._flying
            while flying and flying[0].poll():
                self._forget(flying.popleft())
            if everywhere:
                for event in [event for event in flying if event.poll()]:
                    flying.remove(event)
                    self._forget(event)

    def _forget(self, event: Event) -> None:
        self._nbytes -= event.nbytes
        event.nbytes = 0
        if event.failure and not event.failure.reported and event.failure not in self._failures:
            self._failures.append(event.failure)

    def is_idle(self) -> bool:
        """Whether all its work has ended."""
        if self._flying:
            self.retire(everywhere=False)
        return not self._flying

    def pending(self) -> list[Event]:
        with self._lock:
            return list(self._flying)

    def report(self) -> None:
        """Raise for failures that nobody has been told of."""
        with self._lock:
            self.retire()
            errors = [failure.error() for failure in self._failures if not failure.reported]
            self._failures.clear()
        if errors:
            kind = DeviceError if any(isinstance(error, DeviceError) for error in errors) else ArgumentError
            raise kind("\n".join(dict.fromkeys(map(str, errors))))

    def _proxy(self, events: list[Event]) -> Any:
        """A semaphore that is signalled once `events` have ended, whether or not they failed."""
        proxy = self._hal.create_semaphore(0)
        if exiting.is_set():  # too late to start a thread
            for event in events:
                event.wait()
            proxy.signal(1)
            return proxy
        with self._lock:
            self._proxies.append((events, proxy))
            if not self._signaller:
                # In one step. Ctrl-C within `Thread.start` can leave a thread that never runs, and all work waiting.
                self._signaller.extend(starmap(_thread.start_new_thread, [(self._signal_proxies, ())]))
        return proxy

    def _signal_proxies(self) -> None:
        if self._enter:
            self._enter()
        # First in, first out cannot deadlock: a proxy only ever waits for work that was queued before it.
        while True:
            with self._lock:
                if not self._proxies or exiting.is_set():
                    self._signaller.clear()
                    return
                events, proxy = self._proxies[0]
            if all(event.poll(SLICE_NS) for event in events):
                self._proxies.popleft()
                proxy.signal(1)

    def stop(self, deadline: float) -> None:
        """At exit: have the signaller leave native code."""
        while self._signaller and time.monotonic() < deadline:
            time.sleep(0.001)
