"""Telling whether what a module changes in its attributes is state, by calling it.

Much is not: a table that is computed on first use, weights that a hook normalises anew, attention that is kept
for a plot.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.frontends.frameworks.pytorch.aliasing import written_weights
from shortrt.compiler.frontends.frameworks.pytorch.attributes import contents
from shortrt.compiler.frontends.frameworks.pytorch.running import agree, as_exported
from shortrt.compiler.frontends.frameworks.pytorch.tracing import (
    Trace,
    is_alike,
    is_unchanged,
    make_buffers,
    owner_of,
)

_ELSEWHERE = "something outside itself, such as Python's or NumPy's random numbers,"


def _other(tensor: Any) -> Any:
    return torch.rand_like(tensor) if tensor.is_floating_point() else torch.zeros_like(tensor)


def _values(module: Any, kept: dict[str, Any]) -> dict[str, Any]:
    """A copy of what the attributes hold, but for the state that a program does keep."""
    return {
        path: x.clone() if type(x) is torch.Tensor else x for path, x in contents(module).items() if path not in kept
    }


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def is_same(a: Any, b: Any) -> bool:
        return is_unchanged(a, b) or (is_alike(a, b) and bool(((a == b) | (a.isnan() & b.isnan())).all()))

    return [path for path in old | new if not is_same(old.get(path), new.get(path))]


def lasting_changes(module: Any, args: Any, named: Any, trace: Trace, buffers: Sequence[str]) -> dict[str, bool]:
    """The attributes by which one call may tell on a later one, and for each whether a buffer could stand for it.

    There are none if a result is the same after other calls as on a new module, and repeating a call changes nothing.
    """
    written = written_weights(trace.program)
    state = written & {*trace.program.graph_signature.buffers, *trace.program.graph_signature.parameters}

    def history(*changes: Any) -> tuple[list[Any], list[dict[str, Any]]]:
        """The results of some calls, and the attributes before each call and at the end."""
        with as_exported(module, written):
            make_buffers(module, buffers)
            kept = {path: getattr(*owner_of(module, path)).clone() for path in state}
            results, values = [], [_values(module, kept)]
            for change in changes:
                for path, first in kept.items():
                    getattr(*owner_of(module, path)).data = first.clone()
                torch.default_generator.manual_seed(0)
                given, by_name = pytree.tree_map_only(torch.Tensor, change, (args, named))
                found = pytree.tree_leaves(module(*given, **by_name))
                results.append(pytree.tree_map_only(torch.Tensor, torch.clone, found))
                values.append(_values(module, kept))
            return results, values

    (fresh,), (start, first) = history(torch.clone)
    try:
        later, (_, *values) = history(_other, torch.clone, torch.clone)
    except Exception:  # the user's code, which may not take made-up values
        later, (_, *values) = history(torch.clone, torch.clone, torch.clone)
    unsettled = _differing(values[-2], values[-1])
    if not unsettled and all(agree(fresh, each) for each in later[1:]):
        return {}
    attributes = {f"{prefix}.{name}".lstrip(".") for prefix, each in module.named_modules() for name in vars(each)}
    changed = dict.fromkeys(unsettled + _differing(start, first) + _differing(start, values[0])) or [_ELSEWHERE]
    return {path: path in attributes and is_alike(start.get(path), first.get(path)) for path in changed}
