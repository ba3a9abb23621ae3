"""Reusing the buffers of a CPU device.

IREE zeroes what it allocates, which for a buffer that malloc recycles costs half as much as filling it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shortrt.hal.runtime import INSTANCE, ValueList, pin, rt, value_list

# Smaller buffers are zeroed in no time, and larger ones are fresh pages, which come zeroed.
SMALLEST, LARGEST = 256 << 10, 32 << 20
_KEPT = 4
_LARGEST_RESULT, _IDLE_RESULTS = 1 << 30, 256 << 20  # bytes of one that is kept, and of all the others
_HEAP_BLOCK = 4 << 20
_PATIENCE = 256  # requests, after which it starts afresh


def keep_freed_memory() -> None:
    """Have malloc keep a few megabytes between calls, as glibc's does once it has freed one block that large.

    Until then, freeing a result and its copy together returns both to the system, and the next call's page faults
    take ten times as long as its work.
    """
    np.empty(_HEAP_BLOCK, np.uint8)


def _owner(allocator: str) -> Any:
    """An allocator comes only with a device. Its heap memory serves any CPU device."""
    driver = pin(rt.create_hal_driver("local-sync"))
    return pin(driver.create_device(driver.query_available_devices()[0], allocators=[allocator]))


class ResultPool(NamedTuple):
    ref: Any  # to the allocator, as the VM takes it
    trim: Callable[[], object]  # gives its idle memory back


@cache
def result_pool(process: int) -> ResultPool:
    """For models' large results. It has more places than its bytes can fill, since it makes room only for bytes."""
    device = _owner(f"caching:*={_LARGEST_RESULT};{_IDLE_RESULTS};4096")
    module = rt.create_hal_module(INSTANCE, device)
    context, found = pin(rt.VmContext(INSTANCE, [module])), 0
    for name in ("devices.get", "device.allocator"):
        context.invoke(module.lookup_function(name), value_list([found]), outputs := ValueList(1))
        found = outputs.get_as_ref(0)
    return pin(ResultPool(found, device.allocator.trim))


class Recycler:
    """IREE's caching allocator, which takes a buffer back only once native code has let go of it too."""

    def __init__(self) -> None:
        self._allocator = _owner(f"caching:*=*;*;{_KEPT}").allocator
        self._sizes: set[int] = set()
        self._requests = 0

    def allocate_buffer(self, memory_type: int, usage: int, nbytes: int) -> Any:
        # It matches exact sizes and never evicts, so once it is full of sizes that nobody asks for, it is no use.
        self._requests += 1
        if nbytes not in self._sizes or self._requests > _PATIENCE:
            if self._requests > _PATIENCE:
                self._sizes.clear()
                self._requests = 0
            self._sizes.add(nbytes)
            self._allocator.trim()
        return self._allocator.allocate_buffer(memory_type, usage, nbytes)
