"""A GGUF file's metadata as the settings of a config.json."""

from collections.abc import Mapping
from typing import Any

from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.llm.families import MOST_LAYERS, other_family
from shortrt.llm.frequencies import ORIGINAL
from shortrt.llm.settings import Settings

_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "gpt2")} | {"gemma3": "gemma3_text"}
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
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}
# A key that is read nowhere is refused, since llama.cpp keeps gaining new ones. These change no score.
_HARMLESS = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout", "use_parallel_residual")
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # by their layers: these alone scale queries by the model's width
_PERIODS = {"gemma2": 2, "gemma3": 6}  # the last layer of each period attends to all


class _Keys(Settings):
    """The keys of a file's own family, which remember whether they were looked at."""

    def __init__(self, given: Mapping[str, Any], origin: str) -> None:
        super().__init__(given, origin)
        self.unread = set(given) - set(_HARMLESS)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        value = super().get(key, default)
        # A size may be given once for each layer.
        is_repeated = key.endswith(("_length", "_count", "_count_kv")) and isinstance(value, list) and value
        return value[0] if is_repeated and value.count(value[0]) == len(value) else value


def settings_of(metadata: Mapping[str, Any], entries: dict[str, Entry], origin: str) -> dict[str, Any]:
    """The tensors that are settings of the rotary embedding are taken out of `entries`."""
    if (family := str(metadata.get("general.architecture"))) not in _FAMILIES:
        raise other_family(metadata.get("general.architecture"), origin)
    prefix = f"{family}."
    own = _Keys({key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}, origin)
    if own.get("expert_count"):
        raise other_family(f"{family} with experts", origin)
    if metadata.get("split.count", 1) not in (0, 1):
        raise LoadError(f"{origin} is one part of a split model.\nJoin the parts with llama-gguf-split --merge.")
    if rotated := [key for key in metadata if ".hadamard." in key]:
        raise Settings(metadata, origin).unsupported(rotated[0])
    if "token_embd.weight" not in entries or len(entries["token_embd.weight"].shape) != 2:
        raise LoadError(f"{origin} lacks the embedding of a language model.\nDownload it again.")

    settings = _sizes(own)
    settings |= {new: own.get(old) for old, new in _KEYS.items() if old in own}
    settings |= {new: own.get(old) or None for old, new in _OFF_AT_ZERO.items() if old in own}
    rope = _rope(own, entries, family, settings["head_dim"])
    settings |= {
        "model_type": _FAMILIES[family],
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
        "rope_scaling": rope,
        ORIGINAL: rope[ORIGINAL],
    }
    if family in _PERIODS:
        settings |= _gemma(own, family, settings)
    if unknown := sorted(key for key in own.unread if own[key]):
        raise Settings(metadata, origin).unsupported(prefix + unknown[0])
    return settings


def _sizes(own: Settings) -> dict[str, Any]:
    width, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_dim, mlp_width = own.size("attention.key_length", width // heads), own.size("feed_forward_length")
    for key in ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"):
        if own.get(key, head_dim) != head_dim:
            raise own.unsupported(key, f"Keys and values must have one length in all layers, here {head_dim}.")
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "n_inner": mlp_width,
        "num_hidden_layers": own.size("block_count"),
        "max_position_embeddings": own.size("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
    }


def _rope(own: Settings, entries: dict[str, Entry], family: str, head_dim: int) -> dict[str, Any]:
    """Unlike a config.json, a file may have a factor, a gain and a tensor of divisors at once, and all apply."""
    kind, older = own.get("rope.scaling.type", "linear"), own.get("rope.scale_linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise own.unsupported("rope.scaling.type")
    factor, turned = own.get("rope.scaling.factor", older), own.size("rope.dimension_count", head_dim)
    rope = {new: own.get(f"rope.scaling.{old}") for old, new in _YARN.items()} | {
        "rope_type": "yarn" if kind == "yarn" else "linear",
        "rope_theta": own.number("rope.freq_base", 10000),
        "factor": factor if factor and kind != "none" else 1,
        "gain": own.number("rope.scaling.attn_factor", 1),
        # A hair more, so that the product with the head's size is never rounded down.
        "partial_rotary_factor": 1 if turned == head_dim else (turned + 1e-6) / head_dim,
        ORIGINAL: own.get("rope.scaling.original_context_length") or own.size("context_length"),
    }

    def taken(name: str) -> Any:
        entry = entries.pop(f"{name}.weight", None)
        if entry and entry.shape != (turned // 2,):
            raise own.refusal(entry.name, f"of the shape {[turned // 2]}", list(entry.shape))
        return entry and entry.array().astype(float).tolist()

    has_two_sets = family == "phi3" or (family == "llama" and kind == "longrope")
    if has_two_sets and "rope_factors_long.weight" in entries:
        if kind == "yarn" or rope["factor"] != 1:
            raise LoadError(f"{own.origin} has rope.scaling.factor beside rope_factors_long, which is not supported.")
        factors = {"short_factor": taken("rope_factors_short"), "long_factor": taken("rope_factors_long")}
        return rope | factors | {"rope_type": "longrope", "attention_factor": 1}
    return rope | {"divisors": taken("rope_freqs") if family == "llama" else None}


def _gemma(own: Settings, family: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    count, rope = settings["num_hidden_layers"], settings["rope_scaling"]
    is_largest = count == _LARGEST_GEMMAS[family]
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_largest else settings["head_dim"]
    local = own.number("rope.freq_base_swa", 10000 if family == "gemma3" else rope["rope_theta"])
    if family == "gemma2" and local != rope["rope_theta"]:
        raise own.unsupported("rope.freq_base_swa")
    if own.get("rope.dimension_count_swa", settings["head_dim"]) != settings["head_dim"]:
        raise own.unsupported("rope.dimension_count_swa")
    slides = own.get("attention.sliding_window_pattern", _PERIODS[family])
    if family == "gemma3" and not settings.get("sliding_window"):
        slides = 1
    if not isinstance(slides, list):  # a period of 0 never ends
        period = slides if type(slides) is int else own.size("attention.sliding_window_pattern")
        slides = [not period or (at + 1) % period for at in range(own.size("block_count", most=MOST_LAYERS))]
    return {
        "query_pre_attn_scalar": scalar,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_parameters": {"sliding_attention": {"rope_theta": local, "gain": rope["gain"]}},
    }
