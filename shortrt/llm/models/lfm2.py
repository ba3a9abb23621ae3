"""LFM2, in which most layers have a short, gated convolution in place of attention."""

import math
from typing import Any

import numpy as np

from shortrt.llm.decoder import FULL, Decoder
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, silu
from shortrt.llm.weights import Matrix, Weights


class Lfm2(Decoder):
    model_types = gguf_types = ("lfm2",)
    defaults = {"max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6}
    defaults |= {"intermediate_size": 12288}
    gguf_names = Decoder.gguf_names | {
        "embedding_norm": "token_embd_norm", "operator_norm": "attn_norm", "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm", "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down", "conv.conv": "shortconv.conv",
        "conv.in_proj": "shortconv.in_proj", "conv.out_proj": "shortconv.out_proj",
    }  # fmt: skip

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.epsilon = s.number("norm_eps", 1e-5)
        self.tied = s.flag("tie_embedding", s.flag("tie_word_embeddings", True))
        self._taps, self._is_biased = s.size("conv_L_cache", 3, most=64), s.flag("conv_bias")
        self.mlp_width = s.size("block_ff_dim", self.mlp_width)
        if s.flag("block_auto_adjust_ff_dim", True):
            self.mlp_width = int(2 * self.mlp_width / 3)
            if factor := s.optional("block_ffn_dim_multiplier", 1):
                step = s.size("block_multiple_of", 256)
                self.mlp_width = math.ceil(int(factor * self.mlp_width) / step) * step
        if not isinstance(attending := s.get("full_attn_idxs", list(range(len(self.layers)))), list):
            raise s.refusal("full_attn_idxs", "a list", attending)
        usual = [FULL if at in attending else "conv" for at in range(len(self.layers))]
        self._kinds = s.choices("layer_types", usual, FULL, "conv")

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        if keys.get("attention.sliding_window"):
            raise keys.unsupported("attention.sliding_window")
        heads = keys.by_layer("attention.head_count_kv")
        keys["attention.head_count_kv"] = next(filter(None, heads), 1)
        return keys.common() | {
            "layer_types": [FULL if count else "conv" for count in heads],
            "conv_L_cache": keys.get("shortconv.l_cache"),
            "norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
            "block_auto_adjust_ff_dim": False,
        }

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        rows = self.norm(x, w / "operator_norm")
        attends = self._kinds[w.layer] == FULL
        x = x + (self.attention(rows, w / "self_attn") if attends else self._convolve(rows, w / "conv"))
        rows, mlp = self.norm(x, w / "ffn_norm"), w / "feed_forward"
        gate, up = (self.linear(rows, mlp / name, self.mlp_width) for name in ("w1", "w3"))
        return x + self.linear(silu(gate) * up, mlp / "w2", self.width)

    def attention(self, x: Tensor, w: Weights) -> Tensor:
        queries, keys, values = self.project(x, w)
        queries, keys = self.norm(queries, w / "q_layernorm"), self.norm(keys, w / "k_layernorm")
        return self.linear(self.attend(queries, keys, values, w), w / "out_proj", self.width)

    def _convolve(self, x: Tensor, w: Weights) -> Tensor:
        def biased(y: Tensor, name: str) -> Tensor:
            return y + (w / name).floats(self.width, part="bias") if self._is_biased else y

        w.split("in_proj", **dict.fromkeys(names := ("before", "after", "signal"), self.width))
        before, after, signal = (biased(self.linear(x, w / name, self.width), name) for name in names)
        taps = (w / "conv").floats(self.width, self._taps, change=np.transpose)
        mixed = biased(self.step.short_convolution(before * signal, taps), "conv")
        return biased(self.linear(after * mixed, w / "out_proj", self.width), "out_proj")

    def head(self, x: Tensor, head: Matrix, w: Weights) -> Tensor:
        return head(self.norm(x, w / "embedding_norm"))
