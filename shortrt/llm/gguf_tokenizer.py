"""The tokenizer in a GGUF file's metadata, as one of the `tokenizers` library."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shortrt.errors import Error, LoadError, require
from shortrt.llm.splitting import CONTRACTION, GPT2_WORDS, MARKS, cased_words, words

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

# Converters have often given these a wrong type, so llama.cpp knows them by their spelling.
_ENDINGS = {
    "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_turn>", "<end_of_utterance>", "<turn|>",
    "<|tool_response>", "<｜end▁of▁sentence｜>", "<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|im_end|>",
    "<|ifm|im_end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
}  # fmt: skip
# The markers for filling in code, which count where the file gives no id for their role. The last three end a text.
_FILLING = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_OLDER_ROLES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}
_SHOWN = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")  # they give an answer its structure
_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other markers swallow the white space after them

# The patterns that cut text, one after another.
_SPLITS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("", "default"), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
    **dict.fromkeys(("gpt-2", "phi-2", "olmo"), (GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", GPT2_WORDS)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "lfm2", "smaug-bpe", "dbrx"), (words(3),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (words(1),)),
    **dict.fromkeys(("tekken", "pixtral"), (cased_words(1),)),
    "qwen35": (words(1, MARKS),),
    "gpt-4o": (cased_words(3, f"{CONTRACTION}?"),),
}
# These also begin a text with a token.
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "lfm2", "tekken", "pixtral")


class GgufTokenizer:
    """Reads the metadata as llama.cpp does."""

    def __init__(self, metadata: Mapping[str, Any], origin: str) -> None:
        self._metadata, self._origin = metadata, origin
        self._own = own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._tokens: list[str] = own.get("tokens", [])
        self._ids = {token: at for at, token in reversed(list(enumerate(self._tokens)))}
        self._is_sentencepiece = own.get("model") == "llama"
        self._roles = self._find_roles()
        self._kinds, self._endings = self._classify()
        begins = own.get("add_bos_token", self._is_sentencepiece or own.get("pre") in _WHOLE_WORDS_FIRST)
        self._frame = [role for role, wanted in (("bos", begins), ("eos", own.get("add_eos_token"))) if wanted]

    def _find_roles(self) -> dict[str, int]:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._is_sentencepiece else {}
        given = {key.removesuffix("_token_id"): at for key, at in self._own.items() if key.endswith("_token_id")}
        pairs = [*usual.items(), *given.items()]
        return {_OLDER_ROLES.get(role, role): at for role, at in pairs if at in range(len(self._tokens))}

    def _classify(self) -> tuple[dict[int, int], set[int]]:
        """The type of each token, and the ids that end a text."""
        ids, kinds = self._ids, dict(enumerate(self._own.get("token_type", [])[: len(self._tokens)]))
        endings = {ids[token] for token in _ENDINGS if token in ids}
        kinds |= dict.fromkeys(endings, _CONTROL)
        endings |= {self._roles[role] for role in _ENDING_ROLES if role in self._roles}
        for role, spellings in _FILLING.items():
            found = [ids[token] for token in spellings if token in ids and role not in self._roles]
            kinds |= dict.fromkeys(found, _CONTROL)
            endings.update(found if role in _ENDING_ROLES else ())
        kinds |= {ids[token]: _USER_DEFINED for token in _SHOWN if token in ids}
        # Some chat formats use one of the usual endings for something else.
        has_calls = ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}
        for token, kind, is_reused in (
            ("<|end|>", _USER_DEFINED, has_calls),
            ("</s>", _NORMAL, "<|tool_response>" in ids),
        ):
            if is_reused and token in ids:
                kinds[ids[token]] = kind
                endings.remove(ids[token])
        return kinds, endings

    def facts(self) -> dict[str, Any]:
        """What the tokenizer itself has no place for, with the names of generation_config.json where there are any."""
        spelt = {role: self._tokens[at] for role, at in self._roles.items()}
        return {
            "eos_token_id": sorted(self._endings),
            "suppress_tokens": self._own.get("suppress_tokens"),
            "chat_template": self._metadata.get("tokenizer.chat_template"),
            "special": {f"{name}_token": spelt[role] for role, name in _TEMPLATE_NAMES.items() if role in spelt},
            "frame": [spelt.get(role, "") if role in self._frame else "" for role in ("bos", "eos")],
        }

    def json(self) -> str:
        library, own = require("tokenizers", "llm"), self._own
        model, split = own.get("model"), own.get("pre", "")
        if self._is_sentencepiece and self._tokens:
            scores = own.get("scores", [0] * len(self._tokens))
            tokenizer = _pieces(library, self._ids, scores, own.get("add_space_prefix", True))
        elif model == "gemma4" and "merges" in own:
            pairs = [(each[: (at := each.index(" ", 1))], each[at + 1 :]) for each in own["merges"]]
            tokenizer = _of_characters(library, self._ids, pairs, own.get("add_space_prefix", False))
        elif model == "gpt2" and split in _SPLITS and "merges" in own:
            tokenizer = _bytes(library, self._ids, own["merges"], split)
            tokenizer.normalizer = library.normalizers.NFC() if own.get("normalizer.nfc") else None
        else:
            raise self._refusal(f"a tokenizer of the kind {model!r} ({split!r})")
        if own.get("metaspace.prepend_scheme", "never") != "never":
            raise self._refusal("tokenizer.ggml.metaspace.prepend_scheme")
        if lacking := [role for role in self._frame if role not in self._roles]:
            raise self._refusal(f"add_{lacking[0]}_token without a {lacking[0]}_token_id")
        tokenizer.add_tokens(self._markers(library))
        ends = [{"id": role, "ids": [self._roles[role]], "tokens": [role]} for role in self._frame]
        form = [part for part in ("bos", "$A", "eos") if part in (*self._frame, "$A")]
        tokenizer.post_processor = library.processors.TemplateProcessing(form, special_tokens=ends)
        return str(tokenizer.to_str())

    def _markers(self, library: Any) -> list[Any]:
        """The tokens that are found in a text before it is cut."""
        name = str(self._metadata.get("general.name")).lower()
        is_phi3, markers = "phi-3" in name or "phi3" in name, []
        for at, kind in sorted(self._kinds.items()):
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
                token, special = self._tokens[at], kind != _USER_DEFINED
                swallows = is_phi3 and token not in _KEEPING_SPACES
                markers.append(library.AddedToken(token, special=special, normalized=False, rstrip=swallows))
        return markers

    def _refusal(self, what: str) -> LoadError:
        return LoadError(f"{self._origin} has {what}, which is not supported.\nGive the prompt as token ids.")


def _bytes(library: Any, vocabulary: dict[str, int], merges: list[str], split: str) -> Any:
    pairs, steps = [tuple(each.split(" ")) for each in merges], library.pre_tokenizers
    tokenizer = library.Tokenizer(library.models.BPE(vocabulary, pairs, ignore_merges=split in _WHOLE_WORDS_FIRST))
    cuts = [steps.Split(library.Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    tokenizer.pre_tokenizer = steps.Sequence([*cuts, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


def _pieces(library: Any, vocabulary: dict[str, int], scores: list[float], prefixed: bool) -> Any:
    """SentencePiece merges the neighbours whose union scores best, which a list of all such pairs by score does too."""
    best_first = sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
    cuts = ((token[:at], token[at:]) for token in best_first for at in range(1, len(token)))
    pairs = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    return _of_characters(library, vocabulary, pairs, prefixed)


def _of_characters(library: Any, vocabulary: dict[str, int], pairs: list[tuple[str, str]], prefixed: bool) -> Any:
    unknown, steps, back = "<unk>" if "<unk>" in vocabulary else None, library.normalizers, library.decoders
    tokenizer = library.Tokenizer(library.models.BPE(vocabulary, pairs, unk_token=unknown, byte_fallback=True))
    tokenizer.normalizer = steps.Sequence([*[steps.Prepend("▁")] * prefixed, steps.Replace(" ", "▁")])
    tokenizer.decoder = back.Sequence(
        [back.Replace("▁", " "), back.ByteFallback(), back.Fuse(), *[back.Strip(" ", 1, 0)] * prefixed]
    )
    return tokenizer


def store_gguf_text(metadata: Mapping[str, Any], origin: str, folder: Path) -> None:
    """Write the tokenizer into a folder, since a file's metadata takes seconds to read."""
    facts: dict[str, Any] = {}
    try:
        tokenizer = GgufTokenizer(metadata, origin)
        facts = tokenizer.facts()
        (folder / "tokenizer.json").write_text(tokenizer.json(), "utf-8")
    except LoadError as error:  # the model still takes token ids
        facts["problem"] = str(error)
    except (Error, OSError):
        raise
    except Exception as error:  # the library raises nothing narrower
        facts["problem"] = f"The tokenizer in {origin} is damaged: {error}."
    (folder / "text.json").write_text(json.dumps(facts))
