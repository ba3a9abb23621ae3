"""Networks for rows of features, and for graphs of them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from architectures.networks.parts import Module, perceptron


class Policy(Module):
    """A controller that normalizes its observations and bounds its actions."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.bias, self.scale = nn.Parameter(torch.zeros(widths[0])), nn.Parameter(torch.ones(widths[0]))
        self.layers = perceptron(widths, nn.ELU)

    def forward(self, observations: Tensor) -> tuple[Tensor, ...]:
        return (self.layers((observations - self.bias) / self.scale).tanh(),)


class Recommender(Module):
    """DLRM: a table for each categorical feature, and the products of all pairs of features."""

    def __init__(self, tables: int, rows: int, bottom: Sequence[int], top: Sequence[int]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, bottom[-1]) for _ in range(tables))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom, self.top = perceptron(bottom), perceptron([bottom[-1] + self.pairs.shape[1], *top, 1])

    def forward(self, numbers: Tensor, categories: Tensor) -> tuple[Tensor, ...]:
        dense = self.bottom(numbers).relu()
        bags = (table(categories[:, index]).sum(1) for index, table in enumerate(self.tables))
        features = torch.stack([dense, *bags], 1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return (self.top(torch.cat([dense, products / features.shape[2]], 1)).sigmoid(),)


def _summed(messages: Tensor, targets: Tensor, nodes: Tensor) -> Tensor:
    """For each node, the sum of the messages on the edges that end in it."""
    index = targets.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return messages.new_zeros(nodes.shape[0], *messages.shape[1:]).scatter_add(0, index, messages)


class MessagePassing(Module):
    """Each edge computes a message from its two ends, and each node an update from the sum of its messages."""

    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.first, self.head = nn.Linear(features, width), nn.Linear(width, 3)
        self.messages, self.updates = (
            nn.ModuleList(perceptron([2 * width, width, width]).append(nn.LayerNorm(width)) for _ in range(layers))
            for _ in range(2)
        )

    def forward(self, nodes: Tensor, edges: Tensor) -> tuple[Tensor, ...]:
        x, sources, targets = self.first(nodes), edges[0], edges[1]
        for message, update in zip(self.messages, self.updates, strict=True):
            messages = message(torch.cat([x.index_select(0, sources), x.index_select(0, targets)], 1))
            x = x + update(torch.cat([x, _summed(messages, targets, x)], 1))
        return (self.head(x),)


class GraphAttention(Module):
    """GAT: a node takes a mean of its neighbours, weighted by a softmax over its edges."""

    def __init__(self, features: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width if index else features, width) for index in range(layers))
        self.scorers = nn.Parameter(torch.zeros(layers, 2, heads, width // heads))
        self.heads, self.head = heads, nn.Linear(width, 7)

    def forward(self, x: Tensor, edges: Tensor) -> tuple[Tensor, ...]:
        sources, targets = edges[0], edges[1]
        for layer, projection in enumerate(self.projections):
            x = projection(x).view(x.shape[0], self.heads, -1)
            sent, received = ((x * self.scorers[layer, end]).sum(-1) for end in range(2))
            scores = functional.leaky_relu(sent.index_select(0, sources) + received.index_select(0, targets), 0.2).exp()
            shares = scores / _summed(scores, targets, x).index_select(0, targets)
            x = functional.elu(_summed(shares[..., None] * x.index_select(0, sources), targets, x).flatten(1))
        return (self.head(x).log_softmax(-1),)
