"""Finding and opening devices."""

import atexit
import operator
import os
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from shortrt.errors import ArgumentError, DeviceError
from shortrt.hal import loans, locks
from shortrt.hal.backend import DRIVERS, Backend
from shortrt.hal.cores import MAX_WORKERS, confining, workers_within_quota
from shortrt.hal.driver import Driver
from shortrt.hal.events import completion, deadline_for, exiting, waiters
from shortrt.hal.memory import MemoryReport, report
from shortrt.hal.runtime import FAILURES, pin, reason, rt
from shortrt.hal.vulkan import quiet_mesa


class Device:
    """Somewhere to keep arrays and run programs. Get one from `device()` or `devices()`.

    >>> zeros(3).device.uri
    'local-task'
    """

    def __init__(self, uri: str, workers: int | None, hal_driver: Any, info: dict[str, Any]) -> None:
        self._backend = Backend(self, uri, workers, hal_driver, info)

    @property
    def uri(self) -> str:
        """IREE's name for the device, such as `local-task` or `hip://1`."""
        return self._backend.uri

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all work queued so far. Raises for a failure that nothing else has reported."""
        self._backend.locks.check_usable()
        queue, deadline = backend_of(self).queue, deadline_for(timeout)
        for event in queue.pending():
            event.wait(deadline)
        queue.report()

    def __await__(self) -> Generator[Any, None, None]:
        self._backend.locks.check_usable()
        yield from completion(backend_of(self).queue.pending())
        self._backend.queue.report()

    def memory(self) -> MemoryReport:
        """Live and peak bytes, bytes staged implicitly, and the live allocations. Print it for a table."""
        return report(backend_of(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.uri, self._backend.workers)

    def __str__(self) -> str:
        return str(self._backend)

    def __repr__(self) -> str:
        return f"Device({self.uri!r}{'' if (workers := self._backend.workers) is None else f', workers={workers}'})"


_lock = threading.RLock()
_opened: dict[tuple[str, int | None], Device] = {}  # under every spelling that was asked for
_drivers: dict[tuple[str, int | None], tuple[Any, list[dict[str, Any]]]] = {}


def device(uri: str | Device = "local-task", *, workers: int | None = None) -> Device:
    """The device with this URI. `workers` sets the thread count of `local-task`, by default one a core.

    The default keeps within a container's CPU quota, and all workers keep to the caller's affinity mask.

    >>> device("local-task", workers=2) is device("local-task", workers=2)
    True
    """
    if isinstance(uri, Device):
        return uri if workers is None else device(uri.uri, workers=workers)
    if not isinstance(uri, str):
        raise ArgumentError(f"A device must be a Device or a URI such as 'local-task', but got {uri!r}.")
    if workers is not None:
        if not hasattr(workers, "__index__") or not 1 <= operator.index(workers) <= MAX_WORKERS:
            raise ArgumentError(f"workers must be a whole number from 1 to {MAX_WORKERS}, but got {workers!r}.")
        if uri.partition("://")[0] != "local-task":
            raise ArgumentError(f"Only local-task has workers, but the device is {uri!r}. Leave workers out.")
    if found := _opened.get((uri, workers)):
        return found
    try:
        return _open(uri, workers)
    except DeviceError as error:
        available = ", ".join(found.uri for found in devices())
        raise DeviceError(f"Cannot open the device {uri!r}: {error}.\nThese open here: {available}.") from None


def as_device(uri: str | Device | None) -> Device:
    """What a `device=` argument means."""
    return uri if isinstance(uri, Device) else device("local-task" if uri is None else uri)


def backend_of(uri: str | Device | None, start: bool = True) -> Backend:
    """The backend of what a `device=` argument means. A GPU that was only listed starts here."""
    backend = (uri if isinstance(uri, Device) else as_device(uri))._backend
    if start and not backend.started:
        with _lock:
            if not backend.started:
                backend.locks.check_usable()
                with _opening():
                    backend.start()
    return backend


def devices() -> list[Device]:
    """Every device that opens on this machine.

    >>> device("local-sync") in devices()
    True
    """
    found = []
    for name in DRIVERS:
        with suppress(DeviceError):
            for index in range(len(_driver(name, None)[1])):
                with suppress(DeviceError):
                    found.append(_open(f"{name}://{index}", None, start=name.startswith("local-")))
    return found


@cache
def recorder_of(device: Backend) -> Backend:
    """The device that makes command buffers which are to run on this one many times.

    IREE's CUDA driver makes graphs of all its command buffers or of none, and a graph that runs once is a loss. So a
    second driver makes the graphs, in the same CUDA context.
    """
    if not device.needs.recorder_flags:
        return device
    with _lock, _opening(), _settings({**device.needs.flags, **device.needs.recorder_flags}):
        hal_driver = pin(rt.create_hal_driver(device.driver))
        recorder = pin(Backend(device.public, device.uri, None, hal_driver, device.info))
        recorder.start()
    return recorder


def _reopen(uri: str, workers: int | None) -> Device:
    return device(uri, workers=workers)


def _open(uri: str, workers: int | None, start: bool = True) -> Device:
    """A started GPU cannot be closed again, and costs memory or, on Mesa's lavapipe, two threads that never sleep."""
    name, _, rest = uri.partition("://")
    path, mark, query = rest.partition("?")
    with _lock:
        hal_driver, infos = _driver(name, workers)
        index = next((i for i, info in enumerate(infos) if path in ("", str(i), info["path"])), None)
        if index is None:
            raise DeviceError(f"the {name} driver finds {len(infos)} device{'s' * (len(infos) != 1)}")
        plain = f"{name}://{index}{mark}{query}" if index or query else name
        if (plain, workers) not in _opened:
            new = pin(Device(plain, workers, hal_driver, infos[index]))
            with _opening():
                backend = backend_of(new, start=False)
                backend.start() if start else backend.create()  # the latter only to see that it opens
            _opened[plain, workers] = new
        return _opened.setdefault((uri, workers), _opened[plain, workers])


def _driver(name: str, workers: int | None) -> tuple[Any, list[dict[str, Any]]]:
    if name not in rt.HalDriver.query():
        raise DeviceError(f"there is no driver named {name!r}")
    with _lock:
        if (name, workers) not in _drivers:
            count = workers or (workers_within_quota() if name == "local-task" else None)
            needs = DRIVERS.get(name, Driver())
            flags = {**needs.flags, "task_topology_group_count": (count, 0)} if count is not None else needs.flags
            with _opening(), confining(count), _settings(flags), needs.loading():
                hal_driver = pin(rt.create_hal_driver(name))
                _drivers[name, workers] = hal_driver, hal_driver.query_available_devices()
        return _drivers[name, workers]


@contextmanager
def _opening() -> Iterator[None]:
    try:
        with quiet_mesa():
            yield
    except FAILURES as error:
        raise DeviceError(reason(error)) from None


@contextmanager
def _settings(flags: Mapping[str, tuple[object, object]]) -> Iterator[None]:
    """A driver reads its settings from process-wide flags when it is created. Each has our value and IREE's."""
    rt.parse_flags(*(f"--{flag}={ours}" for flag, (ours, _) in flags.items()))
    try:
        yield
    finally:
        rt.parse_flags(*(f"--{flag}={default}" for flag, (_, default) in flags.items()))


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for inherited in _opened.values():
        inherited._backend.locks.held[locks.FORKED] = ((), ())
    waiters.clear()
    _opened.clear()
    _drivers.clear()


@atexit.register
def _at_exit() -> None:
    """Get daemon threads out of native code. Work in flight can stay: its device is pinned and holds on to it."""
    exiting.set()
    deadline = time.monotonic() + 5
    for opened in {found._backend for found in _opened.values() if found._backend.started}:
        held = opened.locks.held
        held[locks.EXITING] = ((), ())
        opened.queue.stop(deadline)
        if not opened.is_cpu:  # a GPU's driver unloads itself at exit, and is better idle by then
            with suppress(TimeoutError):
                for event in opened.queue.pending():
                    event.wait(deadline)
        while (waiters or any(isinstance(key, int) for key in held.copy())) and time.monotonic() < deadline:
            time.sleep(0.005)
    loans.settle_modules()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
