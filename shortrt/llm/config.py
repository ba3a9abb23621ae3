"""The architecture that a Llama's config.json describes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shortrt.errors import LoadError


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
        given = {key: value for key, value in settings.items() if value is not None}
        if given.get("model_type") != "llama":
            raise LoadError(
                f"config.json has model_type {given.get('model_type')!r}, but only the Llama family runs here.\n"
                "Choose a model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        if "quantization_config" in given:
            raise LoadError("config.json describes a quantised model.\nChoose its bf16, f16 or f32 original.")
        if given.get("hidden_act", "silu") not in ("silu", "swish"):
            raise LoadError(f"config.json has hidden_act {given['hidden_act']!r}, but only 'silu' is supported.")

        def size(key: str, default: int | None = None, multiple: int = 1) -> int:
            value = given.get(key, default)
            if type(value) is not int or value <= 0 or value % multiple:
                kind = "integer" if multiple == 1 else f"multiple of {multiple}"
                raise LoadError(f"config.json: {key} must be a positive {kind}, but is {value!r}.")
            return value

        width, kv_heads = size("hidden_size", multiple=2), size("num_key_value_heads", size("num_attention_heads"))
        heads = size("num_attention_heads", multiple=kv_heads)
        head_dim = size("head_dim", width // heads, multiple=4)
        return cls(
            vocabulary=size("vocab_size"),
            width=width,
            mlp_width=size("intermediate_size", multiple=2),
            layers=size("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context=size("max_position_embeddings", 2048),
            epsilon=given.get("rms_norm_eps", 1e-6),
            tied=given.get("tie_word_embeddings", False),
            attention_bias=given.get("attention_bias", False),
            mlp_bias=given.get("mlp_bias", False),
            frequencies=rotary_frequencies(given, head_dim),
        )

    def cache_shape(self, positions: int) -> tuple[int, ...]:
        """The float32 cache of one sequence: [layer, keys or values, head, position, channel]."""
        return (self.layers, 2, self.kv_heads, positions, self.head_dim)

    def layer_weights(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The keys and shapes of one layer's parameters."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.width,),
            "post_attention_layernorm.weight": (self.width,),
        }
        for name, rows, columns, bias in (
            ("self_attn.q_proj", queries, self.width, self.attention_bias),
            ("self_attn.k_proj", keys, self.width, self.attention_bias),
            ("self_attn.v_proj", keys, self.width, self.attention_bias),
            ("self_attn.o_proj", self.width, queries, self.attention_bias),
            ("mlp.gate_proj", self.mlp_width, self.width, self.mlp_bias),
            ("mlp.up_proj", self.mlp_width, self.width, self.mlp_bias),
            ("mlp.down_proj", self.width, self.mlp_width, self.mlp_bias),
        ):
            shapes[f"{name}.weight"] = (rows, columns)
            if bias:
                shapes[f"{name}.bias"] = (rows,)
        return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}

    def weights(self) -> dict[str, tuple[int, ...]]:
        """The keys and shapes of all parameters."""
        table = (self.vocabulary, self.width)
        shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (self.width,)}
        for layer in range(self.layers):
            shapes |= self.layer_weights(layer)
        return shapes if self.tied else shapes | {"lm_head.weight": table}


def rotary_frequencies(settings: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    # transformers 5 gathers in rope_parameters what earlier versions keep at the top and in rope_scaling.
    rope = {**settings, **(settings.get("rope_scaling") or settings.get("rope_parameters", {}))}
    if rope.get("partial_rotary_factor", 1) != 1 or rope.get("rope_interleaved"):
        raise LoadError("config.json asks for a partial or interleaved rotary embedding, which is not supported.")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    # Rounded to float32 at each step, as in training: the error grows with the position.
    frequencies = 1 / (float(rope.get("rope_theta", 10000)) ** exponents.astype(np.float64)).astype(np.float32)
    try:
        match kind := rope.get("rope_type", rope.get("type", "default")):
            case "default" | "dynamic":  # the same up to max_position_embeddings, where the context ends
                pass
            case "linear":
                frequencies /= rope["factor"]
            case "llama3":  # slow rotations are slowed by the factor, fast ones are kept, and the rest are blended
                turns = frequencies * (rope["original_max_position_embeddings"] / math.tau)
                kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
                frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
            case _:
                raise LoadError(
                    f"config.json has rope type {kind!r}, but only default, linear, dynamic and llama3 are supported."
                )
    except KeyError as missing:
        raise LoadError(f"config.json has rope type {kind!r} without its {missing}.") from None
    return tuple(frequencies.tolist())
