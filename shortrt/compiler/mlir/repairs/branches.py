"""Branches of the VM that pass on both 32- and 64-bit numbers.

A branch copies its operands to their registers one by one, in an order meant to read each before it is overwritten.
IREE works that order out as if a 64-bit register did not overlap a 32-bit one. Where they do, a loop starts with a
wrong counter or offset. So all the numbers that such a branch passes are made 64 bits wide.
"""

from collections import defaultdict

from iree.compiler import ir

from shortrt.compiler import irtools

_CONDITIONS = {"vm.br": 0, "vm.cond_br": 1, "vm.br_table": 1, "vm.yield": 0}  # operands before those that are passed on
_NARROW, _WIDE = {"i32", "f32"}, {"i64", "f64"}
_WIDEN = {"i32": [("vm.ext.i32.i64.u", "i64")], "f32": [("vm.bitcast.f32.i32", "i32"), ("vm.ext.i32.i64.u", "i64")]}
_RESTORE = {"i32": [("vm.trunc.i64.i32", "i32")], "f32": [("vm.trunc.i64.i32", "i32"), ("vm.bitcast.i32.f32", "f32")]}


def pass_one_width(module: ir.Operation) -> None:
    """Change a module that has reached the `vm` dialect."""
    arrivals: defaultdict[ir.Block, list[tuple[ir.Operation, int]]] = defaultdict(list)
    for op in irtools.descendants(module):
        if (first := _CONDITIONS.get(op.name)) is not None:
            for block in op.successors:
                arrivals[block].append((op, first))
                first += len(block.arguments)
    for block, branches in arrivals.items():
        kinds = [str(argument.type) for argument in block.arguments]
        if _NARROW.isdisjoint(kinds) or _WIDE.isdisjoint(kinds) or len(branches) != len(block.predecessors):
            continue
        for at, (argument, kind) in enumerate(zip(block.arguments, kinds, strict=True)):
            if kind in _NARROW:
                for branch, first in branches:
                    branch.operands[first + at] = _convert(branch, branch.operands[first + at], _WIDEN[kind])
                uses = [(use.owner, use.operand_number) for use in argument.uses]
                argument.set_type(ir.IntegerType.get_signless(64))
                restored = _convert(block.operations[0], argument, _RESTORE[kind])
                for user, position in uses:
                    user.operands[position] = restored


def _convert(before: ir.Operation, value: ir.Value, steps: list[tuple[str, str]]) -> ir.Value:
    for name, kind in steps:
        value = ir.Operation.create(name, [ir.Type.parse(kind)], [value], ip=ir.InsertionPoint(before)).result
    return value
