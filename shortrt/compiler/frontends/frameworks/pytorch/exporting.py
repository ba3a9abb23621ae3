"""Tracing a module, quietly and without changing it."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shortrt.compiler.frontends.frameworks.pytorch.attributes import borrowed
from shortrt.compiler.frontends.frameworks.pytorch.examples import Example
from shortrt.compiler.frontends.frameworks.pytorch.state import lasting_changes
from shortrt.compiler.frontends.frameworks.pytorch.tracing import Trace, trace
from shortrt.errors import ArgumentError, CompileError

_REMEDIES = {
    "data-dependent|Could not guard|GuardOnDataDependent": "Its Python code branches or loops on a tensor's values. "
    'Use torch.where or torch.cond there, or torch.compile(model, backend="shortrt"), which runs such code in Python.',
    "assigns to a tensor's .data": "Assign to the buffer itself, or use its copy_().",
    "writes to a tensor": "Pass that tensor as an argument, or make it a buffer of an nn.Module.",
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


def export(module: Any, example: Example) -> Trace:
    training = [each for each in module.modules() if each.training and not isinstance(each, torch.fx.GraphModule)]
    if not training:
        return _with_state(module, example)
    with borrowed(module):
        for each in training:
            each.training = False
        found = _with_state(module, example)
    with contextlib.suppress(CompileError):
        if code_of(_with_state(module, example).program) == code_of(found.program):
            return found
    raise ArgumentError(
        f"{type(training[0]).__name__} is in training mode, in which it computes something else, as dropout and batch "
        "norms do.\nCall .eval() on it first."
    )


def code_of(program: Any) -> list[str]:
    return [each.code for each in program.graph_module.modules() if hasattr(each, "code")]


def _with_state(module: Any, example: Example) -> Trace:
    name, (args, named, dynamic_shapes) = type(module).__name__, example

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
