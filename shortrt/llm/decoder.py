"""The usual decoder, whose settings and parts a family overrides where it differs. Defining a subclass registers it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shortrt.errors import LoadError
from shortrt.llm.frequencies import Rotary, rope_settings, rotary
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.layers import Step
from shortrt.llm.settings import MOST_LAYERS, Settings
from shortrt.llm.stored import Stored
from shortrt.llm.tensors import Tensor, capped, gelu, gelu_tanh, normalized, silu
from shortrt.llm.weights import Matrix, Weights

FAMILIES: list[type["Decoder"]] = []
ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
FULL, SLIDING = "full_attention", "sliding_attention"
ENCODER = "Its attention goes both ways, as an encoder's does. Export it to ONNX instead."
LARGEST_HEAD = 1024
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), silu),
    **dict.fromkeys(("gelu", "gelu_python"), gelu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), gelu_tanh),
}


class Layer(NamedTuple):
    window: int | None  # the most keys that a token attends to
    rotary: Rotary | None


class Decoder:
    model_types: ClassVar[Sequence[str]] = ()  # in config.json
    wrappers: ClassVar[dict[str, bool]] = {}  # multimodal types of which it is the text model, and whether they tie
    defaults: ClassVar[dict[str, Any]] = {}  # for what config.json leaves out
    refused: ClassVar[Sequence[str]] = ("per_layer_config", "attention_chunk_size", "configuration_files")
    gguf_types: ClassVar[Sequence[str]] = ()
    gguf_names: ClassVar[dict[str, str]] = {
        "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output", "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v", "self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
    }  # fmt: skip
    gguf_interleaves = False  # Its converter puts the two features of a rotary pair side by side.
    activation_key = "hidden_act"
    turns_partly = False
    head_norms = False  # on each query and key
    gain_offset = 0.0  # added to each norm's weights, unless a converter has done so
    biased: Sequence[str] = ()  # the products that add a bias
    embedding_scale = 1.0
    attention_cap: float | None = None  # scores are squashed below it by tanh
    logit_cap: float | None = None
    step: Step

    def __init_subclass__(cls) -> None:
        FAMILIES.append(cls)

    def __init__(self, s: Settings) -> None:
        self.require_plain(s)
        s.assume(**self.defaults)
        self.vocabulary, self.context = s.size("vocab_size"), s.size("max_position_embeddings")
        self.width, self.mlp_width = s.size("hidden_size", multiple=2), s.size("intermediate_size", multiple=2)
        self.kv_heads = s.size("num_key_value_heads", s.size("num_attention_heads"))
        self.heads = s.size("num_attention_heads", multiple=self.kv_heads)
        self.head_dim = s.size("head_dim", self.width // self.heads, multiple=4, most=LARGEST_HEAD)
        self.epsilon = 0.0 if s.get("rms_norm_eps") == 0 else s.number("rms_norm_eps", 1e-6)
        self.tied, self.attention_scale = s.flag("tie_word_embeddings"), self.head_dim**-0.5
        if (name := str(s.get(self.activation_key, "silu"))) not in _ACTIVATIONS:
            known = ", ".join(_ACTIVATIONS)
            raise LoadError(f"{s.origin} has {self.activation_key} {name!r}, but only {known} are supported.")
        self.activation = _ACTIVATIONS[name]
        turns = rotary(rope_settings(s), self.head_dim, self.context, self.turns_partly)
        self.layers = [Layer(None, turns)] * s.size("num_hidden_layers", most=MOST_LAYERS)

    @classmethod
    def require_plain(cls, s: Settings) -> None:
        """transformers acts on these settings in a model of any family."""
        if "quantization_config" in s:
            raise LoadError(
                f"{s.origin} describes a quantised model.\nChoose its bf16, f16 or f32 original, or a .gguf file."
            )
        s.assume(is_causal=True)
        if not s.flag("is_causal"):
            raise s.unsupported("is_causal", ENCODER)
        if key := next((key for key in cls.refused if s.get(key)), None):
            raise s.unsupported(key)

    @classmethod
    def text_settings(cls, outer: Settings) -> Settings:
        """The head belongs to the outer model, which has its own say on tying."""
        text = outer.part("text_config")
        text.assume(model_type=cls.model_types[0])
        usual = cls.wrappers[outer["model_type"]] or text.flag("tie_word_embeddings")
        text["tie_word_embeddings"] = outer.flag("tie_word_embeddings", usual)
        return text

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        return keys.common()

    def slide(
        self, s: Settings, window: float | None, slides: Callable[[int], bool], local: Rotary | None = None
    ) -> None:
        """`slides` tells which layers have the window, unless the settings list them. Those may turn by `local`."""
        kinds = s.choices("layer_types", [(FULL, SLIDING)[slides(at)] for at in range(len(self.layers))], FULL, SLIDING)
        keys = math.ceil(window) if window and window < self.context else None
        for at, kind in enumerate(kinds):
            if kind == SLIDING:
                self.layers[at] = Layer(keys, local or self.layers[at].rotary)

    def scores(self, step: Step, w: Weights) -> Tensor:
        self.step, self.tied = step, self.tied and not _has_own_head(w / "lm_head", self.table(w))
        if self.tied and not self.table(w).find():  # either of the two may be the one that was saved
            self.table(w).offer((w / "lm_head").find())
        table = self.table(w).matrix(self.vocabulary, self.width, role="table")
        head = table if self.tied else (w / "lm_head").matrix(self.vocabulary, self.width, role="table")
        x = self.embed(table, w)
        for at in range(len(self.layers)):
            x = self.layer(x, w.of_layer(at))
        return self.head(step.wanted(x), head, w)

    def table(self, w: Weights) -> Weights:
        return w / "embed_tokens"

    def embed(self, table: Matrix, w: Weights) -> Tensor:
        return table.rows(self.step.ids) * self.embedding_scale

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        x = x + self.attention(self.norm(x, w / "input_layernorm"), w / "self_attn")
        return x + self.mlp(self.norm(x, w / "post_attention_layernorm"), w / "mlp")

    def head(self, x: Tensor, head: Matrix, w: Weights) -> Tensor:
        return capped(head(self.norm(x, w / "norm")), self.logit_cap)

    def norm(self, x: Tensor, w: Weights) -> Tensor:
        offset = 0 if w.in_gguf else self.gain_offset
        return normalized(x, self.epsilon, w.floats(x.shape[-1], change=lambda gain: gain + offset))

    def linear(self, x: Tensor, w: Weights, columns: int) -> Tensor:
        y = w.matrix(columns, x.shape[-1])(x)
        return y + w.floats(columns, part="bias") if w.name in self.biased else y

    def mlp(self, x: Tensor, w: Weights) -> Tensor:
        gate, up = (self.linear(x, w / name, self.mlp_width) for name in MLP[:2])
        return self.linear(self.activation(gate) * up, w / "down_proj", self.width)

    def attention(self, x: Tensor, w: Weights) -> Tensor:
        queries, keys, values = self.project(x, w)
        if self.head_norms:
            queries, keys = self.norm(queries, w / "q_norm"), self.norm(keys, w / "k_norm")
        return self.linear(self.attend(queries, keys, values, w), w / "o_proj", self.width)

    def project(self, x: Tensor, w: Weights) -> list[Tensor]:
        """Queries, keys and values, as [token, head, feature]."""
        counts = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        w.split("qkv_proj", **{name: count * self.head_dim for name, count in counts.items()})
        for name in ATTENTION[:2] if w.in_gguf and self.gguf_interleaves else ():
            for part in ("weight", "bias") if name in self.biased else ("weight",):
                (w / name).offer(_in_halves((w / name).find(part), self.head_dim), part)
        return [self.linear(x, w / name, n * self.head_dim).reshape(-1, n, self.head_dim) for name, n in counts.items()]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, w: Weights, **options: Tensor | None) -> Tensor:
        window, turns = self.layers[w.layer]
        queries, keys = self.step.rotate(queries, turns), self.step.rotate(keys, turns)
        past = self.step.past(self.kv_heads, self.head_dim, window)
        return past.attend(queries, keys, values, self.attention_scale, self.attention_cap, **options)


def _has_own_head(head: Weights, table: Weights) -> bool:
    """Whether a folder holds a head that differs from its embedding. transformers then ignores a wish to tie them."""
    if (first := head.entry()) is None or (second := table.entry()) is None:
        return False
    return first.shape != second.shape or not all(map(np.array_equal, first.chunks(), second.chunks()))


def _in_halves(stored: Stored | None, head_dim: int) -> Stored | None:
    if stored is None or stored.shape[-2] % head_dim:
        return None
    return stored.take(np.arange(stored.shape[-2]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())
