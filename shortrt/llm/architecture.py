"""A decoder, in the terms of the layers that every family shares. Its weights have the names of a Llama's."""

from dataclasses import dataclass
from typing import NamedTuple

Shapes = dict[str, tuple[int, ...]]
EMBEDDING, POSITIONS, HEAD = "model.embed_tokens.weight", "model.embed_positions.weight", "lm_head.weight"
ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


class Rotary(NamedTuple):
    frequencies: tuple[tuple[float, ...], ...]  # in radians a position. A second set is for long sequences.
    gain: float = 1.0
    long_from: int | None = None  # the length above which a sequence takes the second set


class Layer(NamedTuple):
    window: int | None  # the most keys that a token attends to
    rotary: Rotary | None  # without one, positions are learned


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    epsilon: float
    tied: bool
    layers: tuple[Layer, ...]
    attention_scale: float
    biased: tuple[str, ...] = ()  # the products that add a bias
    activation: str = "silu"  # or gelu, or gelu_tanh
    gated: bool = True
    layer_norms: bool = False  # which subtract the mean and add a bias
    head_norms: bool = False  # on each query and key
    output_norms: bool = False  # on what attention and the MLP add
    gain_offset: float = 0.0  # added to each norm's weights
    embedding_scale: float = 1.0
    attention_cap: float | None = None  # scores are squashed below it by tanh
    logit_cap: float | None = None

    def cache_shape(self, positions: int) -> tuple[int, ...]:
        """Of one sequence: [layer, keys or values, head, position, channel]."""
        return (len(self.layers), 2, self.kv_heads, positions, self.head_dim)

    def _norm(self, name: str, width: int) -> Shapes:
        return {f"{name}.{part}": (width,) for part in ("weight", "bias")[: 1 + self.layer_norms]}

    def layer_weights(self, layer: int) -> Shapes:
        width, queries, keys = self.width, self.heads * self.head_dim, self.kv_heads * self.head_dim
        norms = ["input", "post_attention", *["attention_output", "mlp_output"] * self.output_norms]
        shapes = {key: shape for name in norms for key, shape in self._norm(f"{name}_layernorm", width).items()}
        shapes |= {f"self_attn.{each}_norm.weight": (self.head_dim,) for each in "qk" * self.head_norms}
        sizes = [(queries, width), (keys, width), (keys, width), (width, queries)]
        sizes += [(self.mlp_width, width), (self.mlp_width, width), (width, self.mlp_width)]
        for name, shape in zip(ATTENTION + MLP, sizes, strict=True):
            if self.gated or name != MLP[0]:
                shapes |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if name in self.biased else {})
        return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}

    def weights(self) -> Shapes:
        """A matrix has a row for each of its results."""
        shapes: Shapes = {EMBEDDING: (self.vocabulary, self.width)} | self._norm("model.norm", self.width)
        shapes |= {} if self.layers[0].rotary else {POSITIONS: (self.context, self.width)}
        for layer in range(len(self.layers)):
            shapes |= self.layer_weights(layer)
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}
