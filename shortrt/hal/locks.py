"""Which thread may touch which memory right now.

Every operation locks the memory that it reads and writes, for as long as it runs on the host:
a queued one until it is queued, any other until it is done. Locks that conflict are granted in the order asked for.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

from shortrt.errors import ArgumentError, DeviceError
from shortrt.hal.events import park_if_exiting

FORKED = "forked"
EXITING = "exiting"


class Locks:
    """The locks on one device.

    `held` maps a thread's id to what it (reads, writes), oldest first. An open mapping and the two
    markers above are entries too, so a thread that finds itself alone there has nothing else to check.
    """

    def __init__(self) -> None:
        self.held: dict[object, tuple[Sequence[Any], Sequence[Any]]] = {}
        self.waiting = 0
        self._changed = threading.Condition(lock := threading.RLock())
        self._guard = lock  # its own `with` is in C, where Ctrl-C cannot come between taking it and the block

    def check_usable(self) -> None:
        if FORKED in self.held:
            raise DeviceError(
                "This device was opened before the process forked, and its threads did not come along.\n"
                "Load the program in the child, or send programs and arrays to it as arguments, which pickles them."
            )

    def wake(self) -> None:
        with self._guard:
            self._changed.notify_all()

    def wait_for_earlier(self, reads: Sequence[Any], writes: Sequence[Any]) -> None:
        self.check_usable()
        me, read, written = get_ident(), _allocations(reads), _allocations(writes)
        for key, entry in self.held.copy().items():
            if key == me:
                break
            if isinstance(key, int) and (
                not written.isdisjoint(_allocations(entry[0]))
                or not (read | written).isdisjoint(_allocations(entry[1]))
            ):
                with self._guard:
                    self.waiting += 1
                    try:
                        while self.held.get(key) is entry:
                            self._changed.wait(0.05)
                    finally:
                        self.waiting -= 1
        for key, (mapped_to_read, mapped_to_write) in self.held.copy().items():
            if key is EXITING and threading.current_thread() is not threading.main_thread():
                del self.held[me]
                park_if_exiting()
            if isinstance(key, Mapping) and (
                _meet(mapped_to_write, [*reads, *writes]) or _meet(mapped_to_read, writes)
            ):
                raise ArgumentError(
                    "This memory is mapped by an open `with x.map(...)` block.\n"
                    "Use the ndarray that the block gave, or do this after the block."
                )


def _allocations(values: Iterable[Any]) -> set[object]:
    return {value._allocation for value in values if hasattr(value, "_allocation")}


def _meet(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return any(a._overlaps(getattr(b, "storage", b)) for a in some for b in others)


class Locked:
    """`with Locked(locks, reads, writes):`. Inside the block, the same thread's further locks are free.

    `then(reads, writes)` is called once the lock is had.
    """

    __slots__ = ("_entry", "_guard", "_locks", "_then")

    def __init__(
        self, locks: Locks, reads: Sequence[Any], writes: Sequence[Any], then: Callable[..., None] | None = None
    ) -> None:
        self._locks, self._entry, self._then = locks, (reads, writes), then
        self._guard: object = None

    @property
    def __exit__(self) -> Callable[..., None]:
        """Ctrl-C can end a Python function before its first line, and would leave the lock held for good.

        Only the `with` statement holds what this returns. When it lets go, a callback in C releases the lock.
        """
        leave, held, me = partial(_leave, self), self._locks.held, get_ident()
        if me not in held:
            self._guard = weakref.ref(leave, partial(held.pop, me))
        return leave

    def __enter__(self) -> None:
        if self._guard:
            held = self._locks.held
            held[get_ident()] = self._entry
            if len(held) > 1:
                self._locks.wait_for_earlier(*self._entry)
        if self._then:
            self._then(*self._entry)


def _leave(locked: Locked, *_: object) -> None:
    if locked._guard:
        locked._locks.held.pop(get_ident(), None)
        if locked._locks.waiting:
            locked._locks.wake()


class Mapping:
    """Memory that the user holds as an ndarray.

    Operations that conflict with it are refused, since what they saw would depend on whether the
    driver maps or stages.
    """

    def __init__(self, locks: Locks, storage: Any, writable: bool) -> None:
        self._locks = locks
        locks.held[self] = ((), (storage,)) if writable else ((storage,), ())

    def close(self) -> None:
        del self._locks.held[self]
