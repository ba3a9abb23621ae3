"""Llama, and all that share its code, such as SmolLM2."""

from shortrt.llm.decoder import ATTENTION, MLP, Decoder
from shortrt.llm.settings import Settings


class Llama(Decoder):
    model_types = gguf_types = ("llama",)
    defaults = {"max_position_embeddings": 2048}
    gguf_interleaves = True

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.biased = ATTENTION * s.flag("attention_bias") + MLP * s.flag("mlp_bias")
