"""Carrying out a planned copy: by NumPy on mapped memory, by transfers, or by a kernel."""

import numpy as np

from shortrt.arrays.copying_mapped import SMALL_BYTES, by_numpy, quicker_kernel
from shortrt.arrays.kernels.launching import find_kernels
from shortrt.hal import copies
from shortrt.hal.locks import Locked
from shortrt.hal.spans import Span, scratch
from shortrt.layout import row_major
from shortrt.layout.plan import Plan, list_runs, plan_copy, reach, split

# Recording this many transfers costs what one launch does, and a run this long hides the cost of recording it.
_FEW_RUNS = 16
_LONG_RUN = 1 << 20
# Up to here a copy is done long before a kernel could be compiled, so it uses one only if that is in the cache.
_SMALL_RUNS = 1024
# With no kernel, runs shorter than this take longer to record than to send to the host and back.
_SHORT_RUN = 1024


def run(plan: Plan, target: Span, to: int, source: Span, start: int) -> None:
    """Copy from byte `start` of `source` to byte `to` of `target`. The two must not overlap."""
    reads, writes = [source], [target]
    device = target._allocation.device
    with Locked(device.locks, reads, writes):
        if not device.is_cpu:
            _on_gpu(plan, target, to, source, start)
        elif not copies.is_idle(reads, writes):
            _behind_other_work(plan, target, to, source, start)
        elif (engine := quicker_kernel(plan, device.is_async)) and (kernels := find_kernels(device, may_compile=True)):
            kernels.launch(plan, target, to, source, start, inline=engine == "inline")
        else:
            into, out_of = target._allocation.host_bytes(), source._allocation.host_bytes()
            by_numpy(plan, into, target.offset + to, out_of, source.offset + start)


def _behind_other_work(plan: Plan, target: Span, to: int, source: Span, start: int) -> None:
    """On a CPU, queue the copy, unless that takes a compile that it is too small for."""
    large = plan.runs * plan.run > SMALL_BYTES and not _suits_transfers(plan)
    if plan.shape and (kernels := find_kernels(target._allocation.device, may_compile=large)):
        kernels.launch(plan, target, to, source, start)
    elif plan.runs <= _SMALL_RUNS:
        _by_transfers(plan, target, to, source, start)
    else:
        with copies.copying_on_host(source, target):
            by_numpy(plan, copies.host_bytes(target), to, copies.host_bytes(source), start)


def _on_gpu(plan: Plan, target: Span, to: int, source: Span, start: int) -> None:
    small = plan.runs <= _SMALL_RUNS
    if not _suits_transfers(plan) and (kernels := find_kernels(target._allocation.device, may_compile=not small)):
        for piece, piece_to, piece_start in split(plan, to, start, kernels.limit):
            route = _by_transfers if _suits_transfers(piece) else kernels.launch
            route(piece, target, piece_to, source, piece_start)
    elif small or plan.run >= _SHORT_RUN or not _by_way_of_host(plan, target, to, source, start):
        _by_transfers(plan, target, to, source, start)


def _suits_transfers(plan: Plan) -> bool:
    return plan.runs <= _FEW_RUNS or plan.run >= _LONG_RUN


def _by_transfers(plan: Plan, target: Span, to: int, source: Span, start: int) -> None:
    for runs in list_runs(plan, to, start):
        copies.copy_runs(target, source, runs)


def _by_way_of_host(plan: Plan, target: Span, to: int, source: Span, start: int) -> bool:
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
    window = copies.download(source.subspan(start + low, high - low))
    by_numpy(plan._replace(target=dense[:-1]), values, 0, window, -low)
    if scatter.runs == 1:
        copies.upload(target.subspan(to, values.size), values)
    else:
        staged = scratch(target._allocation.device, values.size)
        copies.upload(staged, values)
        _by_transfers(scatter, target, to, staged, 0)
    return True
