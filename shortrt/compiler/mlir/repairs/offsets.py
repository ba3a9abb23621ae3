"""Offsets into shared allocations that pass through a loop or a branch.

IREE works out no range for an aligned size that could overflow, such as one with two dynamic factors. Where that
meets a constant offset at a loop's head, it takes the constant for both, and the first round reads the wrong memory.
So sizes are given a bound before they are aligned, which takes running the `stream` phase in parts.
"""

from iree.compiler import ir

from shortrt.compiler import irtools

BEFORE = """iree-util-verify-initialization-order, iree-stream-tensor-transformation-pipeline,
    iree-stream-async-transformation-pipeline, iree-stream-schedule-allocation"""
AFTER = """iree-stream-cmd-transformation-pipeline, iree-stream-optimization-pipeline, iree-stream-cleanup-pipeline,
    symbol-dce"""
_BOUND = f"%result = util.assume.int %size<umin = 0, umax = {2**53}> : index"


def is_exposed(module: ir.Operation) -> bool:
    """Whether a module in the `flow` dialect has both dynamic tensors and control flow that passes tensors on."""
    branches = dynamic = False
    for op in irtools.descendants(module, skip=irtools.EXECUTABLES):
        tensors = irtools.of_type((*op.operands, *op.results), "tensor<")
        branches |= bool(tensors) and op.name.startswith(("scf.", "cf.", "arith.select"))
        dynamic |= any("?" in str(value.type) for value in tensors)
    return branches and dynamic


def bound_sizes(module: ir.Operation) -> None:
    for op in list(irtools.descendants(module, skip=irtools.EXECUTABLES)):
        for at, size in enumerate(op.operands if op.name in ("stream.resource.pack", "util.align") else ()):
            if str(size.type) == "index" and irtools.constant(size) is None:
                op.operands[at] = irtools.splice(op, _BOUND, "index", size=size)
