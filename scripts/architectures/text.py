"""Architectures for text. Where a realistic size has no options, it is the configuration's own, the base model."""

from typing import Any

from architectures.definition import UNFUSED_ATTENTION, Input, Size, from_torch, from_transformers

_IDS = Input("input_ids", ("batch", "length"), "tokens")
_MASK = Input("attention_mask", ("batch", "length"), "mask")
_TOKENS = (_IDS, _MASK)
_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = _LAYER | {"num_key_value_heads": 2, "head_dim": 8}
_POOLED = "last_hidden_state pooler_output"
_SMALL_AXES = {"batch": (2, 3, 1), "length": (11, 7, 18)}
_REALISTIC_AXES = {"batch": (2, 1), "length": (128, 384)}


def _small(**options: Any) -> Size:
    return Size({"vocab_size": 100} | options, _SMALL_AXES)


def _realistic(**options: Any) -> Size:
    return Size(options, _REALISTIC_AXES)


def _decoder(width: int, inner: int, layers: int, heads: int, shared_heads: int, **options: Any) -> Size:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return _realistic(**sizes, num_attention_heads=heads, num_key_value_heads=shared_heads, **options)


ARCHITECTURES = [
    from_transformers("bert", "BertModel", _TOKENS, _small(**_LAYER), _realistic(), _POOLED),
    from_transformers(
        "distilbert", "DistilBertModel", _TOKENS, _small(dim=32, n_layers=2, n_heads=4, hidden_dim=48), _realistic()
    ),
    from_transformers("roberta", "RobertaModel", _TOKENS, _small(**_LAYER), _realistic(), _POOLED),
    from_transformers("mpnet", "MPNetModel", _TOKENS, _small(**_LAYER), _realistic()),
    from_transformers(
        "gpt2",
        "GPT2LMHeadModel",
        _TOKENS,
        _small(n_embd=32, n_layer=2, n_head=4, n_positions=64),
        _realistic(),
        "logits",
    ),
    from_transformers(
        "llama",
        "LlamaForCausalLM",
        _TOKENS,
        _small(**_DECODER),
        _decoder(576, 1536, 30, 9, 3, vocab_size=49152, tie_word_embeddings=True),
        "logits",
    ),
    from_transformers(
        "qwen3",
        "Qwen3ForCausalLM",
        _TOKENS,
        _small(**_DECODER),
        _decoder(1024, 3072, 28, 16, 8, tie_word_embeddings=True),
        "logits",
    ),
    from_transformers(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        _TOKENS,
        _small(**_LAYER),
        _realistic(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12),
        "logits",
    ),
    from_transformers(
        "t5_encoder",
        "T5EncoderModel",
        _TOKENS,
        _small(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, **UNFUSED_ATTENTION),
        _realistic(**UNFUSED_ATTENTION),
    ),
    from_transformers(
        "clip_text", "CLIPTextModel", _TOKENS, _small(**_LAYER), Size({}, {"batch": (2, 8), "length": (77, 32)})
    ),
    from_torch(
        "encoder_layer",
        "EncoderLayers",
        (Input("x", ("batch", "length", "width")), _MASK),
        Size({"width": 32, "heads": 4, "layers": 1}, _SMALL_AXES | {"width": (32,)}),
        Size({"width": 512, "heads": 8, "layers": 6}, _REALISTIC_AXES | {"width": (512,)}),
    ),
    from_torch(
        "lstm",
        "StackedLstm",
        (_IDS,),
        Size({"vocabulary": 100, "width": 24, "layers": 2}, _SMALL_AXES),
        _realistic(vocabulary=10000, width=650, layers=2),
    ),
    from_torch(
        "text_cnn",
        "TextCnn",
        (_IDS,),
        Size({"vocabulary": 100, "width": 24}, _SMALL_AXES),
        _realistic(vocabulary=30000, width=300),
    ),
]
