"""SmolLM3: a Llama in which some layers have no rotary embedding."""

from typing import Any

from shortrt.llm.decoder import Layer
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.models.llama import Llama
from shortrt.llm.settings import Settings


class SmolLM3(Llama):
    model_types = gguf_types = ("smollm3",)
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}
    defaults |= {"tie_word_embeddings": True}

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        count, period = len(self.layers), s.size("no_rope_layer_interval", 4)
        s.update({"no_rope_layers": listed[:count]} if isinstance(listed := s.get("no_rope_layers"), list) else {})
        turns = s.choices("no_rope_layers", [(at + 1) % period > 0 for at in range(count)], 0, 1)
        self.layers = [layer if turns[at] else Layer(None, None) for at, layer in enumerate(self.layers)]
        self.slide(s, s.optional("sliding_window"), lambda layer: s.flag("use_sliding_window") and not turns[layer])

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        return super().gguf_settings(keys) | {"no_rope_layers": keys.get("attention.rope_pattern")}
