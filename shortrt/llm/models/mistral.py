"""Mistral, and Ministral 3, whose queries grow with their position."""

from typing import Any

from shortrt.llm.decoder import Decoder
from shortrt.llm.frequencies import ORIGINAL, rope_settings
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor
from shortrt.llm.weights import Weights


class Mistral(Decoder):
    model_types = ("mistral",)
    wrappers = {"mistral3": True}
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    gguf_interleaves = True

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.slide(s, s.optional("sliding_window"), lambda _: True)


class Ministral3(Mistral):
    model_types, gguf_types = ("ministral3",), ("mistral3",)
    defaults = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}

    def __init__(self, s: Settings) -> None:
        s.pop("layer_types", None)  # every layer has the window
        if not s.only("rope_parameters", "rope_scaling"):
            usual = {"type": "yarn", "factor": 16, ORIGINAL: 16384, "mscale": 1, "mscale_all_dim": 1}
            s["rope_parameters"] = usual | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1}
        super().__init__(s)
        rope = rope_settings(s)
        self._growth = rope.number("llama_4_scaling_beta") if rope.get("llama_4_scaling_beta") else 0
        self._period = rope.number(ORIGINAL, self.context)

    @classmethod
    def gguf_settings(cls, keys: GgufKeys) -> dict[str, Any]:
        settings, slope = keys.common(), keys.get("rope.scaling.yarn_log_multiplier")
        settings["rope_scaling"] |= {"mscale": 1, "mscale_all_dim": slope}
        settings["rope_scaling"]["llama_4_scaling_beta"] = keys.get("attention.temperature_scale")
        return settings

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, w: Weights, **options: Tensor | None) -> Tensor:
        if self._growth:
            periods = (self.step.places() / self._period).apply("Floor")
            queries = queries * ((periods + 1).apply("Log") * self._growth + 1).reshape(-1, 1, 1)
        return super().attend(queries, keys, values, w, **options)
