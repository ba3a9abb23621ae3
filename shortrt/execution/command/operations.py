"""What a recording consists of, as plain, comparable data.

A *value* is a block of memory under a tag: an argument, a closed-over allocation, the packed host block,
a new array or a result. Operations work on views of values.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

from shortrt.dtypes import BITS, DType, byte_count, describe
from shortrt.execution.barriers import Access
from shortrt.execution.caller import Caller
from shortrt.layout import Layout, extent

HOST = "host"  # the tag of the block that holds all host arguments


class View(NamedTuple):
    """An array in the value `tag`, whose layout counts from the byte `start`."""

    tag: str
    start: int
    layout: Layout
    dtype: DType
    raw: bool = False  # it is a Storage
    access: Access | None = None

    @property
    def first_bit(self) -> int:
        return self.start * 8 + self.layout.offset * BITS[self.dtype]

    @property
    def nbytes(self) -> int:
        return byte_count(prod(self.layout.shape), self.dtype)

    def may_overlap(self, other: "View") -> bool:
        (a, b), (c, d) = self._bits(), other._bits()
        return self.tag == other.tag and max(a, c) < min(b, d)

    def _bits(self) -> list[int]:
        return [self.start * 8 + end * BITS[self.dtype] for end in extent(self.layout)]


class Number(NamedTuple):
    """A scalar that is known only during a replay: an argument or a result."""

    tag: str


@dataclass(frozen=True)
class Step:
    """One call, copy or fill.

    A call's `operands` are its arguments, and `results` the tags of what it returns. A copy has a target
    and a source, and a fill a target and the bytes of an element.
    """

    tag: str
    kind: Literal["call", "copy", "fill"]
    operands: tuple[Any, ...]
    results: tuple[str, ...] = ()
    caller: Caller | None = None
    text: str = field(default="", compare=False)


@dataclass(frozen=True)
class Operation:
    """A step as users see it. `results` are the tags of what a call returns."""

    tag: str
    kind: Literal["call", "copy", "fill"]
    results: tuple[str, ...]
    _step: Step

    @property
    def function(self) -> str | None:
        """The name of the function that a call calls."""
        return self._step.caller.signature.name if self._step.caller else None

    def __repr__(self) -> str:
        return self._step.text


def views(operation: Step) -> Iterator[tuple[View, str]]:
    """An operation's views, each with what the operation does to it."""
    if operation.caller is None:
        effects = ["write", "read"]
    else:
        effects = [value.effect for value in operation.caller.signature.inputs]
    for view, effect in zip(operation.operands, effects, strict=True):
        if type(view) is View:
            yield view, "read" if effect == "unknown" and view.access == "read" else effect


def uses(operation: Step) -> list[str]:
    return [operand.tag for operand in operation.operands if type(operand) in (View, Number)]


@dataclass(frozen=True)
class Argument:
    """One row of a command's argument table. A host argument has an `offset` into the packed block."""

    name: str
    direction: Literal["in", "inout"]
    dtype: DType
    shape: tuple[int, ...]
    offset: int | None

    @property
    def nbytes(self) -> int:
        return byte_count(prod(self.shape), self.dtype)

    def __str__(self) -> str:
        where = "device" if self.offset is None else f"host, offset {self.offset}"
        return f"{self.name}: {describe(self.dtype, self.shape)}, {self.direction}, {where}"
