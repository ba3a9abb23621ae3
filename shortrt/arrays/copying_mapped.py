"""Copies by NumPy, on memory that the host can address.

`copy_if_idle` and `write_if_idle` are short cuts past the engine for the commonest case. Each line counts even for a
megabyte, since a copy of that size pushes the interpreter out of the cache.
"""

from functools import lru_cache
from threading import get_ident
from typing import Literal, Protocol

import numpy as np

from shortrt.arrays.kernels.tables import CPU_FIELDS, LINE, WIDTHS, cpu_launch
from shortrt.dtypes import BITS, Array, DType
from shortrt.hal.allocation import Allocation
from shortrt.layout import Layout, is_broadcast, make_layout
from shortrt.layout.plan import Plan, plan_copy
from shortrt.layout.strided import Ints

# Up to here NumPy is done before a kernel has started, let alone been compiled.
SMALL_BYTES = 1 << 19
# From here, sharing a copy among the workers gains more than waking them costs.
_THREADED_BYTES = 3 << 20

_ndarray = np.ndarray
_Form = tuple[Ints, DType, Ints, Ints]


class Placed(Protocol):
    """A view whose layout counts from byte `_start` of an allocation."""

    _allocation: Allocation
    _start: int
    _layout: Layout
    _dtype: DType


def copy_if_idle(target: Placed, source: Placed) -> bool:
    """Copy now, if the two are alike and apart, on one CPU device, and nothing is in the way. Else do nothing."""
    into, out_of, layout, source_layout = target._allocation, source._allocation, target._layout, source._layout
    device, dtype = into.device, target._dtype
    if not device.is_cpu or out_of.device is not device or into is out_of or into.shared or source._dtype != dtype:
        return False
    found = _short_cut(
        layout._shape, layout._strides, source_layout._shape, source_layout._strides, dtype, device.is_async
    )
    if found is None:
        return False
    shape, unit, target_strides, source_strides, width, to, start = found
    locks, me = device.locks, get_ident()
    held = locks.held
    if held:
        return False
    try:
        held[me] = (source,), (target,)
        if len(held) > 1 or into.writer or into.readers or out_of.writer:
            return False
        to += target._start + layout._offset * width
        start += source._start + source_layout._offset * width
        values = _ndarray(shape, unit, out_of.host_bytes(), start, source_strides)
        _ndarray(shape, unit, into.host_bytes(), to, target_strides)[...] = values
        return True
    finally:
        held.pop(me, None)
        if locks.waiting:
            locks.wake()


def write_if_idle(target: Placed, values: Array) -> bool:
    """The same for host values of the target's dtype, which must broadcast to its shape."""
    into, layout, dtype = target._allocation, target._layout, target._dtype
    locks, me = into.device.locks, get_ident()
    held = locks.held
    if held or not into.device.is_cpu or into.shared:
        return False
    strides = _byte_strides(layout._shape, layout._strides, dtype)
    if strides is None:
        return False
    try:
        held[me] = (), (target,)
        if len(held) > 1 or into.writer or into.readers:
            return False
        to = target._start + layout._offset * dtype.itemsize
        _ndarray(layout._shape, dtype, into.host_bytes(), to, strides)[...] = values
        return True
    finally:
        held.pop(me, None)
        if locks.waiting:
            locks.wake()


@lru_cache(maxsize=1024)
def _byte_strides(shape: Ints, strides: Ints, dtype: DType) -> Ints | None:
    """None for a target that the engine must see to: an empty, packed or broadcast one."""
    if 0 in shape or BITS[dtype] < 8 or is_broadcast(make_layout(shape, strides, 0)):
        return None
    return tuple([stride * dtype.itemsize for stride in strides])


@lru_cache(maxsize=1024)
def _short_cut(
    shape: Ints, strides: Ints, source_shape: Ints, source_strides: Ints, dtype: DType, has_workers: bool
) -> tuple[Ints, DType, Ints, Ints, int, int, int] | None:
    if shape != source_shape or _byte_strides(shape, strides, dtype) is None:
        return None
    plan, to, start = plan_copy(shape, strides, source_strides, dtype.itemsize)
    return None if quicker_kernel(plan, has_workers) else (*_form(plan), dtype.itemsize, to, start)


@lru_cache(maxsize=1024)
def quicker_kernel(plan: Plan, has_workers: bool) -> Literal["workers", "inline", None]:
    """Where a CPU's kernel beats NumPy, launch and all, if anywhere. The limits are measured ones."""
    nbytes = plan.runs * plan.run
    if nbytes <= SMALL_BYTES or not plan.shape:
        return None
    launch = cpu_launch(plan)
    short_loop = plan.run < LINE and plan.shape[-1] < 16  # NumPy pays dearly to start each
    is_fill = plan.source[-1] == 0 and plan.target[-1] == plan.run <= 8 and not short_loop
    if nbytes // launch.table[CPU_FIELDS.index("tiles")] < 256 or is_fill:
        return None  # the kernel divides once a tile, and fills element by element
    if has_workers and nbytes >= _THREADED_BYTES:
        return "workers"
    odd_run = plan.run < LINE and plan.run not in WIDTHS  # NumPy calls memcpy for each
    # NumPy transposes well while the lines that it walks stay in the cache, which evenly spaced ones do not.
    thrashes = launch.kernel.startswith("transpose") and (plan.runs >= 1 << 19 or plan.source[-1] % 512 == 0)
    shuffles = launch.kernel.startswith("pick") and abs(plan.source[-1]) <= 8  # further apart, memory sets the pace
    return "inline" if short_loop or odd_run or thrashes or shuffles else None


def by_numpy(plan: Plan, target: Array, to: int, source: Array, start: int) -> None:
    """Run a plan on two arrays of bytes."""
    shape, unit, target_strides, source_strides = _form(plan)
    _ndarray(shape, unit, target, to, target_strides)[...] = _ndarray(shape, unit, source, start, source_strides)


@lru_cache(maxsize=1024)
def _form(plan: Plan) -> _Form:
    """A plan as NumPy's shape, dtype and strides. A short run is one element, which spares NumPy a loop for each."""
    if plan.run <= 1024:
        unit = np.dtype(f"u{plan.run}" if plan.run in (1, 2, 4, 8) else f"V{plan.run}")
        return plan.shape, unit, plan.target, plan.source
    return (*plan.shape, plan.run), np.dtype(np.uint8), (*plan.target, 1), (*plan.source, 1)
