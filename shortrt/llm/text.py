"""From text to a model's token ids and back."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from shortrt.errors import ArgumentError, LoadError, require
from shortrt.llm.chat import Message, render
from shortrt.llm.hub import read_json
from shortrt.llm.settings import Settings

_BROKEN = "\ufffd"  # what part of a character decodes to
_ENDINGS = ("eos_token_id", "stop_strings", "suppress_tokens")  # as generation_config.json calls them
_CONTEXT = 8  # tokens before a piece, which decide whether it begins with a space


class Vocabulary(NamedTuple):
    tokenizer: Any  # of the library `tokenizers`
    template: Any
    special: Mapping[str, str]  # the tokens that a template may name
    # llama.cpp gives a chat the first and the last token that plain text gets, unless the template has written them.
    frame: tuple[str, str] | None = None


class Endings(NamedTuple):
    """What a model's own files say about the tokens that it may write."""

    tokens: list[int]
    strings: list[str]
    suppressed: list[int]

    @classmethod
    def of(cls, generation: Settings) -> Self:
        def listed(key: str, kind: type) -> list[Any]:
            values = given if isinstance(given := generation.get(key, []), list) else [given]
            if any(type(each) is not kind or each == "" for each in values):
                raise generation.refusal(key, f"a list of {'token ids' if kind is int else 'strings'}", given)
            return values

        return cls(*map(listed, _ENDINGS, (int, str, int)))


class Text:
    """A tokenizer and a chat template. They are loaded on first use, since a model may be given ids alone."""

    def __init__(self, load: Callable[[], Vocabulary], endings: Endings, is_known: bool) -> None:
        self._load, self.endings, self.is_known = load, endings, is_known

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = self._load()
        vocabulary.tokenizer.no_truncation()
        vocabulary.tokenizer.no_padding()
        return vocabulary

    def require_tokenizer(self, purpose: str = "") -> Any:
        """`purpose` is what needs it, and for which token ids are no remedy."""
        try:
            return self.vocabulary.tokenizer
        except LoadError as error:
            if not purpose:
                raise
            raise LoadError(f"{purpose} needs a tokenizer. {str(error).splitlines()[0]}") from None

    def encode(self, prompt: str | Sequence[Message], tools: Any = None, template_args: Any = None) -> list[int]:
        """Text as typed, or messages in the chat format, which has its own special tokens."""
        tokenizer, template, special, frame = self.vocabulary
        text = prompt if isinstance(prompt, str) else render(template, prompt, special, tools, template_args)
        if frame and not isinstance(prompt, str):
            text = text.removeprefix(frame[0]).removesuffix(frame[1])
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"The prompt is not valid Unicode at character {error.start}.") from None
        return list(tokenizer.encode(text, add_special_tokens=isinstance(prompt, str) or bool(frame)).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.vocabulary.tokenizer.decode(tokens)) if self.is_known else ""

    @cached_property
    def unseen(self) -> dict[int, str]:
        """The special tokens, which `decode` leaves out."""
        added = self.vocabulary.tokenizer.get_added_tokens_decoder() if self.is_known else {}
        return {at: token.content for at, token in added.items() if token.special}

    def stream(self, prompt: Sequence[int]) -> Callable[[int | None], str]:
        """A function from each next token to the text that it adds. Half a character waits for its other half.

        None ends the text, and gives what was waiting, less a character that stays incomplete.
        """
        start = max(len(prompt) - _CONTEXT, 0)
        while start and self.decode(prompt[start:]).startswith(_BROKEN):
            start -= 1
        told, waiting = list(prompt[start:]), list[int]()

        def step(token: int | None) -> str:
            waiting.extend([] if token is None else [token])
            before, after = self.decode(told), self.decode(told + waiting)
            if token is not None and (after == before or after.endswith(_BROKEN)):
                return ""
            piece = after[len(before) :] if after.startswith(before) else self.decode(waiting)
            told[:], waiting[:] = waiting, []
            return piece.rstrip(_BROKEN)

        return step

    def store(self, folder: Path) -> None:
        facts: dict[str, Any] = dict(zip(_ENDINGS, self.endings, strict=True))
        if self.is_known:
            tokenizer, template, special, frame = self.vocabulary
            (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
            facts |= {"chat_template": template, "special": special, "frame": frame}
            facts["split_special_tokens"] = tokenizer.encode_special_tokens
        else:
            facts["problem"] = "The model was saved without a tokenizer.\nGive the prompt as token ids."
        (folder / "text.json").write_text(json.dumps(facts))


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None


def stored_text(folder: Path, origin: str) -> Text:
    facts = read_json(folder / "text.json")

    def load() -> Vocabulary:
        if "problem" in facts:
            raise LoadError(facts["problem"])
        tokenizer = require("tokenizers", "llm").Tokenizer.from_str(_read(folder / "tokenizer.json"))
        tokenizer.encode_special_tokens = facts.get("split_special_tokens", False)
        return Vocabulary(tokenizer, facts["chat_template"], facts["special"], facts["frame"] and tuple(facts["frame"]))

    return Text(load, Endings.of(Settings(facts, origin)), "problem" not in facts)


def check_prompt(ids: Sequence[int], vocabulary: int, context: int) -> list[int]:
    if not ids:
        raise ArgumentError("The prompt is empty, so there is nothing to continue.")
    if len(ids) > context:
        raise ArgumentError(f"The prompt has {len(ids)} tokens, but the model's context holds {context}.\nShorten it.")
    if odd := [token for token in ids if not 0 <= token < vocabulary]:
        raise ArgumentError(f"The prompt has token id {odd[0]}, but the model has {vocabulary} tokens.")
    return list(ids)
