"""What passes between shortrt and the child process that compiles."""

from typing import NamedTuple

from shortrt.compiler.recipes import Recipe
from shortrt.compiler.sources import Source
from shortrt.compiler.targets import Target
from shortrt.errors import CompileError

STAGE = "shortrt-stage: "  # Starts the lines in which the child says how far it has got.


class Job(NamedTuple):
    """One run of the compiler. Without a target, the source is in the `vm` dialect."""

    source: Source
    target: Target | None
    flags: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    recipe: Recipe


class Built(NamedTuple):
    program: bytes
    kernels: dict[str, int]  # how many calls of each


class RecipeFailed(CompileError):
    """The compiler gave up on a well-formed source, so another recipe may do better."""


class Killed(RecipeFailed):
    """The compiler was ended from outside or ran short of memory or room, which says nothing of the recipe."""
