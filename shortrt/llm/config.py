"""A Llama's config.json as `programs.llama` offers it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shortrt.errors import LoadError
from shortrt.llm.architecture import ATTENTION, MLP, Architecture, Layer, Rotary
from shortrt.llm.families import describe

_SHARED = ("vocabulary", "width", "mlp_width", "heads", "kv_heads", "head_dim", "context", "epsilon", "tied")


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    epsilon: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    frequencies: tuple[float, ...]  # of the rotary embedding, in radians a position

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        """Read the contents of config.json, refusing whatever the program would compute differently."""
        remedy = "\nshortrt.LanguageModel runs more kinds of models."
        if (family := settings.get("model_type")) != "llama":
            raise LoadError(f"config.json has model_type {family!r}, but only the Llama family runs here.{remedy}")
        if (activation := settings.get("hidden_act") or "silu") not in ("silu", "swish"):
            raise LoadError(f"config.json has hidden_act {activation!r}, but only 'silu' is supported.{remedy}")
        model = describe(settings)
        if not (rotary := model.layers[0].rotary) or rotary != Rotary(rotary.frequencies[:1]):
            raise LoadError(f"config.json has rope type 'yarn' or 'longrope', which is not supported here.{remedy}")
        return cls(
            **{name: getattr(model, name) for name in _SHARED},
            layers=len(model.layers),
            attention_bias=ATTENTION[0] in model.biased,
            mlp_bias=MLP[0] in model.biased,
            frequencies=rotary.frequencies[0],
        )

    def cache_shape(self, positions: int) -> tuple[int, ...]:
        """The float32 cache of one sequence: [layer, keys or values, head, position, channel]."""
        return architecture_of(self).cache_shape(positions)

    def layer_weights(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The keys and shapes of one layer's parameters."""
        return architecture_of(self).layer_weights(layer)

    def weights(self) -> dict[str, tuple[int, ...]]:
        """The keys and shapes of all parameters."""
        return architecture_of(self).weights()


def architecture_of(config: Config) -> Architecture:
    return Architecture(
        **{name: getattr(config, name) for name in _SHARED},
        layers=(Layer(None, Rotary((config.frequencies,))),) * config.layers,
        attention_scale=config.head_dim**-0.5,
        biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias,
    )
