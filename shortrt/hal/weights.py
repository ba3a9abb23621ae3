"""Loading parameters onto a device, for the instances of one program.

Left to itself, IREE uploads a GPU's weights again for every instance. On a CPU it hands out the host's memory even
for a mutable global, so that instances share their state, and the first write to a mapped file crashes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shortrt.hal.allocation import DEVICE_MEMORY
from shortrt.hal.backend import Backend
from shortrt.hal.loans import ParameterLoan
from shortrt.hal.parameters import Entry, providers
from shortrt.hal.runtime import INSTANCE, ValueList, python_module, rt, value_list

_IMMUTABLE = int(rt.BufferUsage.SHARING_IMMUTABLE)


class Weights:
    """IREE's `io_parameters` module, and the constants that initialisers have loaded through it."""

    def __init__(self, device: Backend, scopes: Mapping[str, Mapping[str, Entry]]) -> None:
        loan = ParameterLoan()
        self._device = device
        self._queue = device.call_queue
        self._real = rt.create_io_parameters_module(INSTANCE, *providers(scopes, loan))
        self._context = rt.VmContext(INSTANCE, [self._real])
        self._constants: dict[tuple[Any, ...], Any] = {}
        self._loan = loan  # set last, so that it goes after all that holds the parameters

    def module(self, is_starting: Callable[[], bool]) -> Any:
        """A stand-in for one context. What that loads once it has started is not kept: it may be streaming."""

        def load(device: Any, _: int, wait: Any, signal: Any, *request: Any) -> Any:
            usage = request[3]
            if not usage & _IMMUTABLE:
                buffers = self._private(self._load(wait, request), usage)
            elif is_starting():
                key = tuple(item if isinstance(item, int) else _contents(item) for item in request)
                buffers = self._constants.get(key) or self._constants.setdefault(key, self._load(wait, request))
            else:
                return self._call("load", wait, signal, *request).get_as_ref(0)
            self._device.call_hal("device.queue.barrier", device, self._queue, wait, signal, 0)
            return buffers.ref

        def forward(name: str) -> tuple[str, Callable[..., None]]:
            def call(_device: Any, _queue: int, *arguments: Any) -> None:
                self._call(name, *arguments)

            return "0rIrrrrrrr_v", call

        functions = {"load": ("0rIrrrIiirrr_r", load), "gather": forward("gather"), "scatter": forward("scatter")}
        return python_module("io_parameters", functions)

    def _call(self, name: str, *arguments: Any) -> Any:
        results = ValueList(1)
        inputs = value_list([self._device.ref, self._queue, *arguments])
        self._context.invoke(self._real.lookup_function(name), inputs, results)
        return results

    def _load(self, wait: Any, request: Sequence[Any]) -> Any:
        done = self._fence()
        buffers = self._call("load", wait, done, *request).get_as_list(0)
        done.wait()
        return buffers

    def _private(self, buffers: Any, usage: int) -> Any:
        device, copies = self._device, []
        for at in range(len(buffers)):
            source, done = buffers.get_as_object(at, rt.HalBuffer), self._fence()
            nbytes = source.byte_length()
            copies.append(copy := device.allocator.allocate_buffer(DEVICE_MEMORY, usage, nbytes + -nbytes % 4))
            fences = device.queue.no_fence, done
            device.call_hal("device.queue.copy", device.ref, self._queue, *fences, source, 0, copy, 0, nbytes, 0)
            done.wait()
        return value_list(copies)

    def _fence(self) -> Any:
        return rt.HalFence.create_at(self._device.hal.create_semaphore(0), 1)


def _contents(reference: Any) -> bytes | None:
    return bytes(reference.deref(rt.VmBuffer)) if reference.isinstance(rt.VmBuffer) else None
