"""Which tensors of a traced graph share their memory, and which are written."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

# By function: the name of its argument that turns it on, and the default of that.
_DROPOUTS = {
    functional.dropout: ("training", True),
    functional.dropout1d: ("training", True),
    functional.dropout2d: ("training", True),
    functional.dropout3d: ("training", True),
    torch.dropout: ("train", True),
}


def is_idle_dropout(function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> bool:
    """Such a call gives the very tensor that it got, but a copy when it is traced."""
    if function not in _DROPOUTS:
        return False
    switch, default = _DROPOUTS[function]
    given = dict(zip(("input", "p", switch), args, strict=False)) | dict(named)
    return given.get(switch, default) is False or (type(given.get("p")) in (int, float) and given["p"] == 0)


def storage_of(value: Any) -> int | None:
    """A number that is the same for all views of one tensor, fake or real."""
    has_one = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return int(value.untyped_storage()._cdata) if has_one else None


def written_weights(program: Any) -> set[str]:
    """The parameters, buffers and constants that the operators of an exported program change in place."""
    storages: set[int | None] = set()
    for node in program.graph.nodes:
        parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
        given = dict(zip((each.name for each in parameters), node.args, strict=False)) | node.kwargs
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        torch.fx.map_arg(written, lambda each: storages.add(storage_of(each.meta.get("val"))))
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return {
        spec.target
        for spec, node in pairs
        if spec.target and storage_of(node.meta.get("val")) in storages and not _is_literal(node)
    }


def _is_literal(node: Any) -> bool:
    """Whether `torch.tensor` made it. Each call works on a copy of that, though their fakes share a storage."""
    return bool(node.users) and all(user.target == torch.ops.aten.lift_fresh_copy.default for user in node.users)
