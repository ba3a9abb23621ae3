"""Qwen3 with experts in some or all of its layers."""

from typing import Any

from shortrt.llm import experts
from shortrt.llm.decoder import Decoder
from shortrt.llm.experts import Experts
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.models.qwen2 import Qwen3
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, softmax
from shortrt.llm.weights import Weights


class Qwen3Moe(Qwen3):
    model_types, gguf_types = ("qwen3_moe",), ("qwen3moe",)
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "intermediate_size": 6144}
    defaults |= {"moe_intermediate_size": 768, "num_experts_per_tok": 8}
    gguf_names = Decoder.gguf_names | experts.gguf_names("mlp.experts") | {"mlp.gate": "ffn_gate_inp"}

    def __init__(self, s: Settings) -> None:
        s.pop("layer_types", None)  # every layer has the window
        s.update(max_window_layers=0)
        s.assume(num_local_experts=s.get("num_experts", 128))
        super().__init__(s)
        self._experts = Experts(s, "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
        self._period, self._shares_add_up = s.size("decoder_sparse_step", 1), s.flag("norm_topk_prob")
        if not isinstance(dense := s.get("mlp_only_layers", []), list):
            raise s.refusal("mlp_only_layers", "a list", dense)
        self._dense = dense

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        return keys.common() | keys.experts() | {"norm_topk_prob": True}

    def mlp(self, x: Tensor, w: Weights) -> Tensor:
        if w.layer in self._dense or (w.layer + 1) % self._period:
            return super().mlp(x, w)
        self._experts.gather(w / "experts", w / "experts")
        scores = self._experts.router(x, w / "gate")
        best, chosen = (scores if self._shares_add_up else softmax(scores)).top(self._experts.chosen)
        shares = softmax(best) if self._shares_add_up else best
        return self._experts(x, w / "experts", shares, chosen, lambda gate, up: self.activation(gate) * up)
