"""Granite: a Llama with a factor on its embedding, its attention, its residuals and its scores."""

from typing import Any

from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.models.llama import Llama
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor
from shortrt.llm.weights import Matrix, Weights


class Granite(Llama):
    model_types = gguf_types = ("granite",)

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.embedding_scale = s.number("embedding_multiplier", 1)
        self.attention_scale = s.number("attention_multiplier", 1)
        self._residual, self._divisor = s.number("residual_multiplier", 1), s.number("logits_scaling", 1)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        if not keys.get("rope.scaling.finetuned", True):  # which here means that nothing is turned
            raise keys.unsupported("rope.scaling.finetuned")
        settings = keys.common()
        return settings | {
            "embedding_multiplier": keys.get("embedding_scale") or 1,
            "attention_multiplier": keys.get("attention.scale") or settings["head_dim"] ** -0.5,
            "residual_multiplier": keys.get("residual_scale") or 1,
            "logits_scaling": keys.get("logit_scale") or 1,
        }

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        x = x + self.attention(self.norm(x, w / "input_layernorm"), w / "self_attn") * self._residual
        return x + self.mlp(self.norm(x, w / "post_attention_layernorm"), w / "mlp") * self._residual

    def head(self, x: Tensor, head: Matrix, w: Weights) -> Tensor:
        return super().head(x, head, w) / self._divisor
