"""The arguments on which a module is traced, and which of their axes stay open."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shortrt.compiler.frontends.frameworks.pytorch.tensors import to_tensor


class Example(NamedTuple):
    args: tuple[Any, ...]
    named: dict[str, Any]
    dynamic_shapes: Any

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(x.shape) for x in pytree.tree_leaves((self.args, self.named)) if torch.is_tensor(x)]


def example_of(module: Any, args: tuple[Any, ...], named: dict[str, Any], dynamic_shapes: Any) -> Example:
    """With tensors of its own, since one that is given twice would be traced as one argument."""

    def own(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone(memory_format=torch.contiguous_format)
        return to_tensor(np.asarray(value)) if hasattr(value, "__array__") else value

    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by their identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, named)
    args, named = pytree.tree_map(own, (args, named))
    return Example(args, named, dynamic_shapes)


def is_of_transformers(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def with_any_batch_and_length(module: Any, example: Example) -> Example:
    """The tracer fixes whichever of these axes the model needs fixed, such as the width of an embedding."""
    shapes = torch.export.ShapesCollection()

    def opened(tensor: Any) -> Any:
        axes = range(tensor.ndim if tensor.ndim < 4 else 1)  # an image's kernels are faster for a known size
        for axis in axes[:2]:
            if tensor.shape[axis] == 1:  # which the tracer would take as fixed
                tensor = torch.cat([tensor, tensor], axis)
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        return tensor

    args, named = pytree.tree_map_only(torch.Tensor, opened, (example.args, example.named))
    return Example(args, named, shapes.dynamic_shapes(module, args, named))
