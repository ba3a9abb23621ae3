"""Tensors that a kernel makes from numbers alone, such as a range or a 64-bit fill, and that several operations use.

IREE makes no copy before it writes into one, since it means to compute it again for each user. Then it merges those
computations, and the users overwrite one another. So each writer gets its own, which a barrier sets apart. So does a
user inside a loop, for which IREE would leave the computation outside every submission and then fail to compile.
"""

from collections.abc import Iterator

from iree.compiler import ir

from shortrt.compiler import irtools

_VIEWS = ("flow.tensor.reshape", "flow.tensor.bitcast", "flow.tensor.tie_shape")
_WRITERS = ("flow.tensor.update", "flow.tensor.store", "util.call", "scf.", "cf.")


Path = list[ir.OpResult]  # a result of a dispatch, and then each view of it


def copy_before_writing(module: ir.Operation) -> None:
    """For a module in the `flow` dialect."""
    for op in list(irtools.descendants(module, skip=irtools.EXECUTABLES)):
        if op.name == "flow.dispatch" and not irtools.of_type(op.operands, "tensor<"):
            uses = [use for result in op.results for use in _uses([result])]
            writes = [use for use in uses if len(uses) > 1 and (_may_write(use[1]) or use[1].parent != op.parent)]
            if len(op.operands):
                for path, user, at in writes:
                    user.operands[at] = _again(path, user)
            elif writes:  # Behind a barrier, it is copied like any other tensor.
                for result in op.results:
                    direct = [(use.owner, use.operand_number) for use in result.uses]
                    hidden = _hidden(result, ir.InsertionPoint.after(op))
                    for user, at in direct:
                        user.operands[at] = hidden


def _uses(path: Path) -> Iterator[tuple[Path, ir.Operation, int]]:
    for use in path[-1].uses:
        user = use.owner.operation
        yield from _uses([*path, user.results[0]]) if user.name in _VIEWS else [(path, user, use.operand_number)]


def _may_write(op: ir.Operation) -> bool:
    ties = op.attributes["tied_operands"] if "tied_operands" in op.attributes else ()  # noqa: SIM401
    return op.name.startswith(_WRITERS) or any(tie.value >= 0 for tie in ties)


def _hidden(value: ir.Value, place: ir.InsertionPoint) -> ir.Value:
    return ir.Operation.create("util.optimization_barrier", [value.type], [value], ip=place).result


def _again(path: Path, user: ir.Operation) -> ir.Value:
    first, *views = (value.owner.clone(ir.InsertionPoint(user)) for value in path)
    first.operands[0] = _hidden(first.operands[0], ir.InsertionPoint(first))
    value = first.results[path[0].result_number]
    for view in views:
        view.operands[0], value = value, view.results[0]
    return value
