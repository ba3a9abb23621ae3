"""Having Linux tell whether pages of this process have been written.

From version 6.7 on, it can protect pages and by itself lift that at the first write, whoever makes it. Asking which
are still protected reads the page tables, which are 500 times smaller than the memory.
"""

import ctypes
import mmap
import os
import platform
import struct
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

if sys.platform == "linux":
    import fcntl

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}  # the system call's number
_USER_MODE_ONLY = 1  # which needs no privilege
_API, _REGISTER, _PROTECT, _SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610  # requests
_VERSION, _UNPOPULATED_TOO, _LIFTS_BY_ITSELF = 0xAA, 1 << 13, 1 << 15
_FOR_WRITES, _ON, _FAIL_UNLESS_REGISTERED, _IS_WRITTEN = 2, 1, 2, 2
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest that a file system has


class Range(NamedTuple):
    start: int
    stop: int

    def meets(self, other: "Range") -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)

    def whole_pages(self) -> "Range":
        return Range(self.start + -self.start % mmap.PAGESIZE, self.stop - self.stop % mmap.PAGESIZE)


class _Mapping(NamedTuple):
    range: Range
    is_private: bool
    inode: int
    path: str


class _Tracker:
    """A process's means to protect its pages and to ask about them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._found = (ctypes.c_uint64 * 3)()
        self._faults = ctypes.CDLL(None).syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
        if self._faults < 0:
            raise OSError("userfaultfd is not allowed")
        try:
            fcntl.ioctl(self._faults, _API, struct.pack("3Q", _VERSION, _UNPOPULATED_TOO | _LIFTS_BY_ITSELF, 0))
            self._tables = os.open("/proc/self/pagemap", os.O_RDONLY)
        except OSError:
            os.close(self._faults)
            raise

    def question(self, pages: Range) -> bytearray:
        """For `is_written`, which needs room for one answer."""
        where = *pages, 0, ctypes.addressof(self._found), 1, 0
        return bytearray(struct.pack("12Q", 96, _FAIL_UNLESS_REGISTERED, *where, 0, _IS_WRITTEN, 0, _IS_WRITTEN))

    def is_written(self, question: bytearray) -> bool:
        try:
            return bool(fcntl.ioctl(self._tables, _SCAN, question))
        except OSError:  # they were never registered, or other memory has been mapped there
            return True

    def protect(self, pages: Range) -> None:
        """That wipes out the signs of earlier writes, so other watches of these pages have to be told."""
        if not self.is_written(self.question(pages)):
            return
        for watch in self.watches:
            watch.has_missed_a_write |= any(map(pages.meets, watch.ranges))
        length = pages.stop - pages.start
        fcntl.ioctl(self._faults, _REGISTER, struct.pack("4Q", pages.start, length, _FOR_WRITES, 0))
        fcntl.ioctl(self._faults, _PROTECT, struct.pack("3Q", pages.start, length, _ON))
        if self.is_written(self.question(pages)):
            raise OSError("the pages did not stay protected")


_trackers: dict[int, _Tracker | None] = {}  # by process, since a forked child's descriptors tell of its parent's memory


def _tracker(process: int) -> _Tracker | None:
    if process not in _trackers and sys.platform == "linux" and platform.machine() in _USERFAULTFD:
        with suppress(OSError):
            _trackers.setdefault(process, _Tracker())
    return _trackers.setdefault(process, None)


class Watch:
    """Watches those of some ranges of whole pages that can change only in ways that it would notice."""

    def __init__(self, wanted: Sequence[Range]) -> None:
        self.ranges: set[Range] = set()
        self.has_missed_a_write = False
        self._process = os.getpid()
        self._questions: list[bytearray] = []
        self._files: dict[str, object] = {}  # that are mapped there, and how they were
        self._tracker = tracker = _tracker(self._process) if wanted else None
        if tracker is None or _has_pinned_pages():
            return
        mappings = _mappings()
        with tracker.lock:
            for pages in wanted:
                try:
                    if all(self._admit(each) for each in mappings if pages.meets(each.range)):
                        tracker.protect(pages)
                        self._questions.append(tracker.question(pages))
                        self.ranges.add(pages)
                except OSError:  # another library has registered them, or the process has too many mappings
                    continue
            tracker.watches.add(self)

    def _admit(self, mapping: _Mapping) -> bool:
        """Other processes write to shared memory unseen. A private mapping changes with its file, which tells."""
        if not mapping.is_private or not mapping.inode:
            return mapping.is_private
        facts = os.stat(mapping.path)
        if facts.st_ino != mapping.inode or time.time_ns() - facts.st_ctime_ns < _CLOCK_TICK_NS:
            return False
        self._files.setdefault(mapping.path, _stamp(facts))
        return True

    def is_intact(self) -> bool:
        """Whether nothing has changed in `ranges`."""
        if (tracker := self._tracker) is None or not self.ranges:
            return True
        if self._process != os.getpid():
            return False
        try:
            if any(_stamp(os.stat(path)) != stamp for path, stamp in self._files.items()):
                return False
        except OSError:
            return False
        # In this order, since another thread's `protect` sets the flag before it wipes out the signs.
        return not any(map(tracker.is_written, self._questions)) and not self.has_missed_a_write


def _stamp(facts: os.stat_result) -> object:
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_ctime_ns


def _mappings() -> list[_Mapping]:
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode, *path = line.split(maxsplit=5)
        start, stop = (int(end, 16) for end in span.split(b"-"))
        found.append(_Mapping(Range(start, stop), access.endswith(b"p"), int(inode), os.fsdecode(b"".join(path))))
    return found


def _has_pinned_pages() -> bool:
    """A device, such as a network card, writes to those without the page tables."""
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return any(int(line.split()[1]) for line in lines if line.startswith(b"VmPin:"))
