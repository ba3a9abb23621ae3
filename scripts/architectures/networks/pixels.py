"""Networks that give a result for each pixel."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.networks.parts import Module, mobile_blocks, unit


class UNet(Module):
    """Its lowest level is enlarged by a transposed convolution, and the others by bilinear interpolation."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()

        def block(before: int, after: int) -> Any:
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(block(low + high, high) for low, high in itertools.pairwise(widths[::-1]))
        self.enlarge, self.head = nn.ConvTranspose2d(widths[-1], widths[-1], 2, 2), nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        skipped = []
        for level, block in enumerate(self.down):
            x = block(functional.max_pool2d(x, 2) if level else x)
            skipped.append(x)
        for level, (block, beside) in enumerate(zip(self.up, skipped[-2::-1], strict=True)):
            x = functional.interpolate(x, scale_factor=2.0, mode="bilinear") if level else self.enlarge(x)
            x = block(torch.cat([x, beside], 1))
        return (self.head(x),)


class SuperResolution(Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for index in range(layers):
            convolution = nn.Conv2d(width if index else 3, width, 3, padding=1, padding_mode="reflect")
            self.layers.extend([convolution, nn.InstanceNorm2d(width, affine=True), nn.PReLU(width)])
        self.layers.extend([nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2)])

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(x) + functional.interpolate(x, scale_factor=2.0),)


class DeepLab(Module):
    """DeepLabV3 on a dilated MobileNetV3: windows of several dilations and the image's mean, side by side."""

    def __init__(self, blocks: Sequence[Any], dilated_from: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.body, features = mobile_blocks(blocks, dilated_from), 6 * blocks[-1][2]
        windows = (unit(features, width, 3, dilation=dilation) for dilation in dilations)
        self.branches = nn.ModuleList([unit(features, width), *windows])
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), unit(features, width))
        joined = (len(dilations) + 2) * width
        self.head = nn.Sequential(unit(joined, width), unit(width, width, 3), nn.Conv2d(width, 21, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x = self.body(image)
        pooled = functional.interpolate(self.pooled(x), x.shape[2:], mode="bilinear")
        scores = self.head(torch.cat([*(branch(x) for branch in self.branches), pooled], 1))
        return (functional.interpolate(scores, image.shape[2:], mode="bilinear"),)
