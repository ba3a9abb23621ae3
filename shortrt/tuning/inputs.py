"""The arguments that tuning calls a program with: the user's samples, or else made-up ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shortrt.dtypes import kind
from shortrt.errors import ArgumentError
from shortrt.execution.arguments import Input, bind, check_axes
from shortrt.execution.function import Function, caller_of
from shortrt.execution.signature import Value

Samples = list[Any] | dict[str, Any] | None
DYNAMIC_SIZE = 16  # of every dynamic axis of a made-up input


def as_samples(samples: Any, keyword: str = "tune") -> Samples:
    """What was given as `tune` or `check`, as a list or a dict. One array is the only argument."""
    if samples is None:
        return None
    if isinstance(samples, Mapping):
        return dict(samples)
    if isinstance(samples, list | tuple):
        return list(samples)
    if getattr(samples, "shape", ()):
        return [samples]
    raise ArgumentError(
        f"{keyword} must be True, False or sample inputs, but got {samples!r:.60}.\nGive samples as a list, or by name."
    )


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


def make_up(function: Function, largest_integer: int) -> list[Any]:
    """Normal floats, and integers so small that they are likely to be valid as indices, token ids and masks."""
    random = np.random.default_rng(0)

    def one(value: Value) -> Any:
        if value.dtype is None:
            raise ArgumentError(f"{function.name}(): no argument can be made up for {value}.")
        if value.shape is None:
            return 1.0 if kind(value.dtype) == "f" else largest_integer
        shape = [DYNAMIC_SIZE if size is None else size for size in value.shape]
        if kind(value.dtype) in "fc":
            return random.standard_normal(shape, np.float32).astype(value.dtype)
        return random.integers(0, largest_integer + 1, shape).astype(value.dtype)

    return [one(value) for value in caller_of(function).signature.inputs]
