"""Finding and opening devices."""

import atexit
import operator
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from shortrt.errors import ArgumentError, DeviceError
from shortrt.hal import turns
from shortrt.hal.cuda import Cuda
from shortrt.hal.driver import Driver
from shortrt.hal.events import completion, deadline_for, exiting
from shortrt.hal.hip import Hip
from shortrt.hal.queue import NativeCall, Queue
from shortrt.hal.runtime import FAILURES, INSTANCE, ValueList, pin, reason, rt, value_list
from shortrt.hal.vulkan import Vulkan, quiet_mesa

if TYPE_CHECKING:
    from shortrt.hal.memory import MemoryReport
    from shortrt.hal.storage import Storage

DRIVERS = {"local-task": Driver(), "local-sync": Driver(), "vulkan": Vulkan(), "cuda": Cuda(), "hip": Hip()}
MAX_WORKERS = 64  # the size of IREE's worker mask


class Device:
    """Somewhere to keep arrays and run programs. Get one from `device()` or `devices()`."""

    def __init__(self, uri: str, workers: int | None, hal_driver: Any, info: dict[str, Any]) -> None:
        self._uri = uri
        self._workers = workers
        self._driver = uri.partition("://")[0]
        self._is_cpu = self._driver.startswith("local-")
        self._is_async = self._driver != "local-sync"
        self._needs = _needs(uri)
        self._call_queue = self._needs.call_queue
        self._hal_driver = hal_driver
        self._info = info
        self._hal = _create(uri, hal_driver, info)
        self._enter = self._needs.context_setter()  # before any use by a thread
        self._allocator = self._hal.allocator
        self._turns = turns.Turns()
        self._queue = Queue(self._hal, self._needs, self._enter)
        self._live_bytes = self._peak_bytes = self._staged_bytes = 0
        self._staging: list[Storage] = []
        # The bindings lack subspans and queued fills, but the HAL's VM module exports them.
        self._hal_module = rt.create_hal_module(INSTANCE, self._hal)
        self._hal_context = rt.VmContext(INSTANCE, [self._hal_module])
        self._hal_functions: dict[str, Any] = {}
        self._ref = self._call_hal("devices.get", 0).get_as_ref(0)

    def _call_hal(self, name: str, *arguments: Any) -> Any:
        invoke, function, inputs, outputs = self._prepare_hal(name, *arguments)
        invoke(function, inputs, outputs)
        return outputs

    def _prepare_hal(self, name: str, *arguments: Any) -> NativeCall:
        function = self._hal_functions.get(name)
        if function is None:
            function = self._hal_functions[name] = self._hal_module.lookup_function(name)
        return self._hal_context.invoke, function, value_list(arguments), ValueList(1)

    def _report(self) -> str:
        """What the driver says of the device, as in `iree-run-module --dump_devices`."""
        with quiet_mesa():
            return str(self._hal_driver.dump_device_info(self._info["device_id"]))

    @property
    def uri(self) -> str:
        """IREE's name for the device, such as `local-task` or `hip://1`."""
        return self._uri

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all work queued so far. Raises `DeviceError` for a failure that nothing else has reported."""
        self._turns.check_usable()
        deadline = deadline_for(timeout)
        for event in self._queue.pending():
            event.wait(deadline)
        self._queue.report()

    def __await__(self) -> Generator[Any, None, None]:
        self._turns.check_usable()
        yield from completion(self._queue.pending())
        self._queue.report()

    def memory(self) -> "MemoryReport":
        """Live and peak bytes, bytes staged implicitly, and the live allocations. Print it for a table."""
        from shortrt.hal.memory import report

        return report(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._uri, self._workers)

    def __str__(self) -> str:
        return self._uri if self._workers is None else f"{self._uri} (workers={self._workers})"

    def __repr__(self) -> str:
        return f"Device({self._uri!r}{'' if self._workers is None else f', workers={self._workers}'})"


class _Listed(Device):
    """A GPU that is known to open, and becomes a Device on first use.

    An open one cannot be closed again, and costs memory or, on Mesa's lavapipe, two threads that never sleep.
    """

    def __init__(self, uri: str, workers: int | None, hal_driver: Any, info: dict[str, Any]) -> None:
        _create(uri, hal_driver, info)
        self._uri, self._workers, self._hal_driver, self._info = uri, workers, hal_driver, info
        self._driver, self._is_cpu, self._turns = uri.partition("://")[0], False, turns.Turns()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.endswith("_"):  # ours, and not what a notebook probes for
            self._start()
        return object.__getattribute__(self, name)

    def _start(self) -> None:
        with _lock:
            if type(self) is _Listed:
                self._turns.check_usable()
                with _opening():
                    opened = Device(self._uri, self._workers, self._hal_driver, self._info)
                vars(self).update(vars(opened), _turns=self._turns)
                self.__class__ = Device  # type: ignore[assignment]


_lock = threading.RLock()
_opened: dict[tuple[str, int | None], Device] = {}  # under every spelling that was asked for
_drivers: dict[tuple[str, int | None], tuple[Any, list[dict[str, Any]]]] = {}


def device(uri: str | Device = "local-task", *, workers: int | None = None) -> Device:
    """The device with this URI. `workers` sets the thread count of `local-task`, by default one a core.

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


def devices() -> list[Device]:
    """Every device that opens on this machine."""
    found = []
    for name in DRIVERS:
        with suppress(DeviceError):
            for index in range(len(_driver(name, None)[1])):
                with suppress(DeviceError):
                    found.append(_open(f"{name}://{index}", None, Device if name.startswith("local-") else _Listed))
    return found


def _reopen(uri: str, workers: int | None) -> Device:
    return device(uri, workers=workers)


def _needs(uri: str) -> Driver:
    return DRIVERS.get(uri.partition("://")[0]) or Driver()


def _create(uri: str, hal_driver: Any, info: dict[str, Any]) -> Any:
    allocators = list(_needs(uri).allocators)
    if "?" in uri:
        return hal_driver.create_device_by_uri(uri, allocators=allocators)
    return hal_driver.create_device(info, allocators=allocators)


def _open(uri: str, workers: int | None, kind: type[Device] = Device) -> Device:
    name, _, rest = uri.partition("://")
    path, mark, query = rest.partition("?")
    with _lock:
        hal_driver, infos = _driver(name, workers)
        index = next((i for i, info in enumerate(infos) if path in ("", str(i), info["path"])), None)
        if index is None:
            raise DeviceError(f"the {name} driver finds {len(infos)} device{'s' * (len(infos) != 1)}")
        plain = f"{name}://{index}{mark}{query}" if index or query else name
        if (plain, workers) not in _opened:
            with _opening():
                _opened[plain, workers] = pin(kind(plain, workers, hal_driver, infos[index]))
        return _opened.setdefault((uri, workers), _opened[plain, workers])


def _driver(name: str, workers: int | None) -> tuple[Any, list[dict[str, Any]]]:
    if name not in rt.HalDriver.query():
        raise DeviceError(f"there is no driver named {name!r}")
    with _lock:
        if (name, workers) not in _drivers:
            with _opening(), _settings(name, workers), _needs(name).loading():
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
def _settings(name: str, workers: int | None) -> Iterator[None]:
    """A driver reads its settings from process-wide flags when it is created. Each has our value and IREE's."""
    flags = dict(_needs(name).flags)
    if workers is not None:
        flags["task_topology_group_count"] = workers, 0
    rt.parse_flags(*(f"--{flag}={ours}" for flag, (ours, _) in flags.items()))
    try:
        yield
    finally:
        rt.parse_flags(*(f"--{flag}={default}" for flag, (_, default) in flags.items()))


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for inherited in _opened.values():
        inherited._turns.held[turns.FORKED] = ((), ())
    _opened.clear()
    _drivers.clear()


@atexit.register
def _at_exit() -> None:
    """Get daemon threads out of native code. Work in flight can stay: its device is pinned and holds on to it."""
    exiting.set()
    deadline = time.monotonic() + 5
    for opened in {found for found in _opened.values() if type(found) is Device}:
        held = opened._turns.held
        held[turns.EXITING] = ((), ())
        opened._queue.stop()
        if not opened._is_cpu:  # a GPU's driver unloads itself at exit, and is better idle by then
            with suppress(TimeoutError):
                for event in opened._queue.pending():
                    event.wait(deadline)
        while any(isinstance(key, int) for key in held.copy()) and time.monotonic() < deadline:
            time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
