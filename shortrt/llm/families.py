"""The families of models. Each turns the settings of its config.json into an `Architecture`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shortrt.errors import LoadError
from shortrt.llm.architecture import ATTENTION, MLP, Architecture, Layer, Rotary
from shortrt.llm.frequencies import ORIGINAL, rotary
from shortrt.llm.settings import Settings

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
}
# transformers acts on these in a model of any family.
_UNSUPPORTED = ("per_layer_config", "attention_chunk_size", "configuration_files")
_ENCODER = "Its attention goes both ways, as an encoder's does. Export it to ONNX instead."
# Far beyond any trained model. Tables and code of these lengths are made before a weight is looked at.
MOST_LAYERS, _LARGEST_HEAD = 1000, 1024


def _activation(s: Settings, key: str, default: str) -> str:
    if (name := str(s.get(key, default))) not in _ACTIVATIONS:
        raise LoadError(f"{s.origin} has {key} {name!r}, but only {', '.join(_ACTIVATIONS)} are supported.")
    return _ACTIVATIONS[name]


def _rope(s: Settings) -> Settings:
    """transformers 5 gathers in rope_parameters what earlier versions keep at the top and in rope_scaling."""
    own = s.part("rope_scaling") or s.part("rope_parameters")
    return Settings(
        s.only("rope_theta", "partial_rotary_factor", "rope_interleaved") | own | s.only(ORIGINAL), s.origin
    )


def _rotary(rope: Settings, head_dim: int, context: int, partly: bool = False) -> Rotary:
    """Only with `partly` can the family turn less than a whole head."""
    share = rope.number("partial_rotary_factor", 1)
    turned = int(head_dim * share)
    if (share != 1 and not partly) or rope.get("rope_interleaved") or turned % 2 or not 0 < turned <= head_dim:
        raise LoadError(f"{rope.origin} asks for a partial or interleaved rotary embedding, which is not supported.")
    return rotary(rope, turned, context)


def _decoder(s: Settings, partly: bool = False) -> Architecture:
    """What most families have in common."""
    width, kv_heads = s.size("hidden_size", multiple=2), s.size("num_key_value_heads", s.size("num_attention_heads"))
    heads, context = s.size("num_attention_heads", multiple=kv_heads), s.size("max_position_embeddings")
    head_dim = s.size("head_dim", width // heads, multiple=4, most=_LARGEST_HEAD)
    layer = Layer(None, _rotary(_rope(s), head_dim, context, partly))
    return Architecture(
        vocabulary=s.size("vocab_size"),
        width=width,
        mlp_width=s.size("intermediate_size", multiple=2),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        epsilon=0.0 if s.get("rms_norm_eps") == 0 else s.number("rms_norm_eps", 1e-6),
        tied=s.flag("tie_word_embeddings"),
        layers=(layer,) * s.size("num_hidden_layers", most=MOST_LAYERS),
        attention_scale=head_dim**-0.5,
        activation=_activation(s, "hidden_act", "silu"),
    )


def _windowed(
    model: Architecture, s: Settings, window: float | None, slides: Callable[[int], bool], local: Rotary | None = None
) -> Architecture:
    """`slides` tells which layers have the window, unless the settings list them. Those may turn by `local`."""
    count, kinds = len(model.layers), ["full_attention", "sliding_attention"]
    listed = s.get("layer_types", [kinds[slides(at)] for at in range(count)])
    if not isinstance(listed, list) or len(listed) != count or any(kind not in kinds for kind in listed):
        raise s.refusal("layer_types", f"{' or '.join(kinds)} for each layer", listed)
    sliding = Layer(math.ceil(window) if window and window < model.context else None, local or model.layers[0].rotary)
    return replace(model, layers=tuple(sliding if kind == kinds[1] else model.layers[0] for kind in listed))


def _llama(s: Settings) -> Architecture:
    s.assume(max_position_embeddings=2048)
    return replace(_decoder(s), biased=ATTENTION * s.flag("attention_bias") + MLP * s.flag("mlp_bias"))


def _mistral(s: Settings) -> Architecture:
    s.assume(max_position_embeddings=131072, num_key_value_heads=8)
    return _windowed(_decoder(s), s, s.optional("sliding_window", 4096), lambda _: True)


def _qwen2(s: Settings) -> Architecture:
    s.assume(max_position_embeddings=32768, num_key_value_heads=32)
    window = s.optional("sliding_window", 4096) if s.flag("use_sliding_window") else None
    first = 0 if s.get("max_window_layers") == 0 else s.size("max_window_layers", 28)
    return _windowed(replace(_decoder(s), biased=ATTENTION[:3]), s, window, lambda layer: layer >= first)


def _qwen3(s: Settings) -> Architecture:
    s.assume(head_dim=128)
    return replace(_qwen2(s), biased=ATTENTION * s.flag("attention_bias"), head_norms=True)


def _phi3(s: Settings) -> Architecture:
    s.assume(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    s.pop("layer_types", None)  # every layer has the window
    if "long_factor" in (rope := _rope(s)) and rope.get("rope_type", rope.get("type")) == "yarn":
        s["rope_scaling"] = rope | {"rope_type": "longrope"}  # its name in the first checkpoints
    return _windowed(_decoder(s, partly=True), s, s.optional("sliding_window"), lambda _: True)


def _gemma(s: Settings) -> Architecture:
    if s.get("use_bidirectional_attention"):
        raise s.unsupported("use_bidirectional_attention", _ENCODER)
    s.assume(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, tie_word_embeddings=True)
    s.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    s.pop("hidden_act", None)  # which these models' code ignores
    model = _decoder(s)
    return replace(
        model,
        activation=_activation(s, "hidden_activation", "gelu_pytorch_tanh"),
        attention_scale=s.number("query_pre_attn_scalar", 256) ** -0.5,
        biased=ATTENTION * s.flag("attention_bias"),
        embedding_scale=model.width**0.5,
        output_norms=True,
        gain_offset=1.0,
    )


def _gemma2(s: Settings) -> Architecture:
    s.assume(vocab_size=256000, max_position_embeddings=8192)
    scores, logits = s.optional("attn_logit_softcapping", 50), s.optional("final_logit_softcapping", 30)
    model = replace(_gemma(s), attention_cap=scores, logit_cap=logits)
    return _windowed(model, s, s.optional("sliding_window", 4096), lambda layer: layer % 2 == 0)


def _gemma3_text(s: Settings) -> Architecture:
    s.assume(vocab_size=262208, max_position_embeddings=131072)
    both, period = s.part("rope_parameters"), s.size("sliding_window_pattern", 6)
    full = (both.part("full_attention") if both else {"rope_type": "default"}) | s.part("rope_scaling")
    sliding = {"rope_theta": s.number("rope_local_base_freq", 1e4)} | both.part("sliding_attention")
    s["rope_scaling"] = {"rope_theta": s.number("rope_theta", 1e6)} | full
    s.pop(ORIGINAL, None)  # each kind of layer has its own
    model = replace(_gemma(s), head_norms=True, logit_cap=s.optional("final_logit_softcapping"))
    local = _rotary(Settings(sliding, s.origin), model.head_dim, model.context)
    if any(each and each.long_from for each in (local, model.layers[0].rotary)):
        raise LoadError(f"{s.origin} has rope type 'longrope', which is not supported in a Gemma 3.")
    return _windowed(model, s, s.optional("sliding_window", 4096), lambda layer: (layer + 1) % period > 0, local)


def _gemma3(s: Settings) -> Architecture:
    """The head belongs to the outer model, which has its own say on tying and caps no scores."""
    _require_plain_decoder(text := s.part("text_config"))
    return replace(_gemma3_text(text), tied=s.flag("tie_word_embeddings", True), logit_cap=None)


def _gpt2(s: Settings) -> Architecture:
    for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if s.flag(key):
            raise s.unsupported(key)
    names = {
        "hidden_size": ("n_embd", 768),
        "num_attention_heads": ("n_head", 12),
        "num_hidden_layers": ("n_layer", 12),
        "max_position_embeddings": ("n_positions", 1024),
        "vocab_size": ("vocab_size", 50257),
    }
    # Its code reads none of a Llama's other settings, so those that the file may have are left behind.
    sizes = Settings({new: s.get(new) or s.size(old, usual) for new, (old, usual) in names.items()}, s.origin)
    sizes["intermediate_size"] = s.size("n_inner", 4 * sizes.size("hidden_size"))
    model = _decoder(sizes)
    return replace(
        model,
        epsilon=s.number("layer_norm_epsilon", 1e-5),
        tied=s.flag("tie_word_embeddings", True),
        layers=(Layer(None, None),) * len(model.layers),
        attention_scale=model.attention_scale if s.flag("scale_attn_weights", True) else 1.0,
        activation=_activation(s, "activation_function", "gelu_new"),
        biased=ATTENTION + MLP,
        gated=False,
        layer_norms=True,
    )


FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}


def other_family(name: object, origin: str) -> LoadError:
    return LoadError(
        f"{origin} describes a model of the family {name!r}, which is not supported.\n"
        "Choose a Llama, Mistral, Qwen2, Qwen3, Gemma 2, Gemma 3, Phi-3 or GPT-2."
    )


def describe(given: Mapping[str, Any], origin: str = "config.json") -> Architecture:
    """Whatever the program would compute differently from the model's own code is refused."""
    settings = Settings(given, origin)
    if (family := str(settings.get("model_type"))) not in FAMILIES:
        raise other_family(settings.get("model_type"), origin)
    _require_plain_decoder(settings)
    return FAMILIES[family](settings)


def _require_plain_decoder(s: Settings) -> None:
    if "quantization_config" in s:
        raise LoadError(
            f"{s.origin} describes a quantised model.\nChoose its bf16, f16 or f32 original, or a .gguf file."
        )
    s.assume(is_causal=True)
    if not s.flag("is_causal"):
        raise s.unsupported("is_causal", _ENCODER)
    for key in _UNSUPPORTED:
        if s.get(key):
            raise s.unsupported(key)
