"""Skipping a kernel that has no workgroups, as one over an empty dynamic axis has.

CUDA and HIP refuse such a launch, after which IREE fails all later work on the device. Vulkan refuses empty buffers.
"""

from iree.compiler import ir

from shortrt.compiler import irtools

_HAS_WORK = """%zero = arith.constant 0 : index
    %fewer = arith.minsi %x, %y : index
    %fewest = arith.minsi %fewer, %z : index
    %result = arith.cmpi sgt, %fewest, %zero : index"""
_WORKGROUPS = slice(3, 6)  # among the operands, after the command buffer, the executable and the function


def skip_empty_launches(module: ir.Operation) -> None:
    """Guard the launches of a module that has reached the `hal` dialect, and tell the runtime so."""
    for op in list(irtools.descendants(module, skip="hal.executable")):
        if op.name == "hal.command_buffer.dispatch":
            x, y, z = counts = list(op.operands)[_WORKGROUPS]
            if not all(map(irtools.constant, counts)):
                has_work = irtools.splice(op, _HAS_WORK, "i1", x=x, y=y, z=z)
                irtools.splice(op, "scf.if %has_work { scf.yield }", has_work=has_work)
                (guard,) = irtools.users(has_work)
                op.move_before(next(irtools.children(guard)))
    for function in irtools.exports(module).values():
        entries = irtools.reflection(function) | {"shortrt.skips_empty_launches": ir.StringAttr.get("1")}
        function.attributes["iree.reflection"] = ir.DictAttr.get(entries)
