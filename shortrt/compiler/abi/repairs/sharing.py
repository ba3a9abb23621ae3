"""Tensors that a kernel makes from numbers alone, such as a range or a 64-bit fill, and that several operations use.

IREE makes no copy before it writes into one, since it means to compute it again for each user. Then it merges those
computations, and the users overwrite one another. Behind a barrier, such a tensor is copied like any other.
"""

from collections.abc import Iterator

from iree.compiler import ir

from shortrt.compiler import irtools

_VIEWS = ("flow.tensor.reshape", "flow.tensor.bitcast", "flow.tensor.tie_shape")
_WRITERS = ("flow.tensor.update", "flow.tensor.store", "util.call", "scf.", "cf.")


def copy_before_writing(module: ir.Operation) -> None:
    """For a module in the `flow` dialect."""
    for op in list(irtools.descendants(module, skip=("flow.executable", "stream.executable", "hal.executable"))):
        if op.name != "flow.dispatch" or irtools.of_type(op.operands, "tensor<"):
            continue
        for result in op.results:
            if len(users := list(_users(result))) > 1 and any(map(_may_write, users)):
                _hide(op, result)


def _users(value: ir.Value) -> Iterator[ir.Operation]:
    for use in value.uses:
        user = use.owner.operation
        yield from _users(user.results[0]) if user.name in _VIEWS else [user]


def _may_write(op: ir.Operation) -> bool:
    ties = op.attributes["tied_operands"] if "tied_operands" in op.attributes else ()  # noqa: SIM401
    return op.name.startswith(_WRITERS) or any(tie.value >= 0 for tie in ties)


def _hide(op: ir.Operation, value: ir.Value) -> None:
    uses = [(use.owner, use.operand_number) for use in value.uses]
    with ir.InsertionPoint.after(op), op.location:
        hidden = ir.Operation.create("util.optimization_barrier", [value.type], [value]).result
    for user, at in uses:
        user.operands[at] = hidden
