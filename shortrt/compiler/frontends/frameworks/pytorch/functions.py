"""A plain function of tensors as a module."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from shortrt.errors import CompileError


def as_module(function: Callable[..., Any]) -> Any:
    """What the function refers to becomes the module's attributes, so that it is traced and watched as theirs are."""
    name = getattr(function, "__name__", type(function).__name__)

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        return function(*args, **named)

    with contextlib.suppress(ValueError):  # PyTorch's own functions have no signature
        signature, first = inspect.signature(function), inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    module = type(name, (torch.nn.Module,), {"forward": forward})().eval()
    for key, value in _referred(function, name).items():
        # The function would go on using its own tensor, whatever became of the attribute.
        if not isinstance(value, torch.Tensor) and not hasattr(value, "__array__"):
            setattr(module, f"{key}_" if hasattr(module, key) else key, value)
    return module


def _referred(function: Any, name: str) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        given = {f"argument{at}": value for at, value in enumerate(function.args)}
        return _referred(function.func, name) | given | function.keywords
    if inspect.ismethod(function):
        return _referred(function.__func__, name) | {"self": function.__self__}
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return {} if inspect.isbuiltin(function) else {"self": function}
    for step in dis.get_instructions(function):
        is_nonlocal = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
        if is_nonlocal or step.opname == "STORE_GLOBAL":
            raise CompileError(
                f"{name} assigns to the outer variable {step.argval}, and a program would keep its first value.\n"
                "Pass it as an argument and return the new value, or keep it in a buffer of an nn.Module."
            )
    variables = inspect.getclosurevars(function)
    return {**variables.globals, **variables.nonlocals}
