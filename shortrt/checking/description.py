"""What the check knows of a model before it runs it."""

from collections.abc import Sequence
from typing import NamedTuple

from shortrt.compiler.frontends.sources import Port
from shortrt.errors import Error

TOLERANCE = 1e-3
NARROW_TOLERANCE = 1e-2  # for what is computed from floats of 16 bits or fewer


class Role(NamedTuple):
    """What a model does with the values of one input."""

    table: int = 0  # the length of the shortest table of weights in which they are looked up
    is_index: bool = False
    is_size: bool = False  # they decide a size or a count of steps, and so have to stay small


class Output(NamedTuple):
    name: str
    tolerance: float = TOLERANCE
    is_random: bool = False


class Description(NamedTuple):
    ports: Sequence[Port]
    roles: Sequence[Role]
    outputs: Sequence[Output]
    has_loop: bool = False  # which may never end on made-up inputs


class Rejected(Error):
    """The reference gives no result for these inputs."""


class NoReference(Error):
    """The reference gives no result for any inputs. With `by_chance`, it was stopped from outside."""

    def __init__(self, message: str, by_chance: bool = False) -> None:
        super().__init__(message)
        self.by_chance = by_chance
