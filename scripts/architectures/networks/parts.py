"""What several networks are made of."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:  # PyTorch's types are not followed, and a strict check allows no base class of unknown type

    class Module:
        def __getattr__(self, name: str) -> Any: ...

        def __call__(self, *arguments: Any) -> Any: ...

else:
    Module = nn.Module


def unit(before: int, after: int, size: int = 1, stride: int = 1, activation: Any = nn.ReLU, **options: int) -> Any:
    """A convolution that keeps the image's size, its normalization and its activation."""
    padding = size // 2 * options.get("dilation", 1)
    convolution = nn.Conv2d(before, after, size, stride, padding, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation())


def perceptron(widths: Sequence[int], activation: Any = nn.ReLU) -> Any:
    """Its last layer has no activation."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def classifier(features: int) -> Any:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))


def levels(stages: Any, x: Tensor) -> list[Tensor]:
    """The result of each of some stages in a row."""
    return [x := stage(x) for stage in stages]


def enlarged(x: Tensor, factor: float = 2.0) -> Tensor:
    return functional.interpolate(x, scale_factor=factor)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class Residual(Module):
    def __init__(self, *layers: Any, shortcut: Any = None) -> None:
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.layers(x)


class Excitation(Module):
    """Scales each channel by a function of all channels' means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        squeezed = -(-width // 32) * 8
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, width, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def mobile_blocks(blocks: Sequence[tuple[int, int, int, int, bool, bool]], dilated_from: int | None = None) -> Any:
    """MobileNetV3's body. A block is (window, inner width, width, stride, is excited, has hard swish).

    From the block `dilated_from` on, the windows are dilated and the image keeps its size.
    """
    width, layers = 16, nn.Sequential(unit(3, 16, 3, 2, nn.Hardswish))
    for index, (size, inner, after, stride, is_excited, is_hard) in enumerate(blocks):
        activation = nn.Hardswish if is_hard else nn.ReLU
        stride, dilation = (1, 2) if dilated_from is not None and index >= dilated_from else (stride, 1)
        block = [unit(width, inner, activation=activation)] if inner != width else []
        block.append(unit(inner, inner, size, stride, activation, groups=inner, dilation=dilation))
        block += [Excitation(inner)] if is_excited else []
        block.append(unit(inner, after, activation=nn.Identity))
        layers.append(Residual(*block) if stride == 1 and width == after else nn.Sequential(*block))
        width = after
    return layers.append(unit(width, 6 * width, activation=nn.Hardswish))
