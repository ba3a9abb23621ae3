"""OLMo 3, which normalises what attention and the MLP give, and all heads of its queries and keys together."""

from typing import Any

from shortrt.llm.decoder import ATTENTION, FULL, SLIDING, Decoder
from shortrt.llm.frequencies import ORIGINAL, rotary
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor
from shortrt.llm.weights import Weights


class Olmo3(Decoder):
    model_types, gguf_types = ("olmo3",), ("olmo2",)
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096}
    gguf_names = Decoder.gguf_names | {"post_attention_layernorm": "post_attention_norm"}
    gguf_names |= {"post_feedforward_layernorm": "post_ffw_norm"}

    def __init__(self, s: Settings) -> None:
        both = s.part("rope_parameters")
        s["rope_scaling"] = {"rope_theta": s.number("rope_theta", 5e5)} | both.part(FULL) | s.part("rope_scaling")
        s.pop(ORIGINAL, None)  # each kind of layer has its own
        super().__init__(s)
        self.biased = ATTENTION * s.flag("attention_bias")
        local = rotary(Settings({"rope_theta": 5e5} | both.part(SLIDING), s.origin), self.head_dim, self.context)
        self.slide(s, s.optional("sliding_window"), lambda layer: (layer + 1) % 4 > 0, local)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        settings = keys.common()
        local = {"rope_theta": keys.number("rope.freq_base_swa", settings["rope_scaling"]["rope_theta"])}
        kinds = keys.layer_types(4 if settings.get("sliding_window") else 1)
        return settings | {"layer_types": kinds, "rope_parameters": {SLIDING: local}}

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        x = x + self.norm(self.attention(x, w / "self_attn"), w / "post_attention_layernorm")
        return x + self.norm(self.mlp(x, w / "mlp"), w / "post_feedforward_layernorm")

    def project(self, x: Tensor, w: Weights) -> list[Tensor]:
        def together(heads: Tensor, name: str) -> Tensor:
            return self.norm(heads.reshape(-1, heads.shape[1] * self.head_dim), w / name).reshape(*heads.shape)

        queries, keys, values = super().project(x, w)
        return [together(queries, "q_norm"), together(keys, "k_norm"), values]
