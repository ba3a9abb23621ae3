"""Gemma 2 and 3, which also normalise what attention and the MLP add."""

from typing import Any

from shortrt.llm.decoder import ATTENTION, ENCODER, FULL, SLIDING, Decoder
from shortrt.llm.frequencies import ORIGINAL, rotary
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor
from shortrt.llm.weights import Weights


class Gemma(Decoder):
    defaults = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "tie_word_embeddings": True}
    defaults |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
    gguf_names = Decoder.gguf_names | {"post_attention_layernorm": "post_attention_norm"}
    gguf_names |= {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    activation_key = "hidden_activation"
    gain_offset = 1.0

    def __init__(self, s: Settings) -> None:
        if s.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise s.unsupported("use_bidirectional_attention", ENCODER)
        s[self.activation_key] = s.get(self.activation_key, "gelu_pytorch_tanh")
        super().__init__(s)
        self.attention_scale, self.embedding_scale = s.number("query_pre_attn_scalar", 256) ** -0.5, self.width**0.5
        self.biased, self.logit_cap = ATTENTION * s.flag("attention_bias"), s.optional("final_logit_softcapping")

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        attended = self.attention(self.norm(x, w / "input_layernorm"), w / "self_attn")
        x = x + self.norm(attended, w / "post_attention_layernorm")
        return x + self.norm(self.feed_forward(x, w), w / "post_feedforward_layernorm")

    def feed_forward(self, x: Tensor, w: Weights) -> Tensor:
        return self.mlp(self.norm(x, w / "pre_feedforward_layernorm"), w / "mlp")


def _from_gguf(keys: GgufKeys, period: int, largest: int) -> dict[str, Any]:
    """Only the model with the `largest` number of layers scales its queries by its width."""
    settings: dict[str, Any] = keys.common() | {"layer_types": keys.layer_types(period)}
    if keys.get("rope.dimension_count_swa", settings["head_dim"]) != settings["head_dim"]:
        raise keys.unsupported("rope.dimension_count_swa")
    is_largest = settings["num_hidden_layers"] == largest
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_largest else settings["head_dim"]
    return settings | {"query_pre_attn_scalar": scalar}


class Gemma2(Gemma):
    model_types = gguf_types = ("gemma2",)
    defaults = Gemma.defaults | {"vocab_size": 256000, "max_position_embeddings": 8192, "final_logit_softcapping": 30}

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.attention_cap = s.optional("attn_logit_softcapping", 50)
        self.slide(s, s.optional("sliding_window"), lambda layer: layer % 2 == 0)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        if keys.get("rope.freq_base_swa") not in (None, keys.number("rope.freq_base", 10000)):
            raise keys.unsupported("rope.freq_base_swa")
        return _from_gguf(keys, period=2, largest=46)


class Gemma3(Gemma):
    model_types, gguf_types, wrappers = ("gemma3_text",), ("gemma3",), {"gemma3": True}
    defaults = Gemma.defaults | {"vocab_size": 262208, "max_position_embeddings": 131072}
    head_norms = True

    def __init__(self, s: Settings) -> None:
        both, period = s.part("rope_parameters"), s.size("sliding_window_pattern", 6)
        full = (both.part(FULL) if both else {"rope_type": "default"}) | s.part("rope_scaling")
        sliding = {"rope_theta": s.number("rope_local_base_freq", 1e4)} | both.part(SLIDING)
        s["rope_scaling"] = {"rope_theta": s.number("rope_theta", 1e6)} | full
        s.pop(ORIGINAL, None)  # each kind of layer has its own
        super().__init__(s)
        local = rotary(Settings(sliding, s.origin), self.head_dim, self.context)
        self.slide(s, s.optional("sliding_window"), lambda layer: (layer + 1) % period > 0, local)

    @classmethod
    def text_settings(cls, outer: Settings) -> Settings:
        (text := super().text_settings(outer)).pop("final_logit_softcapping", None)  # which the outer model ignores
        return text

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        if not keys.get("attention.sliding_window"):
            keys["attention.sliding_window_pattern"] = 1
        settings = _from_gguf(keys, period=6, largest=62)
        local = {"rope_theta": keys.number("rope.freq_base_swa", 10000), "gain": settings["rope_scaling"]["gain"]}
        return settings | {"rope_parameters": {SLIDING: local}}
