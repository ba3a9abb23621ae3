"""Networks for sequences of tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.networks.parts import Module, Residual, join_heads, perceptron, split_heads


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


class TextCnn(Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(3 * width, 5)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, size) for size in (2, 3, 4))

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        x = self.embedding(tokens).transpose(1, 2)
        return (self.head(torch.cat([each(x).relu().amax(2) for each in self.convolutions], 1)),)


class LocalAttention(Module):
    """An encoder in which a token attends to those at most `reach` places away, by a mask over all pairs."""

    def __init__(self, vocabulary: int, width: int, heads: int, layers: int, reach: int) -> None:
        super().__init__()
        self.embedding, self.heads, self.reach = nn.Embedding(vocabulary, width), heads, reach
        self.projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(layers)
        )
        self.mixers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.feeds = nn.ModuleList(
            Residual(nn.LayerNorm(width), perceptron([width, 4 * width, width], nn.GELU)) for _ in range(layers)
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        x, places = self.embedding(tokens), torch.arange(tokens.shape[1])
        band = (places[:, None] - places).abs() <= self.reach
        for projection, mixer, feed in zip(self.projections, self.mixers, self.feeds, strict=True):
            query, key, value = (split_heads(each, self.heads) for each in projection(x).chunk(3, -1))
            x = feed(x + mixer(join_heads(functional.scaled_dot_product_attention(query, key, value, band))))
        return (x,)


class _RootMeanSquare(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


class _CachedLayer(Module):
    def __init__(self, width: int, inner: int, heads: int, shared_heads: int) -> None:
        super().__init__()
        self.heads, self.shared_heads, shared = heads, shared_heads, width // heads * shared_heads
        self.first_norm, self.second_norm = _RootMeanSquare(width), _RootMeanSquare(width)
        self.query, self.key, self.value, self.mixer, self.gate, self.up = (
            nn.Linear(width, after, bias=False) for after in (width, shared, shared, width, inner, inner)
        )
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, turn: list[Tensor], bias: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        def rotated(y: Tensor) -> Tensor:
            low, high = y.chunk(2, -1)
            return y * turn[0] + torch.cat([-high, low], -1) * turn[1]

        def repeated(y: Tensor) -> Tensor:
            return y[:, :, None].expand(-1, -1, self.heads // self.shared_heads, -1, -1).flatten(1, 2)

        normal = self.first_norm(x)
        query = rotated(split_heads(self.query(normal), self.heads))
        keys = torch.cat([keys, rotated(split_heads(self.key(normal), self.shared_heads))], 2)
        values = torch.cat([values, split_heads(self.value(normal), self.shared_heads)], 2)
        attended = functional.scaled_dot_product_attention(query, repeated(keys), repeated(values), bias)
        x = x + self.mixer(join_heads(attended))
        normal = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal)), keys, values


class DecoderStep(Module):
    """One token through a decoder like Llama. It takes each layer's keys and values, and gives them one longer."""

    def __init__(self, vocabulary: int, width: int, inner: int, heads: int, shared_heads: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary, width), _RootMeanSquare(width)
        self.layers = nn.ModuleList(_CachedLayer(width, inner, heads, shared_heads) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, width // heads, 2) / (width // heads)))

    def forward(self, token: Tensor, past_mask: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        angles = (past_mask.sum(1, keepdim=True).float() * self.frequencies).repeat(1, 2)[:, None, None]
        turn = [angles.cos(), angles.sin()]
        mask = torch.cat([past_mask, torch.ones_like(token)], 1)[:, None, None]
        bias = (1 - mask.float()) * torch.finfo(torch.float32).min
        x, longer = self.embedding(token), []
        for layer, keys, values in zip(self.layers, cache[::2], cache[1::2], strict=True):
            x, *pair = layer(x, turn, bias, keys, values)
            longer += pair
        return self.head(self.norm(x)), *longer
