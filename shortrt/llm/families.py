"""The families of models. Each turns the settings of its config.json into an `Architecture`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shortrt.errors import LoadError
from shortrt.llm.architecture import ATTENTION, MLP, Architecture, Layer, Rotary
from shortrt.llm.frequencies import rotary
from shortrt.llm.settings import Settings

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _activation(s: Settings, key: str, default: str) -> str:
    if (name := str(s.get(key, default))) not in _ACTIVATIONS:
        raise LoadError(f"{s.origin} has {key} {name!r}, but only {', '.join(_ACTIVATIONS)} are supported.")
    return _ACTIVATIONS[name]


def _rope(s: Settings) -> Settings:
    """transformers 5 gathers in rope_parameters what earlier versions keep at the top and in rope_scaling."""
    return Settings(s | (s.part("rope_scaling") or s.part("rope_parameters")), s.origin)


def _decoder(
    s: Settings, context: int, head_dim: int | None = None, epsilon: float = 1e-6, tied: bool = False, share: float = 1
) -> Architecture:
    """What most families have in common. `share` of each head's features is turned."""
    width, kv_heads = s.size("hidden_size", multiple=2), s.size("num_key_value_heads", s.size("num_attention_heads"))
    heads, rope = s.size("num_attention_heads", multiple=kv_heads), _rope(s)
    head_dim, context = s.size("head_dim", head_dim or width // heads, 4), s.size("max_position_embeddings", context)
    turned = int(head_dim * share)
    if (
        rope.number("partial_rotary_factor", 1) != share
        or rope.get("rope_interleaved")
        or turned % 2
        or not 0 < turned <= head_dim
    ):
        raise LoadError(f"{s.origin} asks for a partial or interleaved rotary embedding, which is not supported.")
    if (count := s.size("num_hidden_layers")) > 1000:
        raise s.refusal("num_hidden_layers", "at most 1,000", count)
    return Architecture(
        vocabulary=s.size("vocab_size"),
        width=width,
        mlp_width=s.size("intermediate_size", multiple=2),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        epsilon=0.0 if s.get("rms_norm_eps") == 0 else s.number("rms_norm_eps", epsilon),
        tied=s.flag("tie_word_embeddings", tied),
        layers=(Layer(None, rotary(rope, turned, context)),) * count,
        attention_scale=head_dim**-0.5,
        biased=ATTENTION * s.flag("attention_bias") + MLP * s.flag("mlp_bias"),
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
    sliding = Layer(int(window) if window else None, local or model.layers[0].rotary)
    return replace(model, layers=tuple(sliding if kind == kinds[1] else model.layers[0] for kind in listed))


def _mistral(s: Settings) -> Architecture:
    return _windowed(_decoder(s, 131072), s, s.optional("sliding_window", 4096), lambda _: True)


def _qwen(s: Settings, head_dim: int | None = None) -> Architecture:
    window = s.optional("sliding_window", 4096) if s.flag("use_sliding_window") else None
    first = 0 if s.get("max_window_layers") == 0 else s.size("max_window_layers", 28)
    return _windowed(_decoder(s, 32768, head_dim), s, window, lambda layer: layer >= first)


def _phi3(s: Settings) -> Architecture:
    s.setdefault("original_max_position_embeddings", 4096)
    model = _decoder(s, 4096, epsilon=1e-5, share=_rope(s).number("partial_rotary_factor", 1))
    return _windowed(replace(model, biased=()), s, s.optional("sliding_window"), lambda _: True)


def _gemma(s: Settings, context: int) -> Architecture:
    if s.get("use_bidirectional_attention"):
        raise LoadError(f"{s.origin} describes an encoder, whose attention goes both ways.\nExport it to ONNX instead.")
    s.pop("hidden_act", None)  # which these models' code ignores
    model = _decoder(s, context, head_dim=256, tied=True)
    return replace(
        model,
        activation=_activation(s, "hidden_activation", "gelu_pytorch_tanh"),
        attention_scale=s.number("query_pre_attn_scalar", 256) ** -0.5,
        embedding_scale=model.width**0.5,
        output_norms=True,
        gain_offset=1.0,
    )


def _gemma2(s: Settings) -> Architecture:
    scores, logits = s.optional("attn_logit_softcapping", 50), s.optional("final_logit_softcapping", 30)
    model = replace(_gemma(s, 8192), attention_cap=scores, logit_cap=logits)
    return _windowed(model, s, s.optional("sliding_window", 4096), lambda layer: layer % 2 == 0)


def _gemma3(s: Settings) -> Architecture:
    both, period = s.part("rope_parameters"), s.size("sliding_window_pattern", 6)
    s["rope_parameters"] = (
        {"rope_theta": s.number("rope_theta", 1e6)} | both.part("full_attention") | s.part("rope_scaling")
    )
    s.pop("rope_scaling", None)
    model = replace(_gemma(s, 131072), head_norms=True, logit_cap=s.optional("final_logit_softcapping"))
    local = rotary(both.part("sliding_attention"), model.head_dim, model.context, s.number("rope_local_base_freq", 1e4))
    return _windowed(model, s, s.optional("sliding_window", 4096), lambda layer: (layer + 1) % period > 0, local)


def _gpt2(s: Settings) -> Architecture:
    if s.flag("scale_attn_by_inverse_layer_idx") or s.flag("add_cross_attention"):
        raise LoadError(f"{s.origin} scales attention by layer, or attends to an encoder. Neither is supported.")
    names = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    s |= {new: s.size(old) for new, old in names.items() if new not in s}
    s.setdefault("intermediate_size", s.size("n_inner", 4 * s.size("hidden_size")))
    model = _decoder(s, s.size("n_positions", 1024), epsilon=s.number("layer_norm_epsilon", 1e-5), tied=True)
    return replace(
        model,
        layers=(Layer(None, None),) * len(model.layers),
        attention_scale=model.attention_scale if s.flag("scale_attn_weights", True) else 1.0,
        activation=_activation(s, "activation_function", "gelu_new"),
        biased=ATTENTION + MLP,
        gated=False,
        layer_norms=True,
    )


FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "llama": lambda s: _decoder(s, 2048),
    "mistral": _mistral,
    "qwen2": lambda s: replace(_qwen(s), biased=ATTENTION[:3]),
    "qwen3": lambda s: replace(_qwen(s, 128), head_norms=True),
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": lambda s: _gemma3(
        Settings({"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4} | s.part("text_config"))
    ),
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
    if "quantization_config" in settings:
        raise LoadError(
            f"{origin} describes a quantised model.\nChoose its bf16, f16 or f32 original, or a .gguf file."
        )
    return FAMILIES[family](settings)
