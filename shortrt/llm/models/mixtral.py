"""Mixtral: a Mistral with experts."""

from typing import Any

from shortrt.llm import experts
from shortrt.llm.decoder import Decoder
from shortrt.llm.experts import Experts
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.models.mistral import Mistral
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, softmax
from shortrt.llm.weights import Weights


class Mixtral(Mistral):
    model_types, gguf_types = ("mixtral",), ("llama with experts",)
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    defaults |= {"num_local_experts": 8, "num_experts_per_tok": 2}
    gguf_names = Decoder.gguf_names | experts.gguf_names("mlp.experts") | {"mlp.gate": "ffn_gate_inp"}

    def __init__(self, s: Settings) -> None:
        s.pop("layer_types", None)  # every layer has the window
        super().__init__(s)
        self._experts = Experts(s, "num_local_experts", "num_experts_per_tok", "intermediate_size")

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        return keys.common() | keys.experts()

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        (w / "mlp.gate").offer((w / "block_sparse_moe.gate").find())
        self._experts.gather(w / "mlp.experts", w / "block_sparse_moe.experts", ("w1", "w3", "w2"))
        return super().layer(x, w)

    def mlp(self, x: Tensor, w: Weights) -> Tensor:
        scores, chosen = self._experts.router(x, w / "gate").top(self._experts.chosen)
        return self._experts(x, w / "experts", softmax(scores), chosen, lambda gate, up: self.activation(gate) * up)
