"""Keeping IREE's `SubgroupReduce` pipeline to the kernels that it gets right.

It gives the tile sizes of a reduction to every operation fused with it, by position. That gives wrong values unless
they all have the kept axes first and the reduced ones last. It also fails on several reduced axes if one is dynamic.
IREE chooses another pipeline if the target has no shuffles, so they are hidden from such kernels while it chooses.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir

from shortrt.compiler import irtools


@contextmanager
def shuffles_hidden(module: ir.Operation) -> Iterator[None]:
    """Around the phase that chooses pipelines."""
    real = {name: op.attributes["target"] for name, op in _variants(module) if _is_unsuited(op)}
    for name, op in _variants(module):
        if name in real:
            op.attributes["target"] = ir.Attribute.parse(
                re.sub(r"subgroup = [^,>]*", "subgroup = none", str(real[name]))
            )
    yield
    for name, op in _variants(module):
        if name in real:
            op.attributes["target"] = real[name]


def _variants(module: ir.Operation) -> Iterator[tuple[tuple[str, str], ir.Operation]]:
    for op in irtools.descendants(module, skip=("hal.executable.variant", *irtools.FUNCTIONS)):
        if op.name == "hal.executable.variant":
            yield (irtools.symbol(op.parent), irtools.symbol(op)), op


def _is_unsuited(variant: ir.Operation) -> bool:
    ops = [op for op in irtools.descendants(variant, skip="linalg.") if op.name.startswith("linalg.")]
    if any(
        op.name == "linalg.softmax" and op.attributes["dimension"].value != op.results[0].type.rank - 1 for op in ops
    ):
        return True
    ops = [op for op in ops if op.name != "linalg.fill" and len(op.results) and irtools.indexing_maps(op)]
    for op in ops:
        maps = irtools.indexing_maps(op)
        reduced = maps[-1].n_dims - len(maps[-1].results)
        if reduced > 1 and any("?" in str(operand.type) for operand in op.operands):
            return True
        if len(ops) > 1 and not all(map(_is_in_order, maps)):
            return True
        if any(irtools.producer(x) in ops and not _leads(each) for x, each in zip(op.operands, maps, strict=True)):
            return True
    return False


def _loops(indexing: ir.AffineMap) -> list[int]:
    return [int(number) for number in re.findall(r"d(\d+)", str(indexing).partition("->")[2])]


def _is_in_order(indexing: ir.AffineMap) -> bool:
    return _loops(indexing) == sorted(_loops(indexing))


def _leads(indexing: ir.AffineMap) -> bool:
    """Whether an operand is indexed by the first loops."""
    return _loops(indexing) == list(range(len(indexing.results)))
