"""Telling apart the traces of dispatches."""

from iree.compiler import ir

from shortrt.compiler import irtools


def number_traces(module: ir.Operation) -> None:
    """For a module in the `flow` dialect. Give the two traces of each dispatch a mark of their own.

    IREE names them after code that several dispatches may share, and later reorders them.
    """
    before, mark = None, ""
    for number, op in enumerate(irtools.descendants(module, skip=irtools.EXECUTABLES)):
        name, _, side = op.attributes["key"].value.rpartition(" ") if op.name == "flow.tensor.trace" else ("", "", "")
        if op.name == "flow.dispatch":
            mark = f" #[{number}] "
            if before:
                before.attributes["key"] = ir.StringAttr.get(mark.join(before.attributes["key"].value.rsplit(" ", 1)))
        before = op if side == "inputs" and "::" in name else None if op.name == "flow.dispatch" else before
        if side == "outputs" and "::" in name:
            op.attributes["key"] = ir.StringAttr.get(f"{name}{mark}{side}")
