"""A folder's tokenizer and end tokens, as transformers' AutoTokenizer and `generate` read them.

transformers takes tokenizer.json as it is only for a tokenizer of no particular class. For the others it keeps the
vocabulary and the merges, and the class and tokenizer_config.json decide how text is cut and which tokens are added.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from shortrt.errors import Error, LoadError, require
from shortrt.llm.hub import read_json
from shortrt.llm.settings import Settings
from shortrt.llm.splitting import MARKS, cased_words, words
from shortrt.llm.text import Endings, Text, Vocabulary

_END = "<|endoftext|>"
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_FILLING = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_FILLING["fill_token"] = "<FILL_ME>"
_QWENS = {"Qwen2": words(1), "Qwen3_5": words(1, MARKS)}  # and how each cuts text
# Each class's special tokens, where the files name no others.
_CLASSES = {
    "Llama": _LLAMA,
    "CodeLlama": _LLAMA | _FILLING,
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
    "GPTNeoX": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END) | {"pad_token": "<|padding|>"},
    **dict.fromkeys(_QWENS, dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)),
}
_OF_BYTES = ("GPT2", "GPTNeoX", *_QWENS)
_PLAIN = ("PreTrained", "TokenizersBackend")
_FAMILIES = {"gemma2": "Gemma", "gemma3": "Gemma", "gemma3_text": "Gemma", "gpt2": "GPT2", "qwen3": "Qwen2"}
_FAMILIES |= {"qwen3_moe": "Qwen2"} | dict.fromkeys(("qwen3_5_text", "qwen4", "qwen4_text"), "Qwen3_5")
# The families in which the files have no say.
_OVERRULING = dict.fromkeys(("granite", "ministral3", "mistral", "mistral3", "mixtral", "olmo3", "phi3"), "")
_OVERRULING |= {"qwen2": "Qwen2", "qwen3_5": "Qwen3_5"}
_ORDER = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")] + list(_FILLING)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def folder_text(folder: Path) -> Text:
    config = read_json(folder / "config.json")
    if (file := folder / "generation_config.json").exists():
        generation = Settings(read_json(file), file.name)
    else:
        generation = Settings(Settings(config).part("text_config") | Settings(config))
    return Text(partial(_vocabulary, folder, config), Endings.of(generation), (folder / "tokenizer.json").exists())


def _vocabulary(folder: Path, config: Mapping[str, Any]) -> Vocabulary:
    library, saved = require("tokenizers", "llm"), read_json(folder / "tokenizer.json")
    settings = Settings(read_json(folder / "tokenizer_config.json", optional=True), "tokenizer_config.json")
    try:
        kind = _class_of(settings, config, saved)
        _require_supported(settings, kind, saved)
        added = _added_tokens(folder, settings, saved)
        settings.assume(**_CLASSES.get(kind, {}))
        if kind in _CLASSES:
            tokenizer = _rebuilt(library, kind, settings, saved)
        else:
            tokenizer = library.Tokenizer.from_str(json.dumps(saved))
        special = _add_tokens(library, tokenizer, added, settings)
        if kind == "Qwen2":  # which has these special, whatever the files say
            tokenizer.add_special_tokens([library.AddedToken(each, special=True) for each in special.values()])
        tokenizer.encode_special_tokens = settings.flag("split_special_tokens")
        file = folder / "chat_template.jinja"
        template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if (file := folder / "additional_chat_templates/tool_use.jinja").exists():
            template = {"default": template, "tool_use": file.read_text("utf-8")}
    except Error:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"Cannot read the tokenizer in {folder}: {error}.\nDownload it again.") from None
    return Vocabulary(tokenizer, template, special)


def _class_of(settings: Settings, config: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    """The name of the class, less "Tokenizer". It is empty where tokenizer.json stands as it is."""
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    family = config["model_type"]
    kind = declared.removesuffix("Fast").removesuffix("Tokenizer") if declared else _FAMILIES.get(family, "")
    kind = _OVERRULING.get(family, kind)
    if kind in _CLASSES:
        # A class that would misread the vocabulary is a slip of the model's author, as in DeepSeek's Llamas.
        of_bytes = '"ByteLevel"' in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")])
        return kind if "merges" in saved["model"] and of_bytes == (kind in _OF_BYTES) else ""
    return "" if kind in _PLAIN else kind


def _require_supported(settings: Settings, kind: str, saved: Mapping[str, Any]) -> None:
    keys = ["sanitize_control_tokens", "fast_tokenizer_files"]
    if kind and kind not in _CLASSES:
        keys += ["add_prefix_space", "do_lower_case"]
    if json.dumps(cased_words(1)) not in json.dumps(saved.get("pre_tokenizer")):
        keys += ["fix_mistral_regex"]
    for key in keys:
        if settings.get(key):
            raise settings.unsupported(key, "Remove it, if tokenizer.json is right as it stands.")


def _added_tokens(folder: Path, settings: Settings, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """In the order of their ids. Older folders keep them in three files, whose special tokens go into `settings`."""
    if "added_tokens_decoder" in settings:
        by_id = {int(at): token for at, token in settings["added_tokens_decoder"].items()}
    else:
        settings.update(read_json(folder / "special_tokens_map.json", optional=True))
        named = set(map(_content, [*_named(settings).values(), *_unnamed(settings)]))
        by_id = {
            at: {"content": text, "special": text in named, "normalized": text not in named}
            for text, at in read_json(folder / "added_tokens.json", optional=True).items()
        }
        by_id |= {token["id"]: token for token in saved.get("added_tokens", [])}
    return [by_id[at] for at in sorted(by_id)]


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _named(settings: Settings) -> dict[str, Any]:
    """The special tokens that a template may use. Each is text, or an object with that as its `content`."""
    names = [*_ORDER, *(key for key in settings if key.endswith("_token"))]
    named = {name: settings[name] for name in names if isinstance(settings.get(name), str | dict)}
    return named | (extra if isinstance(extra := settings.get("extra_special_tokens"), dict) else {})


def _unnamed(settings: Settings) -> list[Any]:
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return listed if isinstance(listed, list) else []


def _add_tokens(library: Any, tokenizer: Any, added: list[dict[str, Any]], settings: Settings) -> dict[str, str]:
    """Gives the special tokens by name."""
    named = {name: _content(token) for name, token in _named(settings).items()}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()} | set(map(_content, added))
    for token in [*_named(settings).values(), *_unnamed(settings)]:
        if _content(token) not in known:
            added.append(({"content": token} if isinstance(token, str) else token) | {"special": True})
    tokens = []
    for token in added:
        flags = {flag: token[flag] for flag in _FLAGS if flag in token}
        flags |= {"special": True} if token["content"] in named.values() else {}
        tokens.append(library.AddedToken(token["content"], **flags))
    tokenizer.add_tokens(tokens)
    return named


def _rebuilt(library: Any, kind: str, settings: Settings, saved: Mapping[str, Any]) -> Any:
    of_bytes, cuts, back = kind in _OF_BYTES, library.pre_tokenizers, library.decoders
    model = {"type": "BPE", "vocab": saved["model"]["vocab"], "merges": saved["model"]["merges"]}
    model |= {"byte_fallback": not of_bytes, "fuse_unk": not of_bytes}
    if kind in ("Gemma", "CodeLlama"):
        model["unk_token"] = _content(settings["unk_token"])
    is_bare = kind == "GPTNeoX" or (kind == "CodeLlama" and "bos_token" not in settings)
    framing = None if is_bare else saved.get("post_processor")
    tokenizer = library.Tokenizer.from_str(json.dumps({"model": model, "post_processor": framing}))
    spaced = settings.flag("add_prefix_space", not of_bytes) and kind != "Gemma"
    if of_bytes:
        to_bytes = cuts.ByteLevel(add_prefix_space=spaced, use_regex=kind not in _QWENS)
        first = [cuts.Split(library.Regex(_QWENS[kind]), "isolated")] if kind in _QWENS else []
        tokenizer.pre_tokenizer, tokenizer.decoder = cuts.Sequence([*first, to_bytes]), back.ByteLevel()
        tokenizer.normalizer = None if kind == "GPT2" else library.normalizers.NFC()
        return tokenizer
    if kind == "Gemma":
        tokenizer.normalizer = library.normalizers.Replace(" ", "▁")
    else:
        # A legacy tokenizer begins the text after each special token with a space too.
        scheme = "always" if kind == "Llama" and settings.flag("legacy") else "first"
        tokenizer.pre_tokenizer = cuts.Metaspace("▁", scheme if spaced else "never", split=False)
    last = [back.Strip(" ", 1, 0)] if spaced or kind == "CodeLlama" else []
    tokenizer.decoder = back.Sequence([back.Replace("▁", " "), back.ByteFallback(), back.Fuse(), *last])
    return tokenizer
