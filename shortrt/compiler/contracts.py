"""What a framework's program promises beyond its graph. It travels as JSON in the ONNX model's metadata."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

KEY = "shortrt.contract"
STRUCTURE = "shortrt.structure"  # in a function's reflection
# Of these operators, and of the three in `graph/operators/storage.py`:
#   Assert fails a call with its `message` unless its input holds.
#   FromStart passes on indices that may not count from the end, so a negative one is out of range for whatever uses it.
#   Running combines each element with all before it along an `axis`, by the `operator` Mul, Max, Min or LogAddExp.
#   SafeSoftmax gives zeros where every element along the last axis is -inf.
DOMAIN = "ai.shortrt"
# A Resize with these coordinates multiplies each place by its attribute `steps`, or by the old size over the new. That
# rounds as PyTorch does, where ONNX's division by the scale can pick the neighbouring pixel.
NEAREST_BY_STEPS = "shortrt.steps"
VERSION = 1

# How values nest: ["leaf"], ["constant", value], ["tuple" or "list", trees], ["dict" or "namedtuple", keys, trees],
# or ["opaque", count] for a class that only its framework can take apart.
Tree = list[Any]


class Contract(NamedTuple):
    """The graph's last inputs are the state. Its last outputs are the new values of `written`, then of the state."""

    # JSON: the version, the `names` and trees of the `arguments`, the tree of the `result`, and PyTorch as `framework`
    structure: str
    outputs: list[str]
    written: list[int] = []  # noqa: RUF012
    state: list[str] = []  # the initializers that hold its first values  # noqa: RUF012


class Interface(NamedTuple):
    """How a graph is called. Its inputs are the arguments, the state, the parameters, and two counters if it draws
    random numbers.

    Its outputs are the results, and the new values of the `written` arguments and of the state.
    """

    input_names: Sequence[str]
    output_names: Sequence[str]
    written: Sequence[int] = ()
    state: Sequence[Any] = ()  # as it starts
    is_random: bool = False
    structure: str = ""  # how a framework's values nest
    parameters: Sequence[str] = ()  # the keys of weights that are given when it is loaded
    aliases: Mapping[int, int] = {}  # the results that are a written argument itself
    names: Sequence[str] = ("main",)  # of its function


def leaf_names(tree: Tree, prefix: str) -> list[str]:
    """A path for each array, such as `cache.keys.0`."""
    match tree:
        case ["leaf"]:
            return [prefix]
        case ["constant", _]:
            return []
        case ["opaque", count]:
            keys, parts = range(count), [["leaf"]] * count
        case [_, parts]:
            keys = range(len(parts))
        case _:
            _, keys, parts = tree
    paths = (f"{prefix}.{key}" if prefix else str(key) for key in keys)
    return [name for path, part in zip(paths, parts, strict=True) for name in leaf_names(part, path)]


def result_names(tree: Tree) -> list[str]:
    return [f"output{name}" if name[:1].isdigit() or not name else name for name in leaf_names(tree, "")]
