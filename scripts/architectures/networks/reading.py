"""Networks that find and read text in an image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from architectures.networks.parts import Module, Residual, enlarged, levels, unit


class TextDetector(Module):
    """DBNet on a ResNet of basic blocks. It gives each pixel's probability of being text."""

    def __init__(self, widths: Sequence[int], depth: int, neck: int) -> None:
        super().__init__()

        def block(before: int, after: int) -> Any:
            stride, shortcut = (1, None) if before == after else (2, unit(before, after, 1, 2, nn.Identity))
            layers = unit(before, after, 3, stride), unit(after, after, 3, 1, nn.Identity)
            return nn.Sequential(Residual(*layers, shortcut=shortcut), nn.ReLU())

        self.first = nn.Sequential(unit(3, widths[0], 7, 2), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList(
            nn.Sequential(block(before, after), *(block(after, after) for _ in range(depth - 1)))
            for before, after in zip((widths[0], *widths), widths, strict=False)
        )
        share = neck // len(widths)
        self.sides = nn.ModuleList(nn.Conv2d(width, neck, 1, bias=False) for width in widths)
        self.smooth = nn.ModuleList(nn.Conv2d(neck, share, 3, padding=1, bias=False) for _ in widths)
        self.head = nn.Sequential(unit(neck, share, 3), nn.ConvTranspose2d(share, share, 2, 2), nn.BatchNorm2d(share))
        self.head.extend([nn.ReLU(), nn.ConvTranspose2d(share, 1, 2, 2), nn.Sigmoid()])

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        maps, above = [], None
        for level, x in reversed(list(enumerate(levels(self.stages, self.first(image))))):
            above = self.sides[level](x) if above is None else self.sides[level](x) + enlarged(above)
            smooth = self.smooth[level](above)
            maps.append(enlarged(smooth, 2.0**level) if level else smooth)
        return (self.head(torch.cat(maps, 1)),)


class TextReader(Module):
    """CRNN: convolutions turn a line 32 pixels high into columns, which two bidirectional LSTMs read."""

    def __init__(self, width: int, characters: int) -> None:
        super().__init__()
        halve, flatten = nn.MaxPool2d(2), nn.MaxPool2d(2, (2, 1), (0, 1))
        self.layers = nn.Sequential(unit(1, width, 3), halve, unit(width, 2 * width, 3), halve)
        for each in (4 * width, 8 * width):
            self.layers.extend([unit(each // 2, each, 3), unit(each, each, 3), flatten])
        self.layers.extend([nn.Conv2d(8 * width, 8 * width, 2), nn.BatchNorm2d(8 * width), nn.ReLU()])
        self.lstms = nn.ModuleList(nn.LSTM(each * width, 4 * width, bidirectional=True) for each in (8, 4))
        self.mixers = nn.ModuleList(nn.Linear(8 * width, after) for after in (4 * width, characters))

    def forward(self, line: Tensor) -> tuple[Tensor, ...]:
        x = self.layers(line)[:, :, 0].permute(2, 0, 1)
        for lstm, mixer in zip(self.lstms, self.mixers, strict=True):
            x = mixer(lstm(x)[0])
        return (x.transpose(0, 1).log_softmax(-1),)
