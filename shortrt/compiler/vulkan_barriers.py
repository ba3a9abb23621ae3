"""Putting in the barriers that IREE leaves out between the fused operations of a shader.

Its `BaseDistribute` pipeline shares out each operation among a workgroup's threads by itself, and passes results on
through memory. Where two do not share out alike, as a reduction over an outer axis and its broadcast do not, a thread
reads what another has yet to write. So each loop nest here waits for the earlier ones whose memory it touches.
"""

from iree.compiler import ir

from shortrt.compiler import irtools

_BARRIER = "spirv.ControlBarrier <Workgroup>, <Workgroup>, <AcquireRelease|UniformMemory|WorkgroupMemory>"
_SHARED = ("Workgroup>", "StorageBuffer>")


def find_unordered(module: ir.Operation) -> set[str]:
    """The kernels that need it, in a module whose pipelines have just been chosen."""
    return {
        irtools.symbol(op)
        for op in irtools.descendants(module, skip=irtools.FUNCTIONS)
        if op.name == "func.func"
        and "BaseDistribute" in str(op.attributes.get("translation_info", ""))
        and sum(map(_is_shared_out, irtools.descendants(op))) > 1
    }


def _is_shared_out(op: ir.Operation) -> bool:
    return op.name.startswith(("linalg.", "iree_linalg_ext.")) and not op.name.endswith((".yield", ".index"))


def insert_barriers(module: ir.Operation, kernels: set[str]) -> None:
    """Order the loop nests of those kernels, once they are SPIR-V."""
    for op in irtools.descendants(module, skip=("spirv.func", *irtools.FUNCTIONS)):
        if op.name == "spirv.func" and irtools.symbol(op) in kernels:
            for name in _order(op.regions[0].blocks[0], repeated=False):
                variable = ir.SymbolTable(op.parent)[name]
                if "binding" in variable.attributes:  # without this, a barrier does not show a buffer's writes
                    variable.attributes["coherent"] = ir.UnitAttr.get()


def _order(block: ir.Block, repeated: bool) -> set[str]:
    """For a block that all of a workgroup's threads run. Gives the variables through which they pass values."""
    read: set[str] = set()
    written: set[str] = set()
    passed: set[str] = set()
    *steps, end = (op.operation for op in block.operations)
    for op in steps:
        if body := _body_over_tiles(op):
            passed |= _order(body, repeated=True)
        loads, stores = _variables(op, "spirv.Load"), _variables(op, "spirv.Store")
        if conflicts := written & loads or (read | written) & stores:
            irtools.splice(op, _BARRIER)
            passed |= conflicts
        read, written = read | loads, written | stores
    if repeated and passed:  # the next tile uses the same workgroup memory
        irtools.splice(end, _BARRIER)
    return passed


def _variables(op: ir.Operation, access: str) -> set[str]:
    """The variables, of those that threads share, that an operation or anything inside it loads or stores."""
    found = set()
    for each in (op, *irtools.descendants(op)):
        if each.name == access and str(each.operands[0].type).endswith(_SHARED):
            found |= _addresses(each.operands[0], first_only=True)
    return found


def _addresses(value: ir.Value, first_only: bool = False) -> set[str]:
    """The global variables that a value is computed from. With `first_only`, the one that a pointer points into."""
    found, seen, waiting = set(), set(), [value]
    while waiting:
        if (op := irtools.producer(waiting.pop())) is not None and op not in seen:
            seen.add(op)
            waiting += list(op.operands)[: 1 if first_only else None]
            if op.name == "spirv.mlir.addressof":
                found.add(str(op.attributes["variable"].value))
    return found


def _body_over_tiles(op: ir.Operation) -> ir.Block | None:
    """The body of a loop in which a workgroup takes one tile after another. Its threads all take the same turns."""
    if op.name != "spirv.mlir.loop":
        return None
    entry, _header, body, *_ = op.regions[0].blocks
    origins = " ".join(name for start in entry.operations[0].operands for name in _addresses(start))
    if "LocalInvocationId" in origins:
        return None
    inner = any(_body_over_tiles(child.operation) for child in body.operations)
    return body if inner or "WorkgroupId" in origins else None
