"""Networks that classify an image or a video."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from architectures.networks.parts import Module, Residual, classifier, mobile_blocks, perceptron, unit


class MobileNet(Module):
    """MobileNetV2, whose class in transformers has a fixed depth. A stage is (expansion, width, blocks, stride)."""

    def __init__(self, stages: Sequence[tuple[int, int, int, int]], features: int) -> None:
        super().__init__()

        def layer(before: int, after: int, size: int = 1, stride: int = 1, groups: int = 1) -> Any:
            convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU6())

        width = 32
        self.first, self.blocks, self.residual = layer(3, width, 3, 2), nn.ModuleList(), []
        for expansion, after, count, first_stride in stages:
            for stride in (first_stride, *[1] * (count - 1)):
                inner = width * expansion
                linear = layer(inner, after)[:-1]
                self.blocks.append(nn.Sequential(layer(width, inner), layer(inner, inner, 3, stride, inner), linear))
                self.residual.append(stride == 1 and width == after)
                width = after
        self.head = nn.Sequential(
            layer(width, features), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.first(x)
        for block, residual in zip(self.blocks, self.residual, strict=True):
            x = x + block(x) if residual else block(x)
        return (self.head(x),)


class MobileNetV3(Module):
    def __init__(self, blocks: Sequence[Any], features: int) -> None:
        super().__init__()
        self.body, self.head = mobile_blocks(blocks), perceptron([6 * blocks[-1][2], features, 1000], nn.Hardswish)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.head(nn.functional.adaptive_avg_pool2d(self.body(x), 1).flatten(1)),)


class _Shuffled(Module):
    """Half of the channels pass by, unless the block halves the image. Then the halves are interleaved."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()

        def separable(width: int) -> Any:
            return nn.Sequential(unit(width, width, 3, stride, nn.Identity, groups=width), unit(width, after // 2))

        self.beside = separable(before) if stride > 1 else None
        self.branch = nn.Sequential(unit(before if stride > 1 else after // 2, after // 2), separable(after // 2))

    def forward(self, x: Tensor) -> Tensor:
        beside, x = (self.beside(x), x) if self.beside else x.chunk(2, 1)
        x = torch.cat([beside, self.branch(x)], 1)
        batch, channels, height, width = x.shape
        return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


class ShuffleNet(Module):
    """ShuffleNetV2. A stage is (width, blocks)."""

    def __init__(self, stages: Sequence[tuple[int, int]], features: int) -> None:
        super().__init__()
        width, self.layers = 24, nn.Sequential(unit(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1))
        for after, count in stages:
            self.layers.extend([_Shuffled(width, after, 2), *(_Shuffled(after, after, 1) for _ in range(count - 1))])
            width = after
        self.layers.extend([unit(width, features), classifier(features)])

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(x),)


def _normalized_first(before: int, after: int, size: int) -> Any:
    return nn.Sequential(nn.BatchNorm2d(before), nn.ReLU(), nn.Conv2d(before, after, size, 1, size // 2, bias=False))


class _DenseBlock(Module):
    def __init__(self, width: int, growth: int, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _normalized_first(width + index * growth, 4 * growth, 1) + _normalized_first(4 * growth, growth, 3)
            for index in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class DenseNet(Module):
    def __init__(self, growth: int, depths: Sequence[int]) -> None:
        super().__init__()
        width, self.layers = 2 * growth, nn.Sequential(unit(3, 2 * growth, 7, 2), nn.MaxPool2d(3, 2, 1))
        for index, count in enumerate(depths):
            if index:
                self.layers.extend([_normalized_first(width, width // 2, 1), nn.AvgPool2d(2)])
                width //= 2
            self.layers.append(_DenseBlock(width, growth, count))
            width += count * growth
        self.layers.extend([nn.BatchNorm2d(width), nn.ReLU(), classifier(width)])

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(x),)


class VideoResNet(Module):
    """R3D with a block a stage. If `is_factored` it is R(2+1)D, which convolves in space and then in time."""

    def __init__(self, widths: Sequence[int], is_factored: bool) -> None:
        super().__init__()

        def normalized(before: int, after: int, window: tuple[int, ...], strides: Any) -> Any:
            convolution = nn.Conv3d(before, after, window, strides, [size // 2 for size in window], bias=False)
            return nn.Sequential(convolution, nn.BatchNorm3d(after))

        def layer(before: int, after: int, size: int, in_time: int, in_space: int) -> Any:
            if not is_factored:
                return normalized(before, after, (3, size, size), (in_time, in_space, in_space))
            middle = 3 * size**2 * before * after // (size**2 * before + 3 * after)  # for as many weights as in R3D
            space = normalized(before, middle, (1, size, size), (1, in_space, in_space))
            return nn.Sequential(space, nn.ReLU(), normalized(middle, after, (3, 1, 1), (in_time, 1, 1)))

        self.layers = nn.Sequential(layer(3, widths[0], 7, 1, 2), nn.ReLU())
        for before, after in zip((widths[0], *widths), widths, strict=False):
            stride, shortcut = (1, None) if before == after else (2, normalized(before, after, (1, 1, 1), 2))
            block = layer(before, after, 3, stride, stride), nn.ReLU(), layer(after, after, 3, 1, 1)
            self.layers.extend([Residual(*block, shortcut=shortcut), nn.ReLU()])
        self.layers.extend([nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(widths[-1], 400)])

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(x),)
