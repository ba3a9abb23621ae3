"""Loading a device's copy kernels, and running a plan on them."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from shortrt.arrays.kernels.tables import cpu_launch, gpu_launch, widest
from shortrt.errors import CompileError, LoadError
from shortrt.hal import copies
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.backend import Backend
from shortrt.hal.spans import Span, buffer_view, span, whole
from shortrt.layout.plan import Plan, reach

_BYTE, _I32, _I64 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)
# The bytes that one launch may span. A GPU kernel counts in 32 bits, and Vulkan promises bindings of only 128 MiB.
_LIMITS = {"vulkan": (1 << 27) - 2 * ALIGNMENT, "cuda": 1 << 29, "hip": 1 << 29}


class Kernels:
    """The copy kernels of one device."""

    def __init__(self, device: Backend, program: Path) -> None:
        from shortrt.hal.modules import Context, Module

        self.limit = _LIMITS.get(device.driver, 1 << 62)
        self._device = device
        self._context = Context(device, [Module.open(program)])
        self._table = lru_cache(maxsize=64)(self._upload_table)

    def launch(self, plan: Plan, target: Span, to: int, source: Span, start: int, inline: bool = False) -> None:
        """Queue a copy whose operands each span at most `limit` bytes. With `inline`, a CPU runs it on this thread."""
        to, start = to + target.offset, start + source.offset
        if self._device.is_cpu:
            # Whole allocations: local-task refuses a subspan of a result that is still being computed.
            launch, into, out_of = cpu_launch(plan), whole(target), whole(source)
            to, start = to + launch.to, start + launch.start
            target = into if target._allocation.uncommitted else target
            source = out_of if source._allocation.uncommitted else source
        else:
            width = widest(plan.run, to, start, *plan.target, *plan.source)
            launch = gpu_launch(plan, width)
            into, out_of = (
                _window(target, to, reach(plan, plan.target)),
                _window(source, start, reach(plan, plan.source)),
            )
            to, start = (to - into.offset) // width, (start - out_of.offset) // width
        table, table_view = self._table(launch.table)
        views = [buffer_view(storage, (storage.nbytes,), _BYTE) for storage in (out_of, into)]
        arguments = [table_view, *views, launch.items, start, to]
        context = (inline and self._context.inline()) or self._context
        context.call(launch.kernel, arguments, reads=[table, source], writes=[target])

    def _upload_table(self, words: tuple[int, ...]) -> tuple[Span, object]:
        dtype = _I64 if self._device.is_cpu else _I32
        table = copies.stored(self._device, np.array(words, np.int64).astype(dtype), "")
        # It is the kernel's, not the user's: like a program's constants, it stays out of `Device.memory()`.
        self._device.freed.append(table.nbytes)
        table._allocation.nbytes = 0
        return table, buffer_view(table, (len(words),), dtype)


def _window(storage: Span, start: int, touched: tuple[int, int]) -> Span:
    """The aligned part of an allocation around the bytes that a kernel touches."""
    low = (start + touched[0]) // ALIGNMENT * ALIGNMENT
    high = min(-(-(start + touched[1]) // ALIGNMENT) * ALIGNMENT, whole(storage).nbytes)
    return span(storage._allocation, low, high - low)


_loaded: dict[Backend, Kernels] = {}
_missed: set[tuple[Backend, bool]] = set()


def find_kernels(device: Backend, *, may_compile: bool) -> Kernels | None:
    """The device's kernels, or None if they are not in the cache and will not or cannot be compiled."""
    if device not in _loaded and (device, may_compile) not in _missed:
        from shortrt.arrays.kernels.programs import copy_program
        from shortrt.compiler import CompilerMissing, resolve_target

        try:
            program = copy_program(resolve_target(device.public), cached_only=not may_compile)
            _loaded.setdefault(device, Kernels(device, program))
        except (CompileError, LoadError) as error:
            _missed.add((device, may_compile))
            if not isinstance(error, CompilerMissing):
                import logging

                logging.getLogger("shortrt").warning("Strided copies on %s will be slow: %s", device, error)
    return _loaded.get(device)
