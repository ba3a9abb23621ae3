"""Keeping a long reduced axis out of a shader's vectors.

IREE's `BaseVectorize` pipeline steps through a reduction, but gives whatever is fused with it the whole reduced axis as
one vector, and unrolls that. It takes minutes for an axis of hundreds, and never ends for a longer one.
"""

import math
import re

from iree.compiler import ir

from shortrt.compiler import irtools

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast", "tensor.extract_slice", "tensor.pad")


def unfuse_widenings(module: ir.Operation) -> None:
    """Before dispatches are formed: IREE would widen an operand inside the product or sum that takes it."""
    known: dict[ir.Value, int] = {}
    for op in list(irtools.descendants(module, skip=("linalg.", "hal.executable", "flow.", "stream."))):
        if _reduces(op):
            for at, value in enumerate(_inputs(op)):
                if isinstance(value.type, ir.RankedTensorType) and _narrowest(value, known) < _bits(value):
                    text = f"%result = util.optimization_barrier %x : {value.type}"
                    op.operands[at] = irtools.splice(op, text, str(value.type), x=value)


def keep_broadcasts_scalar(module: ir.Operation) -> None:
    """Once pipelines have been chosen: a kernel that broadcasts a reduction back gets the one that has no vectors."""
    for kernel in irtools.descendants(module, skip=irtools.FUNCTIONS):
        choice = str(kernel.attributes.get("translation_info", "")) if kernel.name == "func.func" else ""
        if "BaseVectorize" in choice:
            ops = [op for op in irtools.children(kernel) if irtools.indexing_maps(op)]
            sums = [_size(op.results[0]) for op in ops if _reduces(op)]
            if sums and any(_size(op.results[0]) > min(sums) for op in ops):
                scalar = choice.replace("BaseVectorize", "BaseDistribute")
                kernel.attributes["translation_info"] = ir.Attribute.parse(scalar)


def _reduces(op: ir.Operation) -> bool:
    """Whether a structured operation has a loop that does not index its result."""
    maps = irtools.indexing_maps(op) if op.name.startswith("linalg.") else []
    return bool(maps and len(op.results)) and any(len(each.results) < each.n_dims for each in maps[-len(op.results) :])


def _inputs(op: ir.Operation) -> list[ir.Value]:
    return list(op.operands)[: -len(op.results)]


def _size(value: ir.Value) -> int:
    return math.prod(max(size, 1) for size in value.type.shape)


def _bits(value: ir.Value) -> int:
    width = re.search(r"\d+", str(value.type.element_type))
    return int(width[0]) if width else 64  # index


def _narrowest(value: ir.Value, known: dict[ir.Value, int]) -> int:
    """The fewest bits that the elements of a tensor have had, in the operations that could be fused to make it."""
    waiting = [value]
    while waiting:  # with no recursion, since such a chain can be as long as a model
        sources = _sources(waiting[-1])
        if unknown := [source for source in sources if source not in known]:
            waiting += unknown
        else:
            current = waiting.pop()
            known[current] = min([_bits(current), *(known[source] for source in sources)])
    return known[value]


def _sources(value: ir.Value) -> list[ir.Value]:
    op = irtools.producer(value)
    if op is None or not (op.name in _RESHAPES or (irtools.indexing_maps(op) and not _reduces(op))):
        return []
    operands = [op.operands[0]] if op.name in _RESHAPES else _inputs(op)
    return [operand for operand in operands if isinstance(operand.type, ir.RankedTensorType)]
