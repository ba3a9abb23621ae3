"""What a device's memory is being used for."""

import gc
from dataclasses import dataclass

from shortrt.hal.allocation import Allocation
from shortrt.hal.backend import Backend


@dataclass(frozen=True)
class LiveAllocation:
    nbytes: int
    origin: str
    pending: tuple[str, ...]  # the queued operations that use it


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """Arrays, storage and results, but not a program's weights, state and temporaries.

    `staged_bytes` is the running total of temporary copies made for strided, misaligned or overwritten arguments
    and for overlapping copies.
    """

    live_bytes: int
    peak_bytes: int
    staged_bytes: int
    allocations: tuple[LiveAllocation, ...]  # largest first

    def __repr__(self) -> str:
        lines = [f"{self.live_bytes:,} bytes live, {self.peak_bytes:,} at the peak, {self.staged_bytes:,} staged"]
        if self.allocations:
            lines.append(f"{'bytes':>15}  {'origin':<28}  pending")
        lines += [f"{a.nbytes:>15,}  {a.origin:<28}  {', '.join(a.pending) or '-'}" for a in self.allocations[:40]]
        if len(self.allocations) > 40:
            lines.append(f"... and {len(self.allocations) - 40:,} smaller ones")
        return "\n".join(lines)


def report(device: Backend) -> MemoryReport:
    device.locks.check_usable()
    device.queue.retire()
    # Asking the collector is slow, but a registry would tax every call.
    found = [a for a in gc.get_referrers(Allocation) if type(a) is Allocation and a.device is device and a.origin]
    rows = [LiveAllocation(a.nbytes, a.origin, _pending(a)) for a in sorted(found, key=lambda a: -a.nbytes)]
    return MemoryReport(device.live_bytes, device.peak_bytes, device.staged_bytes, tuple(rows))


def _pending(allocation: Allocation) -> tuple[str, ...]:
    events = [allocation.writer, *(allocation.readers or set()).copy()]
    return tuple(dict.fromkeys(event.label for event in events if event and not event.done))
