"""Turns for contenders whose threads spin after a call. It needs only Python, since `side.py` uses it too."""

import time
from collections.abc import Callable

_GLANCE = 0.01  # seconds, no less than a tick of the clock that counts other threads' time
_PATIENCE = 0.5


def turn(call: Callable[[], object], seconds: float) -> list[float]:
    """The times of as many calls as fit, back to back. It returns once the cores are free for the next contender."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    wait_until_idle()
    return times[1:] or times  # the first call has to wake the threads


def wait_until_idle() -> None:
    for _ in range(round(_PATIENCE / _GLANCE)):
        used = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - used < _GLANCE / 10:
            return
