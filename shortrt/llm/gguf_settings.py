"""A GGUF file's metadata as the settings of a config.json."""

from collections.abc import Mapping
from typing import Any

from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.llm.families import other_family

_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "gpt2")} | {"gemma3": "gemma3_text"}
_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
_FACTORS = {"rope_freqs": "divisors", "rope_factors_short": "short_factor", "rope_factors_long": "long_factor"}
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # by their layers: these alone scale queries by the model's width


def settings_of(metadata: Mapping[str, Any], entries: Mapping[str, Entry], origin: str) -> dict[str, Any]:
    if (family := metadata.get("general.architecture")) not in _FAMILIES:
        raise other_family(family, origin)
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    if own.get("expert_count"):
        raise other_family(f"{family} with experts", origin)
    if metadata.get("split.count", 1) > 1:
        raise LoadError(f"{origin} is one part of a split model.\nJoin the parts with llama-gguf-split --merge.")
    settings = {new: own[old] or None for old, new in _KEYS.items() if old in own}
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if type(width) is not int or type(heads) is not int or "token_embd.weight" not in entries:
        raise LoadError(f"{origin} lacks the sizes or the embedding of a language model.\nDownload it again.")
    head_dim: Any = settings.setdefault("head_dim", width // heads)
    rope = {new: own[key] for old, new in _SCALING.items() if (key := f"rope.scaling.{old}") in own}
    rope |= {new: entries[key].array().tolist() for old, new in _FACTORS.items() if (key := f"{old}.weight") in entries}
    if "long_factor" in rope:
        rope |= {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor")}
    elif rope.get("rope_type", "none") == "none":
        rope["rope_type"] = "linear" if "factor" in rope and "rope_type" not in rope else "default"
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        settings["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    elif family == "gemma3" and not settings.get("sliding_window"):
        pattern = 1  # every layer attends to all
    return settings | {
        "model_type": _FAMILIES[family],
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
        "rope_scaling": rope,
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "sliding_window_pattern": pattern if isinstance(pattern, int) else None,
        "query_pre_attn_scalar": width // heads if own.get("block_count") == _LARGEST_GEMMAS.get(family) else head_dim,
        "use_bidirectional_attention": own.get("attention.causal") is False,
    }
