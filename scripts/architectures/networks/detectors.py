"""Networks that find objects in an image."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.networks.parts import Module, Residual, enlarged, levels, mobile_blocks, unit

_unit = partial(unit, activation=nn.SiLU)
_BINS = 16  # a box's distance to each of its sides is a distribution over this many values


class _CrossStage(Module):
    """C2f: it splits the channels, runs one half through some blocks, and joins everything on the way."""

    def __init__(self, before: int, after: int, count: int, is_residual: bool = False) -> None:
        super().__init__()
        half, block = after // 2, Residual if is_residual else nn.Sequential
        self.first, self.last = _unit(before, after), _unit((2 + count) * half, after)
        self.blocks = nn.ModuleList(block(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        beside, x = self.first(x).chunk(2, 1)
        return self.last(torch.cat([beside, x, *levels(self.blocks, x)], 1))


class _PoolingPyramid(Module):
    """SPPF."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.pool, self.last = _unit(width, width // 2), nn.MaxPool2d(5, 1, 2), _unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(torch.cat(levels([self.first, *[self.pool] * 3], x), 1))


def _centres(level: Tensor, stride: int) -> Tensor:
    """The x and y of each cell of a level in pixels, and the stride."""
    rows, columns = (torch.arange(size, dtype=torch.float32) + 0.5 for size in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1) * stride


class Yolo(Module):
    """A detector like YOLOv8, with the head that decodes its boxes."""

    def __init__(self, width: int, depths: Sequence[int], classes: int) -> None:
        super().__init__()

        def head(before: int, inner: int, after: int) -> Any:
            return nn.Sequential(_unit(before, inner, 3), _unit(inner, inner, 3), nn.Conv2d(inner, after, 1))

        self.stages = nn.ModuleList([_unit(3, width, 3, 2)])
        for count in depths:
            width *= 2
            self.stages.append(nn.Sequential(_unit(width // 2, width, 3, 2), _CrossStage(width, width, count, True)))
        self.stages[-1].append(_PoolingPyramid(width))
        fine, middle, coarse = widths = width // 4, width // 2, width
        self.up = nn.ModuleList(_CrossStage(3 * each, each, 1) for each in (middle, fine))
        self.shrink = nn.ModuleList(_unit(each, each, 3, 2) for each in (fine, middle))
        self.down = nn.ModuleList(_CrossStage(each * 3 // 2, each, 1) for each in (middle, coarse))
        self.boxes = nn.ModuleList(head(each, fine, 4 * _BINS) for each in widths)
        self.classes = nn.ModuleList(head(each, max(fine, classes), classes) for each in widths)
        self.register_buffer("bins", torch.arange(float(_BINS)).view(1, _BINS, 1, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        fine, middle, coarse = levels(self.stages, image)[-3:]
        middle = self.up[0](torch.cat([enlarged(coarse), middle], 1))
        fine = self.up[1](torch.cat([enlarged(middle), fine], 1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], 1))
        pyramid = fine, middle, coarse
        boxes, classes = (
            torch.cat([head(level).flatten(2) for head, level in zip(heads, pyramid, strict=True)], 2)
            for heads in (self.boxes, self.classes)
        )
        centres, strides = torch.cat(list(map(_centres, pyramid, (8, 16, 32))), 1)[None].split([2, 1], 1)
        shares = boxes.view(image.shape[0], 4, _BINS, -1).transpose(1, 2).softmax(1)
        before, after = (functional.conv2d(shares, self.bins)[:, 0] * strides).chunk(2, 1)
        return torch.cat([centres + (after - before) / 2, before + after], 1), classes.sigmoid()


class SsdLite(Module):
    """SSDLite on MobileNetV3, with six boxes a cell. Its finest level is the body's first `tap` layers."""

    def __init__(self, blocks: Sequence[Any], tap: int, extras: Sequence[int], classes: int) -> None:
        super().__init__()

        def depthwise(width: int, stride: int = 1) -> Any:
            return unit(width, width, 3, stride, nn.ReLU6, groups=width)

        body, widths = mobile_blocks(blocks), [blocks[tap - 2][2], 6 * blocks[-1][2], *extras]
        self.stages = nn.ModuleList([body[:tap], body[tap:]])
        for before, after in zip(widths[1:], extras, strict=False):
            narrow, wide = unit(before, after // 2, activation=nn.ReLU6), unit(after // 2, after, activation=nn.ReLU6)
            self.stages.append(nn.Sequential(narrow, depthwise(after // 2, 2), wide))
        self.boxes, self.classes = (
            nn.ModuleList(nn.Sequential(depthwise(width), nn.Conv2d(width, 6 * count, 1)) for width in widths)
            for count in (4, classes)
        )
        self.class_count = classes

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        def gathered(heads: Any, count: int) -> Tensor:
            maps = (head(level).permute(0, 2, 3, 1) for head, level in zip(heads, pyramid, strict=True))
            return torch.cat([each.reshape(image.shape[0], -1, count) for each in maps], 1)

        pyramid = levels(self.stages, image)
        return gathered(self.boxes, 4), gathered(self.classes, self.class_count).softmax(-1)
