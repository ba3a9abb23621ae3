"""The zoo's PyTorch modules. Each takes tensors in order, and gives a tuple of tensors."""

import itertools
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.definition import Options

if TYPE_CHECKING:  # PyTorch's types are not followed, and a strict check allows no base class of unknown type

    class Module:
        def __getattr__(self, name: str) -> Any: ...

else:
    Module = nn.Module


class Configured(Module):
    """A model of transformers, whose keywords and record of results an exporter cannot take as they are."""

    def __init__(self, model: str, inputs: Sequence[str], outputs: Sequence[str], options: Options) -> None:
        super().__init__()
        kind = pkgutil.resolve_name(model if ":" in model else f"transformers:{model}")
        configuration = kind.config_class(**options)
        configuration.use_cache = False
        self.model, self.inputs, self.outputs = kind(configuration), inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


class ConvGroupNorm(Module):
    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for index in range(layers):
            convolution = nn.Conv1d(width if index else features, width, 3, stride=1 + index % 2, padding=1)
            self.layers.extend([convolution, nn.GroupNorm(4, width), nn.GELU()])

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(x),)


class EncoderLayers(Module):
    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True) for _ in range(layers)
        )

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=mask == 0)
        return (x,)


class StackedLstm(Module):
    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        states, (hidden, cell) = self.lstm(self.embedding(tokens))
        return self.head(states), hidden, cell


class BidirectionalGru(Module):
    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.gru = nn.GRU(features, width, layers, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 29)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        states, hidden = self.gru(x)
        return self.head(states).log_softmax(-1), hidden


class TextCnn(Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(3 * width, 5)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, size) for size in (2, 3, 4))

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        x = self.embedding(tokens).transpose(1, 2)
        return (self.head(torch.cat([each(x).relu().amax(2) for each in self.convolutions], 1)),)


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


class WaveNet(Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.first, self.head = nn.Conv1d(1, width, 1), nn.Conv1d(width, 16, 1)
        self.gates = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=2 ** (n % 10)) for n in range(layers))
        self.mixers = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(layers))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.first(x)
        for gate, mixer in zip(self.gates, self.mixers, strict=True):
            signal, opening = gate(functional.pad(x, (gate.dilation[0], 0))).chunk(2, 1)
            x = x + mixer(signal.tanh() * opening.sigmoid())
        return (self.head(x.relu()),)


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
