"""An open device as the rest of shortrt uses it. Users see only its `Device`."""

import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from shortrt.errors import DeviceError
from shortrt.hal.cuda import Cuda
from shortrt.hal.driver import Driver, StreamWaits
from shortrt.hal.hip import Hip
from shortrt.hal.locks import Locks
from shortrt.hal.queue import NativeCall, Queue
from shortrt.hal.recycling import keep_freed_memory
from shortrt.hal.runtime import INSTANCE, ValueList, rt, value_list
from shortrt.hal.vulkan import Vulkan, quiet_mesa

DRIVERS = {"local-task": Driver(), "local-sync": Driver(), "vulkan": Vulkan(), "cuda": Cuda(), "hip": Hip()}


class Backend:
    """IREE's device, with its queue, its locks and its accounts of memory. Only its facts are there before `start`."""

    def __init__(self, public: Any, uri: str, workers: int | None, hal_driver: Any, info: dict[str, Any]) -> None:
        self.public, self.uri, self.workers, self.info = public, uri, workers, info
        self.driver = uri.partition("://")[0]
        self.is_cpu, self.is_async = self.driver.startswith("local-"), self.driver != "local-sync"
        self.needs = DRIVERS.get(self.driver) or Driver()
        self.call_queue = self.needs.call_queue
        self.locks = Locks()
        self.counted_bytes = self.peak_bytes = self.staged_bytes = 0
        self.freed: list[int] = []  # the sizes of allocations that are gone, but still counted
        self.staging: list[Any] = []  # idle host memory for transfers
        self.started = False
        self._hal_driver = hal_driver

    @property
    def live_bytes(self) -> int:
        return self.counted_bytes - sum(self.freed)

    @cached_property
    def subgroup_size(self) -> int | None:
        return self.needs.subgroup_size(self.report)

    @cached_property
    def workgroup(self) -> tuple[int, ...]:
        return self.needs.workgroup(self.info["path"])

    @property
    def ordinal(self) -> int:
        """The number of a GPU in CUDA or HIP. IREE counts from 1."""
        return int(self.info["device_id"]) - 1

    @cached_property
    def stream_waits(self) -> StreamWaits:
        return self.needs.stream_waits(self.ordinal, self.enter)

    def wait_for_streams(self, only_default: bool = False) -> None:
        """Wait for what other libraries have queued on this GPU."""
        steps = self.stream_waits.for_default if only_default else self.stream_waits.for_all
        call: Any = operator.call
        if errors := list(filter(None, map(call, steps))):
            raise DeviceError(f"Work that was queued on {self} has failed, with the driver's error {errors[0]}.")

    def account(self, nbytes: int) -> Callable[[], object]:
        """Count new memory. Gives what to call just before it is freed, by whichever thread lets go of it."""
        try:
            while self.freed:
                size = self.freed.pop()  # apart, since another thread may run after a call
                self.counted_bytes -= size
        except IndexError:  # another thread took the last one
            pass
        self.counted_bytes = live = self.counted_bytes + nbytes
        if live > self.peak_bytes:
            self.peak_bytes = live
        release = partial(self.freed.append, nbytes)
        call: Any = operator.call
        return partial(list, map(call, (release, self.enter))) if self.enter else release

    def create(self) -> Any:
        if "?" in self.uri:
            return self._hal_driver.create_device_by_uri(self.uri, allocators=list(self.needs.allocators))
        return self._hal_driver.create_device(self.info, allocators=list(self.needs.allocators))

    def start(self) -> None:
        self.hal = self.create()
        self.enter = self.needs.context_setter()  # before any use by a thread
        self.allocator = self.hal.allocator
        self.queue = Queue(self.hal, self.needs, self.enter, self.wait_for_streams)
        # The bindings lack subspans and queued fills, but the HAL's VM module exports them.
        self.hal_module = rt.create_hal_module(INSTANCE, self.hal)
        self._hal_context = rt.VmContext(INSTANCE, [self.hal_module])
        self._hal_functions: dict[str, Any] = {}
        self.ref = self.call_hal("devices.get", 0).get_as_ref(0)
        if not self.is_async:  # its results come from malloc
            keep_freed_memory()
        self.started = True

    def call_hal(self, name: str, *arguments: Any) -> Any:
        invoke, function, inputs, outputs = self.prepare_hal(name, *arguments)
        invoke(function, inputs, outputs)
        return outputs

    def prepare_hal(self, name: str, *arguments: Any) -> NativeCall:
        function = self._hal_functions.get(name)
        if function is None:
            function = self._hal_functions[name] = self.hal_module.lookup_function(name)
        return self._hal_context.invoke, function, value_list(arguments), ValueList(1)

    def report(self) -> str:
        """What the driver says of the device, as in `iree-run-module --dump_devices`."""
        with quiet_mesa():
            return str(self._hal_driver.dump_device_info(self.info["device_id"]))

    def __str__(self) -> str:
        return self.uri if self.workers is None else f"{self.uri} (workers={self.workers})"
