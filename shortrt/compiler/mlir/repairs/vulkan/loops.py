"""Giving the operations of a kernel one order of loops.

Threads are assigned to each operation's loops by position. So a reduction that transposes its result is cleared by
other threads than those that add to it.
"""

import re

from iree.compiler import ir

from shortrt.compiler import irtools


def order_loops_as_results(module: ir.Operation) -> None:
    """For a module whose kernels have been outlined, and whose pipelines have yet to be chosen."""
    for op in irtools.descendants(module, skip=("linalg.", "util.func")):
        if op.name == "linalg.generic" and len(op.results):
            maps = irtools.indexing_maps(op)
            kept = [int(loop) for loop in re.findall(r"d(\d+)", str(maps[-1]).partition("->")[2])]
            if kept != sorted(kept) and maps[-1].is_projected_permutation:
                _rename(op, maps, dict(zip(kept, sorted(kept), strict=True)))


def _rename(op: ir.Operation, maps: list[ir.AffineMap], names: dict[int, int]) -> None:
    """Only parallel loops change places, so their kinds stay as they are."""
    loops = [ir.AffineDimExpr.get(names.get(loop, loop)) for loop in range(maps[0].n_dims)]
    renaming = ir.AffineMap.get(len(loops), 0, loops)
    renamed = [ir.AffineMap.get(len(loops), 0, [axis.compose(renaming) for axis in each.results]) for each in maps]
    op.attributes["indexing_maps"] = ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, renamed)))
    for inner in irtools.descendants(op):
        if inner.name == "linalg.index":
            loop = inner.attributes["dim"]
            inner.attributes["dim"] = ir.IntegerAttr.get(loop.type, names.get(loop.value, loop.value))
