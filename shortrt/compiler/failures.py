"""How a front end or IREE says that it cannot go on."""

from collections.abc import Sequence
from typing import Any

from shortrt.errors import CompileError

ELSEWHERE = "Compute that step in JAX or NumPy, before or after the program."


class RecipeFailed(CompileError):
    """The compiler gave up on a well-formed source, so another recipe may do better."""


class Refusal(CompileError):
    """Nodes that no recipe can compile, each as its name, its operator with what is special about it, and a remedy."""

    def __init__(self, nodes: Sequence[tuple[str, str, str]]) -> None:
        self.nodes = list(dict.fromkeys(nodes))
        names: dict[tuple[str, str], list[str]] = {}
        for name, case, remedy in self.nodes:
            names.setdefault((case, remedy), []).append(repr(name))
        lines = [
            f"{case} is not supported, in the node{'s' * (len(each) > 1)} {', '.join(each)}.\n{remedy}"
            for (case, remedy), each in names.items()
        ]
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompileError, self.args


def foreign_call(name: str, target: str) -> CompileError:
    """For a `stablehlo.custom_call`. JAX spells most of LAPACK's routines out when shortrt does the export."""
    remedy = "Load the jitted function itself, with example=." if "lapack" in target else ELSEWHERE
    return CompileError(f"{name} needs the library routine {target!r}, which is not supported.\n{remedy}")
