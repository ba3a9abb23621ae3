"""Carrying out a planned copy: by NumPy on mapped memory, by transfers, or by a kernel."""

from functools import lru_cache

import numpy as np

from shortrt.arrays.kernels.launching import find_kernels
from shortrt.arrays.kernels.tables import cpu_launch
from shortrt.dtypes import Array, DType
from shortrt.hal import transfers
from shortrt.hal.storage import Storage, scratch
from shortrt.layout import row_major
from shortrt.layout.plan import Plan, list_runs, plan_copy, reach, split

# Recording this many transfers costs what one launch does, and a run this long hides the cost of recording it.
_FEW_RUNS = 16
_LONG_RUN = 1 << 20
# Up to here a copy is done long before a kernel could be compiled, so it uses one only if that is in the cache.
_SMALL_RUNS = 1024
_SMALL_BYTES = 1 << 19


def run(plan: Plan, target: Storage, to: int, source: Storage, start: int) -> None:
    """Copy from byte `start` of `source` to byte `to` of `target`. The two must not overlap."""
    reads, writes = [source], [target]
    device = target._allocation.device
    with transfers.turn(reads, writes):
        mapped = target.mappable and source.mappable
        if (
            mapped
            and not (device._is_cpu and _kernel_wins(plan, device._is_async))
            and transfers.is_idle(reads, writes)
        ):
            _by_numpy(plan, transfers.host_bytes(target), to, transfers.host_bytes(source), start)
            return
        if _suits_transfers(plan):
            _by_transfers(plan, target, to, source, start)
            return
        small = plan.runs * plan.run <= _SMALL_BYTES if mapped else plan.runs <= _SMALL_RUNS
        if kernels := find_kernels(device, may_compile=not small):
            for piece, piece_to, piece_start in split(plan, to, start, kernels.limit):
                if _suits_transfers(piece):
                    _by_transfers(piece, target, piece_to, source, piece_start)
                else:
                    kernels.launch(piece, target, piece_to, source, piece_start)
        elif mapped:
            with transfers.host_access(reads, writes):
                _by_numpy(plan, transfers.host_bytes(target), to, transfers.host_bytes(source), start)
        elif small or not _by_way_of_host(plan, target, to, source, start):
            _by_transfers(plan, target, to, source, start)


def _suits_transfers(plan: Plan) -> bool:
    return plan.runs <= _FEW_RUNS or plan.run >= _LONG_RUN


@lru_cache(maxsize=1024)
def _kernel_wins(plan: Plan, threaded: bool) -> bool:
    """Whether, on a CPU, the kernel is quicker than NumPy, launch and all."""
    nbytes = plan.runs * plan.run
    if nbytes <= _SMALL_BYTES or _suits_transfers(plan):
        return False
    return cpu_launch(plan).kernel != "lines"


def _by_transfers(plan: Plan, target: Storage, to: int, source: Storage, start: int) -> None:
    for runs in list_runs(plan, to, start):
        transfers.copy_runs(target, source, runs)


@lru_cache(maxsize=1024)
def _numpy_form(plan: Plan) -> tuple[tuple[int, ...], DType, tuple[int, ...], tuple[int, ...]]:
    """Shape, dtype and both strides. A run is one element, which spares NumPy a loop for each."""
    if plan.run < 1 << 31:
        return (
            plan.shape,
            np.dtype(f"u{plan.run}" if plan.run in (1, 2, 4, 8) else f"V{plan.run}"),
            plan.target,
            plan.source,
        )
    return (*plan.shape, plan.run), np.dtype(np.uint8), (*plan.target, 1), (*plan.source, 1)


def _by_numpy(plan: Plan, target: Array, to: int, source: Array, start: int) -> None:
    shape, dtype, target_strides, source_strides = _numpy_form(plan)
    np.ndarray(shape, dtype, target, to, target_strides)[...] = np.ndarray(shape, dtype, source, start, source_strides)


def _by_way_of_host(plan: Plan, target: Storage, to: int, source: Storage, start: int) -> bool:
    """With no kernel, rearrange on the host if that takes far fewer transfers, as it does for a transpose.

    The source's gaps may be read, but the target's are never written: they belong to other views.
    """
    low, high = reach(plan, plan.source)
    shape = (*plan.shape, plan.run)
    dense = row_major(shape)
    scatter = plan_copy(shape, (*plan.target, 1), dense, 1)[0]
    if high - low > 2 * plan.runs * plan.run or scatter.runs > plan.runs // 2:
        return False
    values = np.empty(plan.runs * plan.run, np.uint8)
    window = transfers.download(source.subspan(start + low, high - low))
    _by_numpy(plan._replace(target=dense[:-1]), values, 0, window, -low)
    if scatter.runs == 1:
        transfers.upload(target.subspan(to, values.size), values)
    else:
        staged = scratch(target.device, values.size)
        transfers.upload(staged, values)
        _by_transfers(scatter, target, to, staged, 0)
    return True
