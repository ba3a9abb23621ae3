"""Keeping IREE's `SubgroupReduce` pipeline from a reduction over several axes of a dynamic shape, on which it fails.

IREE chooses another pipeline if the target has no shuffles, so they are hidden from such a kernel while it chooses.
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
    return any(
        op.name == "linalg.generic"
        and str(op.attributes["iterator_types"]).count("reduction") > 1
        and any("?" in str(operand.type) for operand in op.operands)
        for op in irtools.descendants(variant, skip="linalg.")
    )
