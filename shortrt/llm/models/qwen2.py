"""Qwen2, and Qwen3, which normalises its queries and keys."""

from collections.abc import Sequence

from shortrt.llm.decoder import ATTENTION, Decoder
from shortrt.llm.settings import Settings


class Qwen2(Decoder):
    model_types = gguf_types = ("qwen2",)
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    biased: Sequence[str] = ATTENTION[:3]

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        window = s.optional("sliding_window", 4096) if s.flag("use_sliding_window") else None
        first = 0 if s.get("max_window_layers") == 0 else s.size("max_window_layers", 28)
        self.slide(s, window, lambda layer: layer >= first)


class Qwen3(Qwen2):
    model_types = gguf_types = ("qwen3",)
    defaults = Qwen2.defaults | {"head_dim": 128}
    head_norms = True

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.biased = ATTENTION * s.flag("attention_bias")
