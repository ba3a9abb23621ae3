"""Reusing the buffers of a CPU device.

IREE zeroes what it allocates, which for a buffer that malloc recycles costs half as much as filling it.
"""

from typing import Any

import numpy as np

from shortrt.hal.runtime import pin, rt

# Smaller buffers are zeroed in no time, and larger ones are fresh pages, which come zeroed.
SMALLEST, LARGEST = 256 << 10, 32 << 20
_KEPT = 4
_HEAP_BLOCK = 4 << 20
_PATIENCE = 256  # requests, after which it starts afresh


def keep_freed_memory() -> None:
    """Have malloc keep a few megabytes between calls, as glibc's does once it has freed one block that large.

    Until then, freeing a result and its copy together returns both to the system, and the next call's page faults
    take ten times as long as its work.
    """
    np.empty(_HEAP_BLOCK, np.uint8)


class Recycler:
    """IREE's caching allocator, which takes a buffer back only once native code has let go of it too."""

    def __init__(self) -> None:
        # An allocator comes only with a device. Its heap memory serves any CPU device.
        driver = pin(rt.create_hal_driver("local-sync"))
        owner = pin(driver.create_device(driver.query_available_devices()[0], allocators=[f"caching:*=*;*;{_KEPT}"]))
        self._allocator = owner.allocator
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
