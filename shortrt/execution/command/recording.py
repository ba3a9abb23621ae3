"""Everything that `record()` learns of a function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import DType, byte_count
from shortrt.execution.command.operations import Number, Step, View
from shortrt.execution.structure import Fields
from shortrt.hal.backend import Backend


@dataclass(eq=False)
class Slot:
    """Data that a replay starts from."""

    name: str
    source: Any  # the position of an argument, or an ndarray that the function holds
    dtype: DType
    shape: tuple[int, ...]
    offset: int | None  # in the host block, or None if it stays on the device
    raw: bool = False  # it is a Storage
    packed: bool = True  # False if nothing reads it from the block
    written: bool = False  # a call would write it, and so is given a copy

    @property
    def nbytes(self) -> int:
        return byte_count(prod(self.shape), self.dtype)

    @property
    def position(self) -> int | None:
        return self.source if isinstance(self.source, int) else None


@dataclass(eq=False)
class Recording:
    name: str
    names: list[str]  # of the arguments
    slots: list[Slot] = field(default_factory=list)
    operations: list[Step] = field(default_factory=list)
    types: dict[str, tuple[tuple[int, ...], DType]] = field(default_factory=dict)  # of every value
    closed_over: dict[str, DeviceArray] = field(default_factory=dict)  # whole allocations, as bytes
    fresh: list[str] = field(default_factory=list)  # the values that each replay allocates
    measured: set[str] = field(default_factory=set)  # results whose shape was found by running them
    returns: Any = None
    device: Backend | None = None


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of tuples, lists and dicts."""
    if type(value) in (View, Number) or not isinstance(value, tuple | list | dict):
        return function(value)
    if isinstance(value, dict):
        mapped = {key: map_nested(function, item) for key, item in value.items()}
        return Fields(mapped) if isinstance(value, Fields) else mapped
    items = [map_nested(function, item) for item in value]
    return getattr(type(value), "_make", type(value))(items)
