import numpy as np

from shortrt.hal.allocation import DEVICE_MEMORY, USAGE
from shortrt.hal.recycling import SMALLEST, Recycler


def test_a_freed_buffer_comes_back_even_after_other_sizes_and_a_live_one_never():
    recycler = Recycler()

    def take(nbytes):
        return np.frombuffer(recycler.allocate_buffer(DEVICE_MEMORY, USAGE, nbytes).map(), np.uint8)

    stale = [take(2 * SMALLEST) for _ in range(8)]
    del stale
    take(SMALLEST).fill(7)
    first, second = take(SMALLEST), take(SMALLEST)
    assert first.all() and not second.any()  # IREE zeroes only what is new
