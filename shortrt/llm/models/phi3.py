"""Phi-3, whose checkpoints join the weights of products that read the same rows."""

from shortrt.llm.decoder import Decoder
from shortrt.llm.frequencies import ORIGINAL, rope_settings
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor
from shortrt.llm.weights import Weights


class Phi3(Decoder):
    model_types = gguf_types = ("phi3",)
    defaults = {"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5}
    gguf_names = Decoder.gguf_names | {"mlp.gate_up_proj": "ffn_up"}
    turns_partly = True

    def __init__(self, s: Settings) -> None:
        s.pop("layer_types", None)  # every layer has the window
        if "long_factor" in (rope := rope_settings(s)) and rope.get("rope_type", rope.get("type")) == "yarn":
            s["rope_scaling"] = rope | {"rope_type": "longrope"}  # its name in the first checkpoints
        super().__init__(s)
        self.slide(s, s.optional("sliding_window"), lambda _: True)

    def mlp(self, x: Tensor, w: Weights) -> Tensor:
        w.split("gate_up_proj", gate_proj=self.mlp_width, up_proj=self.mlp_width)
        return super().mlp(x, w)
