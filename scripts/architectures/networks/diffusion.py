"""A step of a latent diffusion model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.networks.parts import Module, enlarged, join_heads, perceptron, split_heads


def _layer(before: int, after: int, groups: int) -> Any:
    return nn.Sequential(nn.GroupNorm(groups, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))


class _Attention(Module):
    def __init__(self, width: int, source: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm, self.mixer = heads, nn.LayerNorm(width), nn.Linear(width, width)
        self.query, self.key, self.value = (nn.Linear(each, width, bias=False) for each in (width, source, source))

    def forward(self, x: Tensor, source: Tensor | None = None) -> Tensor:
        normal = self.norm(x)
        source = normal if source is None else source
        parts = (split_heads(each, self.heads) for each in (self.query(normal), self.key(source), self.value(source)))
        return x + self.mixer(join_heads(functional.scaled_dot_product_attention(*parts)))


class _Block(Module):
    """Two convolutions that are told the time, and a transformer layer over the pixels that also reads the prompt."""

    def __init__(self, before: int, width: int, time: int, prompt: int, groups: int, heads: int) -> None:
        super().__init__()
        self.first, self.second = _layer(before, width, groups), _layer(width, width, groups)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time, width))
        self.shortcut = nn.Identity() if before == width else nn.Conv2d(before, width, 1)
        self.inward = nn.Sequential(nn.GroupNorm(groups, width), nn.Conv2d(width, width, 1))
        self.own, self.cross = _Attention(width, width, heads), _Attention(width, prompt, heads)
        self.up, self.down = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width)),
            nn.Linear(4 * width, width),
        )
        self.outward = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        pixels = self.cross(self.own(self.inward(x).flatten(2).transpose(1, 2)), prompt)
        signal, opening = self.up(pixels).chunk(2, -1)
        pixels = pixels + self.down(signal * functional.gelu(opening))
        return x + self.outward(pixels.transpose(1, 2).reshape(x.shape))


class DiffusionUNet(Module):
    """The U-Net of Stable Diffusion, narrower and with one block a level."""

    def __init__(self, widths: Sequence[int], prompt: int, groups: int, heads: int) -> None:
        super().__init__()

        def block(before: int, after: int) -> Any:
            return _Block(before, after, 4 * top, prompt, groups, heads)

        top, rising = widths[0], widths[::-1]
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(top // 2) / (top // 2)))
        self.time, self.first = perceptron([top, 4 * top, 4 * top], nn.SiLU), nn.Conv2d(4, top, 3, padding=1)
        self.down = nn.ModuleList(map(block, (top, *widths), widths))
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in widths[:-1])
        self.middle = block(widths[-1], widths[-1])
        self.up = nn.ModuleList(
            block(low + high, high) for low, high in zip((rising[0], *rising), rising, strict=False)
        )
        self.smooth = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in rising[:-1])
        self.head = _layer(top, 4, groups)

    def forward(self, latents: Tensor, step: Tensor, prompt: Tensor) -> tuple[Tensor, ...]:
        angles = step[:, None].float() * self.frequencies
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        x, skipped = self.first(latents), []
        for level, block in enumerate(self.down):
            x = block(self.shrink[level - 1](x) if level else x, time, prompt)
            skipped.append(x)
        x = self.middle(x, time, prompt)
        for level, block in enumerate(self.up):
            x = self.smooth[level - 1](enlarged(x)) if level else x
            x = block(torch.cat([x, skipped.pop()], 1), time, prompt)
        return (self.head(x),)
