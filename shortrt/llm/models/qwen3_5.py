"""Qwen3.5, in which most layers have linear attention by the gated delta rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shortrt.llm.decoder import ATTENTION, FULL, LARGEST_HEAD, Decoder
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, normalized, sigmoid, silu
from shortrt.llm.weights import Weights

LINEAR = "linear_attention"


class Qwen35(Decoder):
    model_types, gguf_types, wrappers = ("qwen3_5_text",), ("qwen35",), {"qwen3_5": False}
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256}
    defaults |= {"partial_rotary_factor": 0.25}
    gguf_names = Decoder.gguf_names | {"post_attention_layernorm": "post_attention_norm"} | {
        f"linear_attn.{ours}": theirs for ours, theirs in {
            "in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_qkv_z": "attn_qkv_gate",
            "in_proj_b": "ssm_beta", "in_proj_a": "ssm_alpha", "in_proj_b_a": "ssm_beta_alpha", "conv1d": "ssm_conv1d",
            "A_log": "ssm_a", "dt_bias": "ssm_dt.bias", "norm": "ssm_norm", "out_proj": "ssm_out",
        }.items()
    }  # fmt: skip
    turns_partly, gain_offset = True, 1.0
    attending: Sequence[str] = (FULL,)

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.biased, self.gate = ATTENTION * s.flag("attention_bias"), silu
        period = s.size("full_attention_interval", 4)
        usual = [LINEAR if (at + 1) % period else FULL for at in range(len(self.layers))]
        self._kinds = s.choices("layer_types", usual, LINEAR, *self.attending)
        self._keys = s.size("linear_num_key_heads", 16), s.size("linear_key_head_dim", 128, most=LARGEST_HEAD)
        self._values = s.size("linear_num_value_heads", 32, self._keys[0]), s.size("linear_value_head_dim", 128)
        self._taps = s.size("linear_conv_kernel_dim", 4, most=64)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        keys.get("rope.dimension_sections")  # For text, all sections have the same position.
        is_linear, heads = keys.by_layer("attention.recurrent_layers"), keys.size("ssm.time_step_rank")
        drafting = keys.get("nextn_predict_layers", 0) and keys.size("nextn_predict_layers")
        count = len(is_linear) - drafting
        drafts = tuple(f"blk.{at}." for at in range(count, len(is_linear)))
        for name in [name for name in keys.entries if name.startswith(drafts)]:
            del keys.entries[name]
        return keys.common() | {
            "num_hidden_layers": count,
            "layer_types": None if None in is_linear else [LINEAR if each else FULL for each in is_linear[:count]],
            "full_attention_interval": keys.get("full_attention_interval"),
            "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
            "linear_num_key_heads": keys.size("ssm.group_count"),
            "linear_key_head_dim": keys.size("ssm.state_size"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": keys.size("ssm.inner_size", multiple=heads) // heads,
        }

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        x = x + self.mix(self.norm(x, w / "input_layernorm"), w)
        return x + self.mlp(self.norm(x, w / "post_attention_layernorm"), w / "mlp")

    def mix(self, x: Tensor, w: Weights) -> Tensor:
        if self._kinds[w.layer] == LINEAR:
            return self._delta_net(x, w / "linear_attn")
        return self.attention(x, w / "self_attn")

    def attention(self, x: Tensor, w: Weights, bias: Tensor | None = None) -> Tensor:
        """Each head's queries come with a gate for its results."""
        heads, depth = self.heads, self.head_dim
        both = self.linear(x, w / "q_proj", heads * 2 * depth)
        queries, gate = both.reshape(-1, heads, 2 * depth).split(depth, depth)
        keys, values = (self.linear(x, w / name, self.kv_heads * depth) for name in ("k_proj", "v_proj"))
        keys, values = (each.reshape(-1, self.kv_heads, depth) for each in (keys, values))
        mixed = self.attend(self.norm(queries, w / "q_norm"), self.norm(keys, w / "k_norm"), values, w, bias=bias)
        return self.linear(mixed * sigmoid(gate.reshape(-1, heads * depth)), w / "o_proj", self.width)

    def _delta_net(self, x: Tensor, w: Weights) -> Tensor:
        (shared, depth), (heads, width) = self._keys, self._values
        channels = 2 * shared * depth + heads * width
        w.split("in_proj_qkv_z", in_proj_qkv=channels, in_proj_z=heads * width)
        w.split("in_proj_b_a", in_proj_b=heads, in_proj_a=heads)
        sizes = {"qkv": channels, "z": heads * width, "b": heads, "a": heads}
        mixed, gate, rates, steps = (self.linear(x, w / f"in_proj_{name}", size) for name, size in sizes.items())
        taps = (w / "conv1d").floats(channels, self._taps, change=np.transpose)
        mixed = self.activation(self.step.short_convolution(mixed, taps))
        *pair, values = mixed.split(shared * depth, shared * depth, heads * width)
        queries, keys = (normalized(each.reshape(-1, shared, depth), 1e-6 / depth) * depth**-0.5 for each in pair)
        if w.in_gguf:  # Its converter has the heads of the values take turns among those of the keys.
            queries, keys = queries.repeat(heads // shared, axis=1), keys.repeat(heads // shared, axis=1)
        speeds = (w / "A_log").floats(heads, change=np.asarray if w.in_gguf else lambda log: -np.exp(log))
        decays = ((steps + (w / "dt_bias").floats(heads)).apply("Softplus") * speeds).apply("Exp")
        y = self.step.delta_rule(queries * depth**-0.5, keys, values.reshape(-1, heads, width), decays, sigmoid(rates))
        y = normalized(y, self.epsilon, (w / "norm").floats(width)) * self.gate(gate).reshape(-1, heads, width)
        return self.linear(y.reshape(-1, heads * width), w / "out_proj", self.width)
