"""GPT-2, with learned positions, layer norms and no gate."""

from typing import Any

from shortrt.llm.decoder import ATTENTION, Decoder, Layer
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, normalized
from shortrt.llm.weights import Matrix, Weights

_SIZES = {
    "hidden_size": ("n_embd", 768),
    "num_attention_heads": ("n_head", 12),
    "num_hidden_layers": ("n_layer", 12),
    "max_position_embeddings": ("n_positions", 1024),
    "vocab_size": ("vocab_size", 50257),
}
_PRODUCTS = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


class Gpt2(Decoder):
    model_types = gguf_types = ("gpt2",)
    refused = (*Decoder.refused, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    gguf_names = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"}
    gguf_names |= {"ln_1": "attn_norm", "ln_2": "ffn_norm", **_PRODUCTS}
    activation_key = "activation_function"
    biased = (*ATTENTION, "c_fc", "c_proj")

    def __init__(self, s: Settings) -> None:
        self.require_plain(s)
        # Its code reads none of a Llama's other settings, so those that the file may have are left behind.
        own = Settings({new: s.get(new) or s.size(old, usual) for new, (old, usual) in _SIZES.items()}, s.origin)
        own["intermediate_size"] = s.size("n_inner", 4 * own.size("hidden_size"))
        own[self.activation_key] = s.get(self.activation_key, "gelu_new")
        super().__init__(own)
        self.epsilon, self.tied = s.number("layer_norm_epsilon", 1e-5), s.flag("tie_word_embeddings", True)
        self.attention_scale = self.attention_scale if s.flag("scale_attn_weights", True) else 1.0
        self.layers = [Layer(None, None)] * len(self.layers)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        return keys.common() | {"n_inner": keys.size("feed_forward_length")}

    def table(self, w: Weights) -> Weights:
        return w / "wte"

    def embed(self, table: Matrix, w: Weights) -> Tensor:
        learned = (w / "wpe").matrix(self.context, self.width, role="exact")
        return table.rows(self.step.ids) + learned.rows(self.step.positions)

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        if not w.in_gguf:
            w = Weights(w.checkpoint, w.order).of_layer(w.layer, "h")
            for module in (w / name for name in _PRODUCTS):
                module.offer((stored := module.find()) and stored.transposed())
        attention = w / "attn"
        attention.split("c_attn", **dict.fromkeys(ATTENTION[:3], self.width))
        queries, keys, values = self.project(self.norm(x, w / "ln_1"), attention)
        x = x + self.linear(self.attend(queries, keys, values, w), attention / "c_proj", self.width)
        inner = self.linear(self.norm(x, w / "ln_2"), w / "mlp.c_fc", self.mlp_width)
        return x + self.linear(self.activation(inner), w / "mlp.c_proj", self.width)

    def head(self, x: Tensor, head: Matrix, w: Weights) -> Tensor:
        return head(self.norm(x, w / "ln_f"))

    def norm(self, x: Tensor, w: Weights) -> Tensor:
        return normalized(x, self.epsilon, w.floats(self.width), w.floats(self.width, part="bias"), centered=True)
