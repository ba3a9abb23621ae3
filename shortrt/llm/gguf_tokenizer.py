"""The tokenizer in a GGUF file's metadata, as one of the `tokenizers` library."""

from collections.abc import Mapping
from typing import Any

from shortrt.errors import LoadError, require

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_ENDINGS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")

_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: int) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# How text is cut before bytes are merged: a pattern, and whether GPT-2's own follows it.
_SPLITS: dict[str, tuple[str | None, bool]] = {
    **dict.fromkeys(("gpt-2", "phi-2"), (None, True)),
    **dict.fromkeys(("smollm", "starcoder"), (r"\p{N}", True)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx"), (_words(3), False)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(1), False)),
    **dict.fromkeys(("tekken", "pixtral"), (_cased_words(1), False)),
    "gpt-4o": (_cased_words(3, f"{_SUFFIX}?"), False),
}
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "tekken", "pixtral")  # which also begin a text with a token


def text_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The chat template, the special tokens that it may name, and the ids that end a text."""
    tokens, ids = metadata.get("tokenizer.ggml.tokens", []), _special_ids(metadata)
    kinds = metadata.get("tokenizer.ggml.token_type", [])
    endings = [
        at for at, pair in enumerate(zip(tokens, kinds, strict=False)) if pair[0] in _ENDINGS and pair[1] == _CONTROL
    ]
    return {f"{name}_token": tokens[at] for name, at in ids.items() if at < len(tokens)} | {
        "eos_token_id": sorted({*endings, *(at for name, at in ids.items() if name in ("eos", "eot", "eom"))}),
        "chat_template": metadata.get("tokenizer.chat_template"),
    }


def _special_ids(metadata: Mapping[str, Any]) -> dict[str, int]:
    keys = {name: f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom", "unknown")}
    return {name: metadata[key] for name, key in keys.items() if key in metadata}


def tokenizer_json(metadata: Mapping[str, Any], origin: str) -> str:
    library, own = require("tokenizers", "llm"), {key.removeprefix("tokenizer.ggml."): v for key, v in metadata.items()}
    model, split, tokens = own.get("model"), own.get("pre", "gpt-2"), own.get("tokens", [])
    vocabulary, kinds = {token: at for at, token in reversed(list(enumerate(tokens)))}, own.get("token_type", [])
    if model == "llama" and tokens:
        tokenizer, begins = (
            _pieces(library, vocabulary, own.get("scores", [0] * len(tokens)), own.get("add_space_prefix", True)),
            True,
        )
    elif model == "gpt2" and split in _SPLITS and "merges" in own:
        tokenizer, begins = _bytes(library, vocabulary, own["merges"], split), split in _WHOLE_WORDS_FIRST
    else:
        raise LoadError(
            f"{origin} has a tokenizer of the kind {model!r} ({split!r}), which is not supported.\n"
            "Give the prompt as token ids."
        )
    added = [
        (token, kind) for token, kind in zip(tokens, kinds, strict=False) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    tokenizer.add_tokens(
        [library.AddedToken(token, special=kind != _USER_DEFINED, normalized=False) for token, kind in added]
    )
    if own.get("add_bos_token", begins) and (first := own.get("bos_token_id")) is not None:
        start = [{"id": "start", "ids": [first], "tokens": [tokens[first]]}]
        tokenizer.post_processor = library.processors.TemplateProcessing("start $A", special_tokens=start)
    return str(tokenizer.to_str())


def _bytes(library: Any, vocabulary: dict[str, int], merges: list[str], split: str) -> Any:
    pairs, (pattern, then_gpt2), steps = (
        [tuple(each.split(" ")) for each in merges],
        _SPLITS[split],
        library.pre_tokenizers,
    )
    tokenizer = library.Tokenizer(library.models.BPE(vocabulary, pairs, ignore_merges=split in _WHOLE_WORDS_FIRST))
    first = [steps.Split(library.Regex(pattern), "isolated")] if pattern else []
    tokenizer.pre_tokenizer = steps.Sequence([*first, steps.ByteLevel(add_prefix_space=False, use_regex=then_gpt2)])
    tokenizer.normalizer = library.normalizers.NFC() if "qwen" in split else None
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


def _pieces(library: Any, vocabulary: dict[str, int], scores: list[float], prefixed: bool) -> Any:
    """SentencePiece merges the neighbours whose union scores best, which a list of all such pairs by score does too."""
    best_first = sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
    cuts = ((token[:at], token[at:]) for token in best_first for at in range(1, len(token)))
    pairs = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    unknown, steps, back = "<unk>" if "<unk>" in vocabulary else None, library.normalizers, library.decoders
    tokenizer = library.Tokenizer(library.models.BPE(vocabulary, pairs, unk_token=unknown, byte_fallback=True))
    tokenizer.normalizer = steps.Sequence([*[steps.Prepend("▁")] * prefixed, steps.Replace(" ", "▁")])
    tokenizer.decoder = back.Sequence(
        [back.Replace("▁", " "), back.ByteFallback(), back.Fuse(), *[back.Strip(" ", 1, 0)] * prefixed]
    )
    return tokenizer
