"""Reducing a strided copy to the fewest axes and the longest runs of bytes."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from shortrt.layout.offsets import OffsetCalculator
from shortrt.layout.strided import Ints


class Plan(NamedTuple):
    """Copy `run` bytes for every coordinate of `shape`. Strides count bytes; the target's are positive and descend."""

    shape: Ints
    target: Ints
    source: Ints
    run: int

    @property
    def runs(self) -> int:
        return prod(self.shape)


@lru_cache(maxsize=1024)
def plan_copy(shape: Ints, target: Ints, source: Ints, itemsize: int) -> tuple[Plan, int, int]:
    """Plan a copy of a shape that is not empty, between two sets of strides in elements.

    The order of a copy is free, so it goes in the target's memory order. Returns the plan, and the bytes from each
    operand's first element to where the plan starts.
    """
    axes = [(1, 1, itemsize)]
    to = start = 0
    for size, target_stride, source_stride in zip(shape, target, source, strict=True):
        write, read = target_stride * itemsize, source_stride * itemsize
        if write < 0:
            to, start = to + (size - 1) * write, start + (size - 1) * read
            write, read = -write, -read
        axes.append((write, read, size))
    writes, reads, sizes = zip(*sorted(axes, reverse=True), strict=True)
    joint = OffsetCalculator(sizes, writes, reads)
    sizes, (writes, reads) = joint.shape, joint.strides
    if sizes and writes[-1] == reads[-1] == 1:
        return Plan(sizes[:-1], writes[:-1], reads[:-1], sizes[-1]), to, start
    return Plan(sizes, writes, reads, 1), to, start


def reach(plan: Plan, strides: Ints) -> tuple[int, int]:
    """The lowest byte that an operand with these strides touches and one past the highest, from where it starts."""
    low, high = 0, plan.run
    for size, stride in zip(plan.shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def list_runs(plan: Plan, to: int, start: int, batch: int = 4096) -> Iterator[list[tuple[int, int, int]]]:
    """Every run as (target offset, source offset, bytes), `batch` at a time."""
    offsets = OffsetCalculator(plan.shape, plan.target, plan.source)
    for first in range(0, plan.runs, batch):
        writes, reads = offsets.get(np.arange(first, min(first + batch, plan.runs)))
        yield [(to + w, start + r, plan.run) for w, r in zip(writes.tolist(), reads.tolist(), strict=True)]


def split(plan: Plan, to: int, start: int, limit: int) -> Iterator[tuple[Plan, int, int]]:
    """Halve a copy until neither operand spans more than `limit` bytes, which must hold one run."""
    for strides in plan.target, plan.source:
        low, high = reach(plan, strides)
        if high - low > limit:
            spans = [(size - 1) * abs(stride) for size, stride in zip(plan.shape, strides, strict=True)]
            axis = spans.index(max(spans))
            half = plan.shape[axis] // 2
            for first, size in (0, half), (half, plan.shape[axis] - half):
                piece = plan._replace(shape=(*plan.shape[:axis], size, *plan.shape[axis + 1 :]))
                yield from split(piece, to + first * plan.target[axis], start + first * plan.source[axis], limit)
            return
    yield plan, to, start
