"""What the zoo needs to know about an architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Options = Mapping[str, Any]

# The dynamo exporter fails on PyTorch's fused attention where the mask holds a learned bias.
UNFUSED_ATTENTION = {"attn_implementation": "eager"}


class Input(NamedTuple):
    """An input of the network. An axis is a fixed size, or the name of one of a `Size`'s axes."""

    name: str
    axes: tuple[int | str, ...]
    kind: Literal["floats", "tokens", "mask"] = "floats"


class Size(NamedTuple):
    """The options that a network is built with, and the sizes of its named axes.

    An axis with several sizes is dynamic in a dynamic export. The first is the example's, and the export is run at
    each. An axis with one size is always fixed.
    """

    options: Options
    axes: Mapping[str, tuple[int, ...]]

    def runs(self) -> list[dict[str, int]]:
        count = max(map(len, self.axes.values()))
        return [{name: sizes[index % len(sizes)] for name, sizes in self.axes.items()} for index in range(count)]


@dataclass(frozen=True)
class Architecture:
    name: str
    build: Callable[..., Any]  # from the options to a module that takes the inputs in order and gives a tuple
    inputs: tuple[Input, ...]
    small: Size
    realistic: Size


def from_transformers(
    name: str, model: str, inputs: tuple[Input, ...], small: Size, realistic: Size, outputs: str = "last_hidden_state"
) -> Architecture:
    """A class of transformers, built from its configuration. `outputs` names the fields of its result to keep."""

    def build(**options: Any) -> Any:
        from architectures.networks import Configured

        return Configured(model, [each.name for each in inputs], outputs.split(), options)

    return Architecture(name, build, inputs, small, realistic)


def from_torch(name: str, network: str, inputs: tuple[Input, ...], small: Size, realistic: Size) -> Architecture:
    """One of the classes of plain torch.nn in `architectures.networks`."""

    def build(**options: Any) -> Any:
        from architectures import networks

        return getattr(networks, network)(**options)

    return Architecture(name, build, inputs, small, realistic)
