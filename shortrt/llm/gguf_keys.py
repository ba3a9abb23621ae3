"""A GGUF file's metadata as the settings of a config.json."""

from collections.abc import Mapping
from typing import Any

from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.llm.frequencies import ORIGINAL
from shortrt.llm.settings import MOST_LAYERS, Settings

_KEYS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.causal": "is_causal",
}
_OFF_AT_ZERO = {
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
# A key that is read nowhere is refused, since llama.cpp keeps gaining new ones. These change no score.
_HARMLESS = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout", "use_parallel_residual")


class GgufKeys(Settings):
    """The keys of a file's own family, which remember whether they were looked at."""

    def __init__(self, metadata: Mapping[str, Any], entries: dict[str, Entry], origin: str) -> None:
        self._prefix = prefix = f"{metadata['general.architecture']}."
        super().__init__({key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}, origin)
        self._metadata, self.entries, self._unread = metadata, entries, set(self) - set(_HARMLESS)
        if rotated := [key for key in metadata if ".hadamard." in key]:
            raise Settings(metadata, origin).unsupported(rotated[0])
        if "token_embd.weight" not in entries or len(entries["token_embd.weight"].shape) != 2:
            raise LoadError(f"{origin} lacks the embedding of a language model.\nDownload it again.")

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        value = super().get(key, default)
        # A size may be given once for each layer.
        is_repeated = key.endswith(("_length", "_count", "_count_kv")) and isinstance(value, list) and value
        return value[0] if is_repeated and value.count(value[0]) == len(value) else value

    def require_all_read(self) -> None:
        if unknown := sorted(key for key in self._unread if self[key]):
            raise Settings(self._metadata, self.origin).unsupported(self._prefix + unknown[0])

    def by_layer(self, key: str) -> list[Any]:
        count, value = self.size("block_count", most=MOST_LAYERS), self.get(key)
        if isinstance(value, list) and len(value) != count:
            raise self.refusal(key, f"a list of {count} values", value)
        return value if isinstance(value, list) else [value] * count

    def layer_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, the last layer of each period attends to all. A period of 0 never ends."""
        key = "attention.sliding_window_pattern"
        if isinstance(given := self.get(key, period), list):
            slides = self.by_layer(key)
        else:
            period = given if type(given) is int else self.size(key)
            slides = [not period or (at + 1) % period for at in range(self.size("block_count", most=MOST_LAYERS))]
        return ["sliding_attention" if each else "full_attention" for each in slides]

    def common(self) -> dict[str, Any]:
        """What every family has."""
        width, heads = self.size("embedding_length"), self.size("attention.head_count")
        head_dim = self.size("attention.key_length", width // heads)
        for key in ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"):
            if self.get(key, head_dim) != head_dim:
                raise self.unsupported(key, f"Keys and values must have one length in all layers, here {head_dim}.")
        rope = self._rope(head_dim)
        return {
            "hidden_size": width,
            "intermediate_size": self.size("feed_forward_length"),
            "num_hidden_layers": self.size("block_count"),
            "max_position_embeddings": self.size("context_length"),
            "num_attention_heads": heads,
            "num_key_value_heads": self.size("attention.head_count_kv", heads),
            "head_dim": head_dim,
            **{new: self.get(old) for old, new in _KEYS.items() if old in self},
            **{new: self.get(old) or None for old, new in _OFF_AT_ZERO.items() if old in self},
            "vocab_size": self.entries["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self.entries,
            "attention_bias": any(name.endswith(".attn_output.bias") for name in self.entries),
            "mlp_bias": "blk.0.ffn_down.bias" in self.entries,
            "rope_scaling": rope,
            ORIGINAL: rope[ORIGINAL],
        }

    def experts(self) -> dict[str, Any]:
        return {
            "num_local_experts": self.size("expert_count"),
            "num_experts_per_tok": self.size("expert_used_count"),
            "moe_intermediate_size": self.size("expert_feed_forward_length", self.get("feed_forward_length")),
        }

    def _rope(self, head_dim: int) -> dict[str, Any]:
        """Unlike a config.json, a file may have a factor, a gain and a tensor of divisors at once, and all apply."""
        kind, older = self.get("rope.scaling.type", "linear"), self.get("rope.scale_linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise self.unsupported("rope.scaling.type")
        factor, turned = self.get("rope.scaling.factor", older), self.size("rope.dimension_count", head_dim)
        rope = {new: self.get(f"rope.scaling.{old}") for old, new in _YARN.items()} | {
            "rope_type": "yarn" if kind == "yarn" else "linear",
            "rope_theta": self.number("rope.freq_base", 10000),
            "factor": factor if factor and kind != "none" else 1,
            "gain": self.number("rope.scaling.attn_factor", 1),
            # A hair more, so that the product with the head's size is never rounded down.
            "partial_rotary_factor": 1 if turned == head_dim else (turned + 1e-6) / head_dim,
            ORIGINAL: self.get("rope.scaling.original_context_length") or self.size("context_length"),
        }

        def taken(name: str) -> Any:
            entry = self.entries.pop(f"{name}.weight", None)
            if entry and entry.shape != (turned // 2,):
                raise self.refusal(entry.name, f"of the shape {[turned // 2]}", list(entry.shape))
            return entry and entry.array().astype(float).tolist()

        if (self._prefix == "phi3." or kind == "longrope") and "rope_factors_long.weight" in self.entries:
            if kind == "yarn" or rope["factor"] != 1:
                raise LoadError(
                    f"{self.origin} has rope.scaling.factor beside rope_factors_long, which is not supported."
                )
            factors = {"short_factor": taken("rope_factors_short"), "long_factor": taken("rope_factors_long")}
            return rope | factors | {"rope_type": "longrope", "attention_factor": 1}
        return rope | {"divisors": taken("rope_freqs")}
