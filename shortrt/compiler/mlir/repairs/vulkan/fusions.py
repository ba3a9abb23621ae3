"""Keeping apart the operations that IREE's SPIR-V pipelines cannot take in one kernel.

They choose tiles for a kernel's reduction, and apply them by position to every operation that is fused with it.

- One that broadcasts or transposes the result gets other threads than those that compute it, with no barrier between
  them, or is cut along the wrong axis. Both give wrong values.
- One that widens an operand gets the whole reduced axis as a single vector, which is unrolled. That takes minutes for
  an axis of hundreds, and never ends for a longer one.
"""

import math
import re

from iree.compiler import ir

from shortrt.compiler import irtools

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast", "tensor.extract_slice", "tensor.pad")
# What is inside these is not fused with anything outside.
_CLOSED = ("linalg.", "iree_linalg_ext.", "hal.executable", "flow.", "stream.")


def has_outer_softmax(module: ir.Operation) -> bool:
    """Whether a softmax over another axis than the last would reach a kernel whole, where `unfuse` cannot part it."""
    found = (op for op in irtools.descendants(module, skip=_CLOSED) if op.name == "linalg.softmax")
    return any(op.attributes["dimension"].value != op.operands[0].type.rank - 1 for op in found)


def unfuse(module: ir.Operation) -> None:
    """Fence such operands, in a module whose dispatches have yet to be formed."""
    # Of each tensor, as far back as the operations that make it could be fused:
    narrowest: dict[ir.Value, int] = {}  # the fewest bits that its elements have had
    reduced: set[ir.Value] = set()  # whether it comes from a reduction
    for op in list(irtools.descendants(module, skip=_CLOSED)):
        maps = irtools.indexing_maps(op) if op.name.startswith("linalg.") and len(op.results) else []
        inputs = list(op.operands)[: -len(op.results)] if maps else list(op.operands)[: op.name in _RESHAPES]
        reduces, fused = _reduces(op), []
        for at, x in enumerate(inputs):
            if not isinstance(x.type, ir.RankedTensorType):
                continue
            widened = reduces and narrowest.get(x, _bits(x)) < _bits(x)
            rearranged = maps and not reduces and x in reduced and maps[at] != maps[-1]
            if widened or rearranged:
                op.operands[at] = _fenced(op, x)
            else:
                fused.append(x)
        if reduces or op.name.startswith(("linalg.softmax", "iree_linalg_ext.")) or not reduced.isdisjoint(fused):
            reduced.update(op.results)
        if op.name == "iree_linalg_ext.dequantize_affine":  # becomes a widening later
            narrowest[op.results[0]] = _bits(op.operands[0])
        if fused and not reduces:
            narrowest |= dict.fromkeys(op.results, min(min(_bits(x), narrowest.get(x, 64)) for x in fused))


def keep_softmax_scalar(module: ir.Operation) -> None:
    """A softmax over the last axis stays one kernel. That must not get the pipeline that makes its axis a vector."""
    for kernel in irtools.descendants(module, skip=irtools.FUNCTIONS):
        choice = str(kernel.attributes.get("translation_info", "")) if kernel.name == "func.func" else ""
        if "BaseVectorize" not in choice:
            continue
        ops = [op for op in irtools.children(kernel) if irtools.indexing_maps(op) and len(op.results)]
        sums = [_size(op.results[0]) for op in ops if _reduces(op)]
        if sums and any(_size(op.results[0]) > min(sums) for op in ops):
            kernel.attributes["translation_info"] = ir.Attribute.parse(choice.replace("Vectorize", "Distribute"))


def _fenced(before: ir.Operation, x: ir.Value) -> ir.Value:
    """The same tensor, with its dynamic sizes, which the barrier would hide."""
    axes = [axis for axis in range(x.type.rank) if x.type.is_dynamic_dim(axis)]
    lines = [f"%axis{at} = arith.constant {at} : index\n%n{at} = tensor.dim %x, %axis{at} : {x.type}" for at in axes]
    lines.append(f"{'%hidden' if axes else '%result'} = util.optimization_barrier %x : {x.type}")
    if axes:
        lines.append(f"%result = flow.tensor.tie_shape %hidden : {x.type}{{{', '.join(f'%n{at}' for at in axes)}}}")
    return irtools.splice(before, "\n".join(lines), str(x.type), x=x)


def _reduces(op: ir.Operation) -> bool:
    """Whether a structured operation has a loop that does not index its result."""
    maps = irtools.indexing_maps(op) if op.name.startswith("linalg.") and len(op.results) else []
    return any(len(each.results) < each.n_dims for each in maps[-len(op.results) :])


def _size(value: ir.Value) -> int:
    return math.prod(max(size, 1) for size in value.type.shape)


def _bits(value: ir.Value) -> int:
    width = re.search(r"\d+", str(value.type.element_type))
    return int(width[0]) if width else 64  # index
