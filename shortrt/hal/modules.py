"""VM modules, and the contexts that hold their state and run their functions."""

import copy
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shortrt.dtypes import FROM_HAL, Array, unpack_nibbles
from shortrt.errors import ArgumentError, DeviceError, Error, LoadError
from shortrt.formats.mapping import aligned_copy, map_file, read_file
from shortrt.formats.vmfb.container import Container
from shortrt.formats.vmfb.module import ADOPT, FAULTS, RECYCLE, STATE, ExportedFunction, read_info, why_not_runnable
from shortrt.hal import single_queue
from shortrt.hal.backend import Backend
from shortrt.hal.device import backend_of
from shortrt.hal.events import Event
from shortrt.hal.faults import NO_INPUTS, Faults, Status, explain
from shortrt.hal.gpu_pool import gpu_pool
from shortrt.hal.loans import lend_module
from shortrt.hal.locks import FORKED, Locked
from shortrt.hal.queue import NativeCall, settle, wait_for
from shortrt.hal.recycling import ResultPool, result_pool
from shortrt.hal.runtime import FAILURES, INSTANCE, ValueList, pin, python_module, reason, rt, value_list
from shortrt.hal.spans import Span
from shortrt.hal.weights import Weights

OnTrace = Callable[[str, list[Array]], None]


class Entry(NamedTuple):
    """One exported function."""

    label: str  # as messages name it: `f()`
    function: Any
    fenced: bool  # its last two arguments are a fence to wait for and one to signal
    stateful: bool
    symbol: str  # `module.function`
    faults: Faults | None = None


class Module:
    """The code and constants of one .vmfb. Any number of contexts can share it."""

    def __init__(self, data: memoryview, source: str, check_weights: bool = True) -> None:
        self.data = data
        self.info = read_info(data, source, check_weights)
        try:
            self.vm = lend_module(data, self)
        except FAILURES as error:
            raise LoadError(f"{source} cannot be loaded: {reason(error)}.\nCompile it again.") from None

    @staticmethod
    def open(path: str | os.PathLike[str], source: str | None = None) -> "Module":
        """Map a file that will not change, such as one in the cache. Its weights are not read until they are used."""
        return Module(map_file(path, writable=True), source or os.fspath(path), check_weights=False)

    @staticmethod
    def read(path: str | os.PathLike[str], source: str) -> "Module":
        return Module(read_file(path), source)

    @staticmethod
    def from_bytes(data: bytes, source: str) -> "Module":
        return Module(aligned_copy(data), source)

    def __reduce__(self) -> tuple[Any, ...]:
        original = bytearray(self.data)
        single_queue.redirect(memoryview(original), undo=True)
        return Module.from_bytes, (original, self.info.source)

    def renamed(self, name: str) -> "Module":
        """A copy under another name of the same length. Nearly every module is called `module`."""
        module = copy.copy(self)
        module.data = aligned_copy(bytes(self.data))
        at, length = Container(self.data, checked=False).root.vector(0, 1)
        module.data[at : at + length] = name.encode()
        module.info, module.vm = self.info._replace(name=name), lend_module(module.data, module)
        return module

    def exports(self) -> dict[str, ExportedFunction]:
        """The functions by name. Where there is both `f` and `f$async`, the one with fences."""
        found = {function.name: function for function in self.info.functions}
        for name in [name for name in found if name.endswith("$async")]:
            found[name.removesuffix("$async")] = found.pop(name)
        return found

    def entry(self, name: str, export: ExportedFunction, stateful: bool = True, faults: Sequence[str] = ()) -> Entry:
        label, function = f"{name}()", self.vm.lookup_function(export.name)
        entry = Entry(label, function, export.fenced, stateful, f"{self.info.name}.{export.name}")
        if not faults:
            return entry
        messages = tuple(explain(label, fault) for fault in faults)
        return entry._replace(faults=Faults(self.vm.lookup_function(FAULTS), f"{self.info.name}.{FAULTS}", (messages,)))


class Context:
    """Modules linked on a device, with their own state."""

    def __init__(
        self,
        device: Backend,
        modules: Sequence[Module],
        weights: Weights | None = None,
        on_trace: OnTrace | None = None,
    ) -> None:
        self.device = device
        self._pool: ResultPool | None = None  # from which its models now take their large results
        self._recycling: list[Any] = []  # their functions that are told so
        device.locks.check_usable()
        self.modules = tuple(modules)
        self.lock = threading.RLock()  # the VM is not thread-safe
        self.last: Event | None = None  # the newest queued call that may touch the state
        self._has_twin = device.is_cpu and len(modules) <= 1 and weights is None and on_trace is None  # see `inline`
        self._inline: Context | None = None
        self._follows: Callable[[], Context | None] = weakref.ref(self)  # whose `last` its stateful calls wait for
        self._reports_to = device.queue  # whose `synchronize` tells of faults
        self._unguarded: str | None = None  # a module that must not be given an empty array
        self.emulated_widths: set[int] = set()  # of its modules' Vulkan targets
        self._entries: dict[str, Entry] = {}
        system = [rt.create_hal_module(INSTANCE, device.hal, debug_sink=on_trace and _sink(on_trace))]
        started = threading.Event()
        if weights is not None:
            system.append(weights.module(lambda: not started.is_set()))
        if device.driver == "vulkan":
            system.append(single_queue.stand_in(device))
        # A context that is given its modules when it is made refuses more, and commands add theirs later.
        self.vm = rt.VmContext(INSTANCE)
        self.vm.register_modules(system)
        self._linked: dict[str, Module] = {}
        self._guests: dict[Module, str] = {}
        self.dependents: weakref.WeakSet[Any] = weakref.WeakSet()  # what must close when its program does
        for module in modules:
            self.link(module)
        started.set()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.device.enter:  # its kernels are unloaded next, by whichever thread lets go of it
            self.device.enter()
        if self._pool and FORKED not in self.device.locks.held:
            self._pool.trim()
        if self.device.needs.dlpack_type and FORKED not in self.device.locks.held and not is_exiting():
            gpu_pool(self.device).trim()

    def _offer_pool(self, is_offered: bool) -> None:
        self._pool = result_pool(os.getpid()) if is_offered else None
        for recycle in self._recycling:
            self.vm.invoke(recycle, value_list([self._pool.ref if self._pool else null_ref()]), ValueList(0))

    def link(self, module: Module) -> None:
        """Add a module and run its initialisers."""
        info = module.info
        if problem := why_not_runnable(info, self.device.driver, self.device.subgroup_size, self.device.workgroup):
            raise LoadError(problem)
        if missing := [name for name in info.modules if name not in (*self._linked, "hal", "io_parameters")]:
            raise LoadError(
                f"{info.source} calls the module {missing[0]!r}, which is not loaded.\n"
                "Give that module's file first: load([library, program])."
            )
        if self.device.driver == "vulkan":
            single_queue.redirect(module.data)
            if "hal.command_buffer.dispatch" in info.imports:
                self.emulated_widths.update(bits for target in info.targets for bits in target.emulated_widths)
        guarded = any("shortrt.skips_empty_launches" in function.reflection for function in info.functions)
        if self.device.needs.lost_by_empty_launch and "hal.command_buffer.dispatch" in info.imports and not guarded:
            self._unguarded = info.source
        try:
            with self.lock:
                self.device.queue.alone(self.vm.register_modules, [module.vm])
                if self.device.is_cpu and (recycle := module.vm.lookup_function(RECYCLE)):
                    self._recycling.append(recycle)
                    self._offer_pool(True)
        except FAILURES as error:
            raise LoadError(f"{info.source} cannot start on {self.device}: {reason(error)}.") from None
        self._linked[info.name] = module
        if self._inline:
            self._inline.link(module)

    def add(self, name: str, make: Callable[[], Module]) -> Module:
        """The module of this name, which is made and linked if it is not there yet."""
        if name not in self._linked:
            module = make()
            with self.lock:
                if name not in self._linked:
                    self.link(module)
        return self._linked[name]

    def symbol(self, origin: "Context", symbol: str) -> str:
        """The name under which modules here can import a function. One from another context must be stateless."""
        if origin is self:
            return symbol
        module = origin.modules[0]
        with self.lock:
            if module not in self._guests:
                self._guests[module] = f"{len(self._guests):0{len(module.info.name.encode())}x}"
                self.link(module.renamed(self._guests[module]))
        return self._guests[module] + symbol.removeprefix(module.info.name)

    def inline(self) -> "Context | None":
        """A context that runs functions on the calling thread, on this device's memory, if there is one.

        It has the same state as this one only if that `can_share_state`.

        Handing work to local-task's threads costs about ten times as much as a small function does.
        """
        if not self.device.is_async:
            return self
        if self._inline is None and self._has_twin:
            with self.lock:
                twin = Context(backend_of("local-sync"), list(self._linked.values()))
                twin._reports_to = self.device.queue
                if self.can_share_state:
                    module, state = self.modules[0].vm, ValueList(1)
                    self.vm.invoke(module.lookup_function(STATE), NO_INPUTS, state)
                    twin.vm.invoke(module.lookup_function(ADOPT), state, ValueList(0))
                    twin.lock, twin._follows = self.lock, self._follows
                self._inline = self._inline or twin
        return self._inline

    @property
    def can_share_state(self) -> bool:
        return len(self.modules) == 1 and self.modules[0].vm.lookup_function(STATE) is not None

    def invoke(
        self, entry: Entry, inputs: Any, reads: Sequence[Span], writes: Sequence[Span], lent: object = None
    ) -> tuple[Any, Event | None]:
        """Run or queue a function, within the caller's lock, and keep `lent` alive for as long as it runs.

        Gives its results, and an event if it was queued or has a fault.
        """
        device, outputs = self.device, ValueList(2)

        def prepare(wait: object, signal: object) -> NativeCall:
            inputs.push_ref(wait)
            inputs.push_ref(signal)
            return self.vm.invoke, entry.function, inputs, outputs

        if self._unguarded and not all(storage.nbytes for storage in (*reads, *writes)):
            raise DeviceError(
                f"{entry.label} failed: {self._unguarded} may launch a kernel on an empty array, which would leave "
                f"{device} unusable.\nSkip the call, or compile the program again with shortrt."
            )
        queued = entry.fenced and device.is_async
        # With no fences it would not wait for a pending argument, and on Vulkan would read garbage. Where the host
        # has to wait anyway, it does so before it takes the lock, which other threads' calls need.
        faulty: list[Status] = []
        if not queued or device.needs.waits_on_host:
            if reads or writes:
                faulty = wait_for(reads, writes)
        elif device.driver == "local-task":
            for storage in (*reads, *writes):
                if storage._allocation.uncommitted:
                    storage._allocation.wait_for_memory(storage.nbytes)
        try:
            with self.lock:
                follows = (self._follows() or self).last if entry.stateful else None
                if not queued:
                    if follows:
                        follows.wait()
                    if entry.fenced:  # local-sync, where only the semaphore tells of some failures
                        done = device.hal.create_semaphore(0)
                        prepare(device.queue.no_fence, rt.HalFence.create_at(done, 1))
                    if device.is_cpu:
                        self.vm.invoke(entry.function, inputs, outputs)
                    else:
                        device.queue.follow_other_libraries(reads, writes)
                        device.queue.alone(self.vm.invoke, entry.function, inputs, outputs)
                    if entry.fenced and done.query() != 1:
                        done.wait(1)
                    if entry.faults and (status := self.fault_of(entry.faults)):
                        faulty.append(status)
                    return outputs, self._reports_to.conclude(entry.label, faulty, writes) if faulty else None
                # The queue's own pool gives a call no memory until it starts, which matters only if it has to wait. But
                # it takes a step of the queue for each result, and maps fresh pages for those above 64 MiB.
                if self._recycling and (is_idle := device.queue.is_idle()) != bool(self._pool):
                    self._offer_pool(is_idle)
                keep, watch = (self, inputs, lent), entry.faults and self._watch(entry.faults)
                event = device.queue.submit(
                    entry.label, prepare, reads, writes, fallible=True, follows=follows, keep=keep, watch=watch
                )
                if entry.stateful:
                    self.last = event
        except Error:
            raise
        except FAILURES as error:
            if faulty:
                settle(reads, writes)  # the fault in an input is the better explanation
            raise call_error(entry.label, error) from None
        return outputs, event

    def _watch(self, faults: Faults) -> tuple[NativeCall, Status]:
        status = Status(self.device, faults)
        return (self.vm.invoke, faults.function, NO_INPUTS, status.buffers), status

    def fault_of(self, faults: Faults) -> Status | None:
        """The status of the call that has just ended within this lock, if it had a fault."""
        status = Status(self.device, faults)
        self.vm.invoke(faults.function, NO_INPUTS, status.buffers)
        return status if status.read() else None

    def drain(self) -> None:
        """Wait for this context's queued calls, which are all that keeps it alive for the device."""
        if FORKED not in self.device.locks.held:
            for event in self.device.queue.pending():
                if isinstance(event.keep, tuple) and event.keep[0] is self:
                    event.wait()

    def call(self, name: str, args: Sequence[Any], reads: Sequence[Span], writes: Sequence[Span]) -> Any:
        """Run a stateless function of the last module on ints and HAL objects, unchecked: for shortrt's kernels."""
        if name not in self._entries:
            module = self.modules[-1]
            self._entries[name] = module.entry(name, module.exports()[name], stateful=False)
        with Locked(self.device.locks, reads, writes):
            outputs, event = self.invoke(self._entries[name], value_list(args), reads, writes)
        if event:
            self.device.queue.charge(event, sum(storage.nbytes for storage in writes))
        return outputs


def call_error(label: str, error: BaseException) -> Error:
    """IREE's failure of a call, as shortrt's error."""
    if "hal.buffer_view.assert" in str(error) or "hal.buffer.assert" in str(error):
        return ArgumentError(f"{label}: the program refuses an argument: {reason(error)}.")
    if reason(error).startswith("with these arguments"):  # the checks that shortrt compiles in
        return ArgumentError(f"{label}: {reason(error)}.")
    return DeviceError(f"{label} failed: {reason(error)}.")


def _sink(on_trace: OnTrace) -> Any:
    def read(view: Any) -> Array:
        dtype, source = FROM_HAL[int(view.element_type)], view.get_buffer()
        data = np.empty(0, np.uint8)
        if nbytes := view.byte_length:  # the program has waited for it, and moved it where the host can map it
            data = np.frombuffer(source.map(), np.uint8)[:nbytes].copy()
        packed = dtype.name.endswith("int4")
        return (unpack_nibbles(data, int(np.prod(view.shape)), dtype) if packed else data.view(dtype)).reshape(
            view.shape
        )

    return rt.HalModuleDebugSink(lambda key, views: on_trace(key, [read(view) for view in views]))


@cache
def null_ref() -> Any:
    """A null reference, which the bindings can pass but not make. A module written in Python can be handed one."""
    received: list[Any] = []
    module = python_module("shortrt_null", {"take": ("0r_v", received.append)})
    nothing = backend_of("local-sync").call_hal("devices.get", 1)  # there is only a device 0
    pin(rt.VmContext(INSTANCE, [module])).invoke(module.lookup_function("take"), nothing, ValueList(0))
    return pin(received[0])
