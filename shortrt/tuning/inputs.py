"""The arguments that tuning calls a program with: the user's samples, or else made-up ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shortrt.checking.axes import Axes
from shortrt.checking.description import Role
from shortrt.checking.values import Style, make_up
from shortrt.compiler.frontends.sources import Port
from shortrt.dtypes import Array, kind
from shortrt.errors import ArgumentError
from shortrt.execution.arguments import Input, bind, check_axes
from shortrt.execution.function import Function, caller_of

Samples = list[Any] | dict[str, Any] | None
DYNAMIC_SIZE = 16  # of every dynamic axis of a made-up input


def describe_samples(samples: Samples) -> Any:
    """What of the samples may change which build is fastest: shapes, and scalars, which are often sizes."""

    def describe(sample: Any) -> Any:
        if isinstance(sample, list | tuple):
            return len(sample), [describe(item) for item in sample[:1] if isinstance(item, list | tuple)]
        if isinstance(sample, int | np.integer):
            return int(sample)
        return tuple(getattr(sample, "shape", ()))

    if isinstance(samples, dict):
        return sorted((str(name), describe(sample)) for name, sample in samples.items())
    return samples and [describe(sample) for sample in samples]


def fit(function: Function, samples: list[Any] | dict[str, Any]) -> Sequence[Any]:
    """The samples in the order of a function's inputs, with lists as arrays. Raises if they do not fit it."""
    arguments = bind(caller_of(function).signature, *(((), samples) if isinstance(samples, dict) else (samples, {})))
    checked = list(map(Input.check, caller_of(function).inputs, arguments))
    check_axes(caller_of(function).signature, caller_of(function).inputs, checked)
    return [new if isinstance(new, np.ndarray) else old for old, new in zip(arguments, checked, strict=True)]


def example_of(ports: Sequence[Port]) -> list[Array]:
    """A framework's example, or else made-up inputs."""
    axes = Axes(ports)
    shapes = axes.shapes(axes.of_example() or dict.fromkeys(axes.places, DYNAMIC_SIZE))
    return make_up(ports, [Role()] * len(ports), shapes or [], Style())


def arguments_for(function: Function, largest_integer: int) -> list[Any]:
    """Normal floats, and integers so small that they are likely to be valid as indices, token ids and masks."""
    inputs = caller_of(function).signature.inputs
    if unknown := [value for value in inputs if value.dtype is None]:
        raise ArgumentError(f"{function.name}(): no argument can be made up for {unknown[0]}.")
    shapes = [tuple(DYNAMIC_SIZE if size is None else size for size in value.shape or ()) for value in inputs]
    ports = [Port("", value.dtype, shape) for value, shape in zip(inputs, shapes, strict=True)]
    style = Style("normal", "holes" if largest_integer else "zeros")
    arrays = make_up(ports, [Role(is_index=True)] * len(ports), shapes, style)
    scalars = [1.0 if kind(array.dtype) == "f" else largest_integer for array in arrays]
    return [scalar if value.shape is None else x for value, x, scalar in zip(inputs, arrays, scalars, strict=True)]
