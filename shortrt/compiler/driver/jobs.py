"""What passes between shortrt and the child process that compiles."""

from pathlib import Path
from typing import NamedTuple

from shortrt.compiler.driver.recipes import Recipe
from shortrt.compiler.driver.targets import Target
from shortrt.compiler.failures import RecipeFailed
from shortrt.compiler.frontends.sources import Source

STAGE = "shortrt-stage: "  # Starts the lines in which the child says how far it has got.


class Job(NamedTuple):
    """One run of the compiler. Without a target, the source is in the `vm` dialect."""

    source: Source
    target: Target | None
    flags: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    recipe: Recipe
    draft: Path | None = None  # a file that may take the program, which saves copying a large one


class Built(NamedTuple):
    program: Path | bytes
    kernels: dict[str, int]  # how many calls of each


class Failed(Exception):
    """The compiler has printed why."""


class Killed(RecipeFailed):
    """The compiler was ended from outside or ran short of memory or room, which says nothing of the recipe."""
