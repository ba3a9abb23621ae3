"""What translations share. Each gets an operator's arguments, with ONNX values for tensors, and writes nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]  # by operator


def number(value: Any, like: Any) -> Any:
    """A constant of another value's type. Left to itself, the exporter takes every float through float32."""
    return op.Constant(value=ir.tensor(value, dtype=like.dtype))


def tensors(*given: Any) -> list[Any]:
    """Operands whose types are already promoted, of which some may still be Python's numbers."""
    like = next(each for each in given if isinstance(each, ir.Value))
    values = [each if isinstance(each, ir.Value) else number(each, like) for each in given]
    for value in values:
        value.dtype = like.dtype
    return values


def size_list(sizes: Sequence[Any]) -> Any:
    """One tensor of sizes that are numbers or values."""
    parts = [op.Reshape(each, [1]) if isinstance(each, ir.Value) else op.Constant(value_ints=[each]) for each in sizes]
    return op.Concat(*parts, axis=0)


def positions(count: Any, after: int = 0) -> Any:
    """The numbers below `count`, with axes of 1 after theirs."""
    numbers = op.Range(0, count, 1)
    return op.Unsqueeze(numbers, list(range(1, after + 1))) if after else numbers


def extension(operator: str, x: Any, domain: str = "", /, **attributes: Any) -> Any:
    """An operator that our graph knows and the exporter's opset lacks."""
    result = op.Identity(x)
    node = result.producer()
    node.op_type = operator
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})
    if domain:
        node.domain, node.version = domain, 1
    return result
