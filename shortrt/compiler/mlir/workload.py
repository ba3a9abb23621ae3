"""Recognising functions with so little to do that handing them to a worker thread costs more than running them."""

import math
from functools import partial
from itertools import takewhile

from iree.compiler import ir

from shortrt.compiler import irtools

_MAX_COMMANDS = 16
_MAX_STEPS = 32 << 10
_MAX_CONSTANT_BYTES = 1 << 20
_BYTES_A_STEP = 16

# Operations that repeat, can fail, leave the module or fetch parameters.
_UNBOUNDED = (
    "cf.assert", "scf.for", "scf.while", "scf.parallel", "affine.for", "util.call", "func.call", "stream.cmd.call",
    "stream.cmd.collective", "stream.cmd.parameter.", "stream.timepoint.export",
)  # fmt: skip


def small_up_to(function: ir.Operation, module: ir.Operation) -> int:
    """The most that dynamic axes may be for a function to be small, or 0. No shape may depend on values."""
    if any(op.name == "stream.resource.load" for op in irtools.descendants(function)):
        return 0
    return max(takewhile(partial(is_small, function, module), (4**n for n in range(1, 8))), default=0)


def is_small(function: ir.Operation, module: ir.Operation, dynamic: float = math.inf) -> bool:
    """Whether a function in the `stream` dialect, and the setting up of its module, take a few steps and no more.

    Each size that is not known counts as `dynamic`.
    """
    if len(function.regions[0].blocks) > 1 or not _is_little(function, module, dynamic):
        return False
    for initializer in irtools.children(module):
        if initializer.name == "util.initializer":
            ops = irtools.descendants(initializer)
            sizes = [irtools.constant(op.operands[2]) for op in ops if op.name == "stream.resource.try_map"]
            if sum(math.inf if size is None else size for size in sizes) > _MAX_CONSTANT_BYTES:
                return False
            if not _is_little(initializer, module, math.inf):
                return False
    return True


def _is_little(function: ir.Operation, module: ir.Operation, dynamic: float) -> bool:
    commands, steps = 0, 0.0
    for op in irtools.descendants(function):
        if op.name.startswith(_UNBOUNDED) and (op.name != "cf.assert" or dynamic == math.inf):
            return False
        if op.name == "stream.cmd.dispatch":
            commands += 1
            steps += sum(_kernel_steps(module, dynamic, *entry.value) for entry in op.attributes["entry_points"])
        elif op.name in ("stream.cmd.copy", "stream.cmd.fill"):
            commands += 1
            length = irtools.constant(op.operands[6 if op.name == "stream.cmd.copy" else 3])
            steps += dynamic if length is None else length / _BYTES_A_STEP
        if commands > _MAX_COMMANDS or steps > _MAX_STEPS:
            return False
    return True


def _kernel_steps(module: ir.Operation, dynamic: float, executable: str, *path: str) -> float:
    """An upper bound on the loop iterations of one dispatch."""
    op = ir.SymbolTable(module)[executable].operation
    inner = [child for child in irtools.children(op) if child.name == "builtin.module"]
    if op.name != "stream.executable" or not inner:  # Code from elsewhere.
        return math.inf
    return sum(_steps(each, dynamic) for each in irtools.descendants(irtools.functions(inner[0])[path[-1]]))


def _steps(op: ir.Operation, dynamic: float) -> float:
    if op.name.startswith(_UNBOUNDED) or op.name in ("cf.br", "cf.cond_br"):
        return math.inf
    # A kernel that deals out its own work decides for itself how much there is.
    if "workgroup." in op.name:
        return math.inf
    tensors = [v.type for v in (*op.operands, *op.results) if isinstance(v.type, ir.RankedTensorType)]
    if dynamic == math.inf and not all(tensor.has_static_shape for tensor in tensors):
        return math.inf
    if not tensors or not op.name.startswith(("linalg.", "iree_linalg_ext.")):
        return 0
    if not (maps := irtools.indexing_maps(op)):
        largest = max(math.prod(n if n >= 0 else dynamic for n in tensor.shape) for tensor in tensors)
        linear = op.name.endswith((".pack", ".unpack", ".scatter", ".gather", ".scan", ".softmax"))
        return float(largest if linear else largest**2)
    extents = {}
    for operand, indexing in zip(op.operands, maps, strict=False):
        for expression, size in zip(indexing.results, getattr(operand.type, "shape", ()), strict=True):
            if isinstance(expression, ir.AffineDimExpr):
                extents[expression.position] = size if size >= 0 else dynamic
    return float(math.prod(extents.values()))
