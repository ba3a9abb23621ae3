"""gpt-oss: experts with biases and a clipped gate, and attention with sinks."""

from typing import Any

from shortrt.llm import experts
from shortrt.llm.decoder import ATTENTION, MLP, Decoder
from shortrt.llm.experts import Experts
from shortrt.llm.frequencies import ORIGINAL
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.stored import Stored
from shortrt.llm.tensors import Tensor, sigmoid, softmax
from shortrt.llm.weights import Weights


class GptOss(Decoder):
    model_types, gguf_types = ("gpt_oss",), ("gpt-oss",)
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5}
    defaults |= {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "rope_theta": 150000}
    gguf_names = Decoder.gguf_names | experts.gguf_names("mlp.experts")
    gguf_names |= {"mlp.router": "ffn_gate_inp", "self_attn.sinks": "attn_sinks"}
    gguf_names |= {"post_attention_layernorm": "post_attention_norm"}

    def __init__(self, s: Settings) -> None:
        if s.part("quantization_config").get("quant_method") == "mxfp4":
            del s["quantization_config"]
        if not s.only("rope_parameters", "rope_scaling"):
            s["rope_parameters"] = {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL: 4096}
        super().__init__(s)
        self.biased = ATTENTION * s.flag("attention_bias", True)
        self.slide(s, s.optional("sliding_window"), lambda layer: layer % 2 == 0)
        self._experts = Experts(s, "num_local_experts", "num_experts_per_tok", "intermediate_size")
        self._slope, self._limit = s.number("swiglu_alpha", 1.702), s.number("swiglu_limit", 7)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        settings: dict[str, Any] = keys.common() | keys.experts() | {"layer_types": keys.layer_types(2)}
        settings["rope_scaling"]["truncate"] = keys.get("rope.scaling.yarn_truncate", False)
        return settings

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, w: Weights, **options: Tensor | None) -> Tensor:
        return super().attend(queries, keys, values, w, sinks=(w / "sinks").floats(self.heads))

    def mlp(self, x: Tensor, w: Weights) -> Tensor:
        if not w.in_gguf:
            _find_experts(w / "experts")
        scores = self._experts.router(x, w / "router") + (w / "router").floats(self._experts.count, part="bias")
        best, chosen = scores.top(self._experts.chosen)
        return self._experts(x, w / "experts", softmax(best), chosen, self._gated, is_biased=True)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clip(None, self._limit)
        return gate * sigmoid(gate * self._slope) * (up.clip(-self._limit, self._limit) + 1)


def _find_experts(w: Weights) -> None:
    """A folder has them transposed, or in MXFP4. The columns of the gate alternate with the others."""
    for whole, names in (("gate_up_proj", MLP[:2]), ("down_proj", MLP[2:])):
        plain, blocks, scales, bias = ((w / f"{whole}{end}").entry() for end in ("", "_blocks", "_scales", "_bias"))
        weight = Stored.of(plain).transposed() if plain else None
        weight = Stored.of_mxfp4(blocks, scales) if blocks and scales else weight
        for part, stored in (("weight", weight), ("bias", Stored.of(bias, is_column=True) if bias else None)):
            for at, name in enumerate(names):
                (w / name).offer(stored and stored.take(slice(at, None, len(names))), part)
