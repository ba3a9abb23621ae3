"""Reusing the memory of results on CUDA and HIP, where to allocate is slow and to free waits for the whole device.

IREE's own caching allocator frees each buffer twice on CUDA. So a result is a loan of one of our blocks, which is used
again once IREE has let go of the loan too: a program or a queued command may hold it for longer than any array does.
"""

import threading

from shortrt.hal.allocation import Allocation, allocate, whole_words
from shortrt.hal.backend import Backend
from shortrt.hal.capsules import Loan
from shortrt.hal.runtime import pin

_MOST_BLOCKS, _MOST_BYTES = 128, 256 << 20  # whether idle or on loan


class _Block:
    def __init__(self, device: Backend, nbytes: int) -> None:
        self.nbytes = nbytes
        self._memory = allocate(device, 0, "", room=nbytes)
        self.loan = Loan(self._memory.address(), nbytes)


class GpuPool:
    def __init__(self, device: Backend) -> None:
        self._device, self._lock = device, threading.Lock()
        self._blocks: list[_Block] = []

    def allocate(self, nbytes: int, origin: str) -> Allocation:
        device = self._device
        with self._lock:
            if device.needs.dlpack_type and (block := self._idle_block(whole_words(nbytes))):
                view = device.hal.from_dlpack_capsule(block.loan.capsule())
                return Allocation(device, view.get_buffer(), nbytes, origin)
        return allocate(device, nbytes, origin)

    def _idle_block(self, nbytes: int) -> _Block | None:
        for block in self._blocks:
            if block.nbytes == nbytes and not block.loan.is_out:
                return block
        if not self._has_room(nbytes):
            self._drop_idle()
        if not self._has_room(nbytes):
            return None
        self._blocks.append(block := _Block(self._device, nbytes))
        return block

    def _has_room(self, nbytes: int) -> bool:
        return len(self._blocks) < _MOST_BLOCKS and sum(each.nbytes for each in self._blocks) + nbytes <= _MOST_BYTES

    def trim(self) -> None:
        """Free the idle blocks. A collection may call this in the middle of `allocate`, whose block it must leave."""
        if self._lock.acquire(blocking=False):
            try:
                self._drop_idle()
            finally:
                self._lock.release()

    def _drop_idle(self) -> None:
        self._blocks = [block for block in self._blocks if block.loan.is_out]


_pools: dict[Backend, GpuPool] = pin({})  # for good, since IREE writes to a loan as it lets go of it


def gpu_pool(device: Backend) -> GpuPool:
    return _pools.get(device) or _pools.setdefault(device, GpuPool(device))
