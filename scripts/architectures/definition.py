"""What the zoo needs to know about an architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from trials.comparing import Array

Options = Mapping[str, Any]

SIZES = ("tiny", "usual", "large")
TORCH_EXPORTERS = ("dynamo", "torchscript")
# Many published files come from the older exporter. It is also the one that keeps a recurrent layer whole.
OLDER_FIRST = TORCH_EXPORTERS[::-1]
# The dynamo exporter fails on PyTorch's fused attention where the mask holds a learned bias.
UNFUSED_ATTENTION = {"attn_implementation": "eager"}


class Input(NamedTuple):
    """An input of the network. A number in it is given as such, or as the name of one of a `Size`'s axes."""

    name: str
    axes: tuple[int | str, ...]
    kind: Literal["floats", "indices", "mask"] = "floats"
    below: int | str = 100  # of indices; every vocabulary has at least this many
    copies: int | str = 1  # several copies are numbered

    def draw(self, sizes: Mapping[str, int], random: np.random.Generator) -> Array:
        shape = [_number(axis, sizes) for axis in self.axes]
        if self.kind == "indices":
            return random.integers(0, _number(self.below, sizes), shape)
        if self.kind == "mask":  # the first row is whole, and each of the others is padded at its end
            batch, length = shape
            lengths = np.array([length, *random.integers(length // 3, length - 1, batch - 1)])
            return np.asarray(np.arange(length) < lengths[:, None], np.int64)
        return random.standard_normal(shape, np.float32)


def _number(given: int | str, sizes: Mapping[str, int]) -> int:
    return sizes[given] if isinstance(given, str) else given


class Size(NamedTuple):
    """The options that a network is built with, and the sizes of its named axes.

    An axis with several sizes is dynamic in a dynamic export, which is run at each. The first is the one that is
    timed, and that a fixed export has. An axis with one size is always fixed.
    """

    options: Options
    axes: Mapping[str, tuple[int, ...]]

    @property
    def dynamic(self) -> list[str]:
        return [name for name, sizes in self.axes.items() if len(sizes) > 1]

    def runs(self) -> list[dict[str, int]]:
        count = max(map(len, self.axes.values()))
        return [{name: sizes[index % len(sizes)] for name, sizes in self.axes.items()} for index in range(count)]

    def example(self) -> int:
        """The run that a dynamic export is traced at. An exporter takes an axis of 1 for a fixed one."""
        return next(index for index, run in enumerate(self.runs()) if all(run[name] > 1 for name in self.dynamic))


@dataclass(frozen=True)
class Architecture:
    """A network at three sizes. The large one is the usual network with more in some of its dynamic axes."""

    name: str
    network: str  # as "file:Class" in `architectures.networks`
    inputs: tuple[Input, ...]
    tiny: Size
    usual: Size
    large: Mapping[str, int]
    exporters: tuple[str, ...] = TORCH_EXPORTERS  # the benchmark times the export of the first that succeeds
    arguments: Options = field(default_factory=dict)  # of the network, at every size

    def size(self, name: str) -> Size:
        larger = {axis: (size, *self.usual.axes[axis][:1]) for axis, size in self.large.items()}
        large = Size(self.usual.options, {**self.usual.axes, **larger})
        return {"tiny": self.tiny, "usual": self.usual, "large": large}[name]

    def named_inputs(self, sizes: Mapping[str, int]) -> dict[str, Input]:
        return {
            each.name if each.copies == 1 else f"{each.name}{index}": each
            for each in self.inputs
            for index in range(_number(each.copies, sizes))
        }

    def feed(self, sizes: Mapping[str, int], random: np.random.Generator) -> dict[str, Array]:
        return {name: each.draw(sizes, random) for name, each in self.named_inputs(sizes).items()}


def from_transformers(
    name: str,
    model: str,
    inputs: tuple[Input, ...],
    tiny: Size,
    usual: Size,
    large: Mapping[str, int],
    outputs: str = "last_hidden_state",
    exporters: tuple[str, ...] = TORCH_EXPORTERS,
) -> Architecture:
    """A class of transformers, built from its configuration. `outputs` names the fields of its result to keep."""
    arguments = {"model": model, "inputs": [each.name for each in inputs], "outputs": outputs.split()}
    return Architecture(name, "configured:Configured", inputs, tiny, usual, large, exporters, arguments)
