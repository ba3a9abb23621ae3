"""Gemma 4: heads of two sizes, layers that share keys and values, an embedding for each layer, and experts."""

from typing import Any

from shortrt.llm import experts
from shortrt.llm.decoder import FULL, LARGEST_HEAD, SLIDING, Decoder, Layer
from shortrt.llm.experts import Experts
from shortrt.llm.frequencies import rotary
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.layers import Past
from shortrt.llm.models.gemma2 import Gemma
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, normalized, softmax
from shortrt.llm.weights import Matrix, Weights

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Gemma):
    model_types, gguf_types, wrappers = ("gemma4_text",), ("gemma4",), {"gemma4": True}
    defaults = Gemma.defaults | {"vocab_size": 262144, "max_position_embeddings": 131072, "num_hidden_layers": 30}
    defaults |= {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
    refused = tuple(key for key in Decoder.refused if key != "per_layer_config")
    gguf_names = Gemma.gguf_names | experts.gguf_names("experts") | {
        "embed_tokens_per_layer": "per_layer_token_embd", "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm", "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm", "layer_scalar": "layer_output_scale",
        "router.proj": "ffn_gate_inp", "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale", "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1", "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }  # fmt: skip
    gain_offset = 0.0

    def __init__(self, s: Settings) -> None:
        ropes = Settings(s.part("rope_parameters") or _ROPES, s.origin)
        s["rope_scaling"] = {"rope_type": "default"}  # each kind of layer has its own
        super().__init__(s)
        count, self._values_are_keys = len(self.layers), s.flag("attention_k_eq_v")
        usual = [SLIDING if (at + 1) % 6 else FULL for at in range(count)]
        self._kinds = s["layer_types"] = [*s.choices("layer_types", usual, FULL, SLIDING)[:-1], FULL]
        self._shapes = [self._heads_of(s, at) for at in range(count)]
        for at, (kind, (_, depth)) in enumerate(zip(self._kinds, self._shapes, strict=True)):
            self.layers[at] = Layer(None, rotary(ropes.part(kind), depth, self.context))
        self.slide(s, s.optional("sliding_window"), lambda _: False)
        self._first_shared = count - (s.get("num_kv_shared_layers", 0) and s.size("num_kv_shared_layers", most=count))
        if set(self._kinds[: self._first_shared]) != set(self._kinds):
            raise s.unsupported("num_kv_shared_layers", "Each kind of layer needs one that has keys and values.")
        self._mlp_widths = self.mlp_width, self.mlp_width * (1 + s.flag("use_double_wide_mlp"))
        self._own_width = s.get("hidden_size_per_layer_input", 0) and s.size("hidden_size_per_layer_input")
        self._own_vocabulary, self._pasts = s.size("vocab_size_per_layer_input"), dict[str, Past]()
        keys = "num_experts", "top_k_experts", "moe_intermediate_size"
        self._experts = Experts(s, *keys) if s.flag("enable_moe_block") else None

    def _heads_of(self, s: Settings, layer: int) -> tuple[int, int]:
        """How many the keys have, and their size."""
        own = Settings({}, s.origin)
        if "per_layer_config" in s:
            listed = s.part("per_layer_config")
            own = next((listed.part(key) for key in listed if key.isdecimal() and int(key) == layer), own)
        elif self._kinds[layer] == FULL:
            own["head_dim"] = s.get("global_head_dim", 512)
            if (count := s.get("num_global_key_value_heads")) and self._values_are_keys:
                own["num_key_value_heads"] = count
        heads = own.size("num_key_value_heads", self.kv_heads)
        if own.keys() - {"head_dim", "num_key_value_heads"} or self.heads % heads:
            raise s.unsupported("per_layer_config")
        return heads, own.size("head_dim", self.head_dim, multiple=4, most=LARGEST_HEAD)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        kinds = keys.layer_types(6)
        heads, widths = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
        depths = {FULL: keys.size("attention.key_length"), SLIDING: keys.size("attention.key_length_swa")}
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            if keys.get(key, depths[SLIDING]) != depths[SLIDING]:
                raise keys.unsupported(key)
        keys.update(dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), depths[FULL]))
        keys.update({"attention.head_count_kv": heads[0], "feed_forward_length": widths[0]})
        settings, first_full = keys.common(), kinds.index(FULL) if FULL in kinds else 0
        sparse = keys.experts() if keys.get("expert_count") else {}
        keys.get("expert_feed_forward_length")
        settings |= sparse
        return settings | {
            "layer_types": kinds,
            "per_layer_config": {
                str(at): {"head_dim": depths[kind], "num_key_value_heads": heads[at]} for at, kind in enumerate(kinds)
            },
            "rope_parameters": {
                FULL: settings["rope_scaling"],
                SLIDING: {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
            },
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.entries,
            "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": settings["vocab_size"],
            "enable_moe_block": bool(sparse),
            "num_experts": sparse.get("num_local_experts"),
            "top_k_experts": sparse.get("num_experts_per_tok"),
        }

    def embed(self, table: Matrix, w: Weights) -> Tensor:
        x, count, width = super().embed(table, w), len(self.layers), self._own_width
        if width:
            own = (w / "embed_tokens_per_layer").matrix(self._own_vocabulary, count * width, role="table")
            projected = self.linear(x, w / "per_layer_model_projection", count * width) * self.width**-0.5
            projected = self.norm(projected.reshape(-1, count, width), w / "per_layer_projection_norm")
            self._inputs = (projected.reshape(-1, count * width) + own.rows(self.step.ids) * width**0.5) * 0.5**0.5
        return x

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        self.mlp_width = self._mlp_widths[w.layer >= self._first_shared]
        x = super().layer(x, w)
        if width := self._own_width:
            own = self._inputs.part(w.layer * width, (w.layer + 1) * width)
            gated = self.activation(self.linear(x, w / "per_layer_input_gate", width)) * own
            added = self.linear(gated, w / "per_layer_projection", self.width)
            x = x + self.norm(added, w / "post_per_layer_input_norm")
        return x * (w / "layer_scalar").floats(1)

    def attention(self, x: Tensor, w: Weights) -> Tensor:
        (heads, depth), (window, turns), kind = self._shapes[w.layer], self.layers[w.layer], self._kinds[w.layer]

        def project(name: str, count: int) -> Tensor:
            return self.linear(x, w / name, count * depth).reshape(-1, count, depth)

        queries = self.step.rotate(self.norm(project("q_proj", self.heads), w / "q_norm"), turns)
        keys = values = None
        if w.layer < self._first_shared:
            self._pasts[kind], keys = self.step.past(heads, depth, window), project("k_proj", heads)
            values = keys if self._values_are_keys and kind == FULL else project("v_proj", heads)
            values = normalized(values, self.epsilon)
            keys = self.step.rotate(self.norm(keys, w / "k_norm"), turns)
        else:
            for unused in ("k_proj", "v_proj", "k_norm"):  # which some files have
                (w / unused).entry()
        return self.linear(self._pasts[kind].attend(queries, keys, values, scale=1.0), w / "o_proj", self.width)

    def feed_forward(self, x: Tensor, w: Weights) -> Tensor:
        dense = super().feed_forward(x, w)
        if (sparse := self._experts) is None:
            return dense
        gain = (w / "router.scale").floats(self.width, change=lambda scale: scale * self.width**-0.5)
        best, chosen = sparse.router(normalized(x, self.epsilon, gain), w / "router.proj").top(sparse.chosen)
        shares = softmax(best) * (w / "router.per_expert_scale").floats(sparse.count).take(chosen)
        rows = self.norm(x, w / "pre_feedforward_layernorm_2")
        mixed = sparse(rows, w / "experts", shares, chosen, lambda gate, up: self.activation(gate) * up)
        dense = self.norm(dense, w / "post_feedforward_layernorm_1")
        return dense + self.norm(mixed, w / "post_feedforward_layernorm_2")
