"""Networks for sound."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.networks.parts import Module, Residual


class ConvGroupNorm(Module):
    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for index in range(layers):
            convolution = nn.Conv1d(width if index else features, width, 3, stride=1 + index % 2, padding=1)
            self.layers.extend([convolution, nn.GroupNorm(4, width), nn.GELU()])

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self.layers(x),)


class BidirectionalGru(Module):
    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.gru = nn.GRU(features, width, layers, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 29)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        states, hidden = self.gru(x)
        return self.head(states).log_softmax(-1), hidden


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


class Vocoder(Module):
    """HiFi-GAN's generator. Each enlargement is followed by the mean of some stacks of dilated convolutions."""

    def __init__(self, width: int, rates: Sequence[int], windows: Sequence[int], dilations: Sequence[int]) -> None:
        super().__init__()

        def layer(size: int, dilation: int) -> list[Any]:
            return [nn.LeakyReLU(0.1), nn.Conv1d(width, width, size, 1, size // 2 * dilation, dilation)]

        self.first, self.enlargements, self.stacks = nn.Conv1d(80, width, 7, 1, 3), nn.ModuleList(), nn.ModuleList()
        for rate in rates:
            self.enlargements.append(nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2))
            width //= 2
            stacks = ([Residual(*layer(size, each), *layer(size, 1)) for each in dilations] for size in windows)
            self.stacks.append(nn.ModuleList(nn.Sequential(*stack) for stack in stacks))
        self.head = nn.Sequential(nn.LeakyReLU(), nn.Conv1d(width, 1, 7, 1, 3), nn.Tanh())

    def forward(self, spectrogram: Tensor) -> tuple[Tensor, ...]:
        x = self.first(spectrogram)
        for enlarge, stacks in zip(self.enlargements, self.stacks, strict=True):
            x = enlarge(functional.leaky_relu(x, 0.1))
            first, *others = (stack(x) for stack in stacks)
            x = sum(others, first) / len(stacks)
        return (self.head(x),)


class VoiceActivity(Module):
    """One chunk of a stream, as in Silero VAD: a spectrum by convolution, four layers, and a step of an LSTM."""

    def __init__(self, window: int, width: int) -> None:
        super().__init__()
        self.window, self.spectrum = window, nn.Conv1d(1, window + 2, window, window // 2, bias=False)
        widths, self.encoder = (window // 2 + 1, width, width // 2, width // 2, width), nn.Sequential()
        for before, after, stride in zip(widths, widths[1:], (1, 2, 2, 1), strict=False):
            self.encoder.extend([nn.Conv1d(before, after, 3, stride, 1), nn.ReLU()])
        self.lstm, self.head = nn.LSTM(width, width), nn.Sequential(nn.ReLU(), nn.Linear(width, 1), nn.Sigmoid())

    def forward(self, chunk: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        padded = functional.pad(chunk[:, None], (0, self.window // 4), mode="reflect")
        real, imaginary = self.spectrum(padded).chunk(2, 1)
        features = self.encoder((real**2 + imaginary**2).sqrt()).permute(2, 0, 1)
        steps, (hidden, cell) = self.lstm(features, (state[:1], state[1:]))
        return self.head(steps[0]), torch.cat([hidden, cell])
