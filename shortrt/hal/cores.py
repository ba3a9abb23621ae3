"""The cores that this process may use, and keeping local-task's workers to them.

IREE's default is one worker for each physical core in the affinity mask. It knows nothing of a container's quota, and
workers that are asked for by number widen their own masks to the whole machine.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_WORKERS = 64  # the size of IREE's worker mask

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_THREADS = Path("/proc/self/task")
_SECONDS_TO_START = 5.0


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def workers_within_quota() -> int | None:
    """How many workers a CPU quota keeps busy, if that is fewer than IREE would start. More would be throttled."""
    if (quota := min(_quotas(), default=None)) is None:
        return None
    workers = max(int(quota), 1)
    return workers if workers < min(_physical_cores(), MAX_WORKERS) else None


def _quotas() -> Iterator[float]:
    """In cores, those of the process's control groups and of all above them.

    A container may see its own group at the root, while the path that it is told is the host's.
    """
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    yield from _quota(_GROUPS / level, "cpu.max")
                elif "cpu" in controllers.split(","):
                    for mount in {controllers, "cpu"}:
                        yield from _quota(_GROUPS / mount / level, "cpu.cfs_quota_us", "cpu.cfs_period_us")


def _quota(group: Path, *names: str) -> Iterator[float]:
    """Where there is no limit, version 2 says `max` and version 1 says -1."""
    with suppress(OSError, ValueError):
        share, period = (int(word) for name in names for word in (group / name).read_text().split())
        if share > 0 and period > 0:
            yield share / period


def _physical_cores() -> int:
    try:
        return len({(_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed_cpus()})
    except OSError:
        return len(allowed_cpus())


@contextmanager
def confining(workers: int | None) -> Iterator[None]:
    """Give the workers that start in the block, if they were asked for by number, this thread's affinity mask."""
    allowed = allowed_cpus()
    if workers is None or len(allowed) == os.cpu_count() or not _THREADS.is_dir():
        yield
        return
    known = set(os.listdir(_THREADS))
    yield
    deadline = time.monotonic() + _SECONDS_TO_START
    while workers > 0 and time.monotonic() < deadline:
        # A worker sets its own mask as it starts, so ours has to come after that.
        for thread in filter(_is_idle_worker, set(os.listdir(_THREADS)) - known):
            with suppress(OSError):  # a sandbox that forbids this has forbidden it to the worker too
                os.sched_setaffinity(int(thread), allowed)
            known.add(thread)
            workers -= 1
        time.sleep(0.0005)


def _is_idle_worker(thread: str) -> bool:
    try:
        name, _, rest = (_THREADS / thread / "stat").read_bytes().rpartition(b") ")
    except OSError:  # another library's thread has ended
        return False
    return b"(iree-worker" in name and rest.startswith(b"S")
