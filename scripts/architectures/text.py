"""Architectures for text. Where a usual size has no options, it is the configuration's own, the base model."""

from typing import Any

from architectures.definition import OLDER_FIRST, UNFUSED_ATTENTION, Architecture, Input, Size, from_transformers

_IDS = Input("input_ids", ("batch", "length"), "indices")
_MASK = Input("attention_mask", ("batch", "length"), "mask")
_TOKENS = (_IDS, _MASK)
_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = _LAYER | {"num_key_value_heads": 2, "head_dim": 8}
_POOLED = "last_hidden_state pooler_output"
_TINY_AXES = {"batch": (2, 3, 1), "length": (11, 7, 18)}
_USUAL_AXES = {"batch": (2, 1), "length": (128, 384)}
_LARGE = {"length": 384}


def _tiny(**options: Any) -> Size:
    return Size({"vocab_size": 100} | options, _TINY_AXES)


def _usual(**options: Any) -> Size:
    return Size(options, _USUAL_AXES)


def _decoder(width: int, inner: int, layers: int, heads: int, shared_heads: int, **options: Any) -> Size:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return _usual(**sizes, num_attention_heads=heads, num_key_value_heads=shared_heads, **options)


ARCHITECTURES = [
    from_transformers("bert", "BertModel", _TOKENS, _tiny(**_LAYER), _usual(), _LARGE, _POOLED),
    from_transformers(
        "distilbert", "DistilBertModel", _TOKENS, _tiny(dim=32, n_layers=2, n_heads=4, hidden_dim=48), _usual(), _LARGE
    ),
    from_transformers("roberta", "RobertaModel", _TOKENS, _tiny(**_LAYER), _usual(), _LARGE, _POOLED),
    from_transformers("mpnet", "MPNetModel", _TOKENS, _tiny(**_LAYER), _usual(), _LARGE),
    from_transformers(
        "gpt2",
        "GPT2LMHeadModel",
        _TOKENS,
        _tiny(n_embd=32, n_layer=2, n_head=4, n_positions=64),
        _usual(),
        _LARGE,
        "logits",
    ),
    from_transformers(
        "llama",
        "LlamaForCausalLM",
        _TOKENS,
        _tiny(**_DECODER),
        _decoder(576, 1536, 30, 9, 3, vocab_size=49152, tie_word_embeddings=True),
        _LARGE,
        "logits",
    ),
    from_transformers(
        "qwen3",
        "Qwen3ForCausalLM",
        _TOKENS,
        _tiny(**_DECODER),
        _decoder(1024, 3072, 28, 16, 8, tie_word_embeddings=True),
        _LARGE,
        "logits",
    ),
    from_transformers(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        _TOKENS,
        _tiny(**_LAYER),
        _usual(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12),
        _LARGE,
        "logits",
    ),
    from_transformers(
        "t5_encoder",
        "T5EncoderModel",
        _TOKENS,
        _tiny(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, **UNFUSED_ATTENTION),
        _usual(**UNFUSED_ATTENTION),
        _LARGE,
    ),
    from_transformers(
        "clip_text",
        "CLIPTextModel",
        _TOKENS,
        _tiny(**_LAYER),
        Size({}, {"batch": (2, 8), "length": (77, 32)}),
        {"batch": 16},
    ),
    Architecture(
        "encoder_layer",
        "text:EncoderLayers",
        (Input("x", ("batch", "length", "width")), _MASK),
        Size({"width": 32, "heads": 4, "layers": 1}, _TINY_AXES | {"width": (32,)}),
        Size({"width": 512, "heads": 8, "layers": 6}, _USUAL_AXES | {"width": (512,)}),
        _LARGE,
    ),
    Architecture(
        "lstm",
        "text:StackedLstm",
        (_IDS,),
        Size({"vocabulary": 100, "width": 24, "layers": 2}, _TINY_AXES),
        _usual(vocabulary=10000, width=650, layers=2),
        {"batch": 16},
        OLDER_FIRST,
    ),
    Architecture(
        "text_cnn",
        "text:TextCnn",
        (_IDS,),
        Size({"vocabulary": 100, "width": 24}, _TINY_AXES),
        _usual(vocabulary=30000, width=300),
        {"batch": 32},
    ),
    Architecture(
        "local_attention",
        "text:LocalAttention",
        (_IDS,),
        Size({"vocabulary": 100, "width": 32, "heads": 4, "layers": 1, "reach": 3}, _TINY_AXES),
        Size(
            {"vocabulary": 8000, "width": 384, "heads": 6, "layers": 4, "reach": 64},
            {"batch": (1, 2), "length": (1024, 300)},
        ),
        {"length": 4096},
        OLDER_FIRST,
    ),
    Architecture(
        "decoder_step",
        "text:DecoderStep",
        (
            Input("token", ("batch", 1), "indices"),
            Input("past_mask", ("batch", "past"), "mask"),
            Input("cache", ("batch", "heads", "past", "head"), copies="caches"),
        ),
        Size(
            {"vocabulary": 100, "width": 32, "inner": 48, "heads": 4, "shared_heads": 2, "layers": 2},
            {"batch": (1, 2, 3), "past": (11, 7, 18), "heads": (2,), "head": (8,), "caches": (4,)},
        ),
        Size(
            {"vocabulary": 16000, "width": 512, "inner": 1408, "heads": 8, "shared_heads": 4, "layers": 8},
            {"batch": (1, 2), "past": (255, 40), "heads": (4,), "head": (64,), "caches": (16,)},
        ),
        {"batch": 4, "past": 1023},
        OLDER_FIRST,
    ),
]
