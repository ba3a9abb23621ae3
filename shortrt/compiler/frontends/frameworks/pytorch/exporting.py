"""Tracing a module, quietly and without changing it."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.frontends.frameworks.pytorch.state import lasting_changes
from shortrt.compiler.frontends.frameworks.pytorch.tracing import Trace, trace
from shortrt.dtypes import BY_NAME, Array
from shortrt.errors import ArgumentError, CompileError

_REMEDIES = {
    "data-dependent|Could not guard|GuardOnDataDependent": "Its Python code branches or loops on a tensor's values. "
    'Use torch.where or torch.cond there, or torch.compile(model, backend="shortrt"), which runs such code in Python.',
    "assigns to a tensor's .data": "Assign to the buffer itself, or use its copy_().",
    "shape or type of the state": "Give it its final shape and type from the start, or pass it as an argument.",
    "within a branch or a loop": "Make that check before torch.cond or the loop.",
    "Constraints violated|specialized": "The module fixes or limits an axis that dynamic_shapes leaves open. "
    "Use torch.export.Dim.AUTO for that axis, and a size above 1 in the example.",
    "dynamic_shapes": "Give dynamic_shapes one entry for each argument, as torch.export.export takes it.",
    "not a known type|Unsupported input type": "Take and return only tensors, in tuples, lists and dicts.",
    "Tensor dtype mismatch": "If it turns torch.autocast on, turn that on around the call instead.",
    "No ONNX function found": "Compute that operator before or after the module, or spell it with others.",
    "": "Check that module(*example) runs, and that torch.export.export(module, example) does.",
}


def to_numpy(tensor: Any) -> Array:
    """On the tensor's own memory where that is contiguous."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    if not flat.numel():
        return np.empty(tuple(tensor.shape), dtype)
    array: Array = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return array.view(dtype).reshape(tuple(tensor.shape))


def to_tensor(array: Array) -> Any:
    """A copy."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    to_numpy(tensor)[...] = array
    return tensor


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch warns at length about every export, and prints the whole graph of one that fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # it runs the user's code, which may raise anything
        cause: BaseException = error
        while type(cause).__module__.startswith("torch.onnx") and cause.__cause__:
            cause = cause.__cause__
        text = f"{type(cause).__name__}: {cause}"
        remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text))
        reason = re.sub(r" (For more information|\(unhinted|See https).*", "", text.strip().splitlines()[0])[:240]
        raise CompileError(f"PyTorch cannot export {name} ({reason}).\n{remedy}") from None


def export(module: Any, args: tuple[Any, ...], named: dict[str, Any], dynamic_shapes: Any) -> Trace:
    name = type(module).__name__
    if any(each.training for each in module.modules() if not isinstance(each, torch.fx.GraphModule)):
        raise ArgumentError(
            f"{name} is in training mode, in which dropout and batch norms compute something else.\n"
            "Call .eval() on it first."
        )

    def own(value: Any) -> Any:
        """One tensor that is given twice would be traced as one argument."""
        if isinstance(value, torch.Tensor):
            return value.detach().clone(memory_format=torch.contiguous_format)
        return to_tensor(np.asarray(value)) if hasattr(value, "__array__") else value

    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by their identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, named)
    args, named = pytree.tree_map(own, (args, named))

    def traced(buffers: Sequence[str]) -> tuple[Trace, dict[str, bool]]:
        with explained(name):
            found = trace(module, args, named, dynamic_shapes, buffers)
            return found, lasting_changes(module, args, named, found, buffers) if found.changed else {}

    found, lasting = traced(())
    if buffers := [path for path, can_be_buffer in lasting.items() if can_be_buffer]:
        found, lasting = traced(buffers)
    if lasting:
        raise CompileError(
            f"{name} changes {', '.join(list(lasting)[:3])} in a call, and a program would keep its first value.\n"
            "Keep state in a tensor of fixed shape and type that is an attribute of a module, or pass it as an "
            'argument. Or use torch.compile(model, backend="shortrt"), which runs such code in Python.'
        )
    return found
