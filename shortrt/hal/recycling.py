"""Reusing the buffers of a CPU device.

IREE zeroes what it allocates, which for a buffer that malloc recycles costs half as much as filling it.
"""

from typing import Any

from shortrt.hal.runtime import pin, rt

# Smaller buffers are zeroed in no time, and larger ones are fresh pages, which come zeroed.
SMALLEST, LARGEST = 256 << 10, 32 << 20
_KEPT = 4


class Recycler:
    """IREE's caching allocator, which takes a buffer back only once native code has let go of it too."""

    def __init__(self) -> None:
        # An allocator comes only with a device. Its heap memory serves any CPU device.
        driver = pin(rt.create_hal_driver("local-sync"))
        owner = pin(driver.create_device(driver.query_available_devices()[0], allocators=[f"caching:*=*;*;{_KEPT}"]))
        self._allocator = owner.allocator
        self._sizes: set[int] = set()

    def allocate_buffer(self, memory_type: int, usage: int, nbytes: int) -> Any:
        if nbytes not in self._sizes:
            if len(self._sizes) >= _KEPT:  # it matches exact sizes, and never evicts those that nobody asks for
                self._allocator.trim()
                self._sizes.clear()
            self._sizes.add(nbytes)
        return self._allocator.allocate_buffer(memory_type, usage, nbytes)
