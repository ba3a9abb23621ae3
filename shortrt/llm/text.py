"""From text to a model's token ids and back."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from shortrt.errors import ArgumentError, Error, LoadError, require
from shortrt.llm.hub import read_json

Message = Mapping[str, Any]
_BROKEN = "\ufffd"  # what part of a character decodes to
_CONTEXT = 8  # tokens before a piece, which decide whether it begins with a space


class Text:
    """A tokenizer and a chat template. `settings` are as in tokenizer_config.json, with `eos_token_id`."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path, self._settings, stops = path, settings, settings.get("eos_token_id")
        self.stops: list[int] = stops if isinstance(stops, list) else [] if stops is None else [stops]
        self.is_known = path.exists()

    @cached_property
    def _tokenizer(self) -> Any:
        if problem := self._settings.get("problem"):
            raise LoadError(problem)
        library = require("tokenizers", "llm")
        try:
            tokenizer = library.Tokenizer.from_str(self._path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"Cannot read {self._path}: {getattr(error, 'strerror', error)}.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """Text as typed, or messages in the chat format, which has its own special tokens."""
        for text in [prompt] if isinstance(prompt, str) else [str(message.get("content")) for message in prompt]:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise ArgumentError(f"The prompt is not valid Unicode at character {error.start}.") from None
        plain = isinstance(prompt, str)
        return list(
            self._tokenizer.encode(
                prompt if isinstance(prompt, str) else self._chat(prompt), add_special_tokens=plain
            ).ids
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens)) if self.is_known else ""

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

    def _chat(self, messages: Sequence[Message]) -> str:
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            raise ArgumentError(
                "This model has no chat template.\nGive it plain text, or choose an instruction-tuned one."
            )

        def refuse(message: str) -> NoReturn:
            raise ArgumentError(f"The model's chat template refuses the prompt: {message}")

        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and token
        }
        # A template is code that came with a download, hence the sandbox.
        environment = require("jinja2.sandbox", "llm").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": False} | options)
        try:
            text: str = environment.from_string(template).render(
                special,
                messages=[dict(message) for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=refuse,
                strftime_now=lambda form: datetime.now().strftime(form),
            )
        except Error:
            raise
        except Exception as error:  # its expressions raise what Python's do
            raise LoadError(f"The model's chat template failed: {error}") from None
        return text


def folder_text(folder: Path) -> Text:
    settings = read_json(folder / "special_tokens_map.json", True) | read_json(folder / "tokenizer_config.json", True)
    stops = (read_json(folder / "config.json") | read_json(folder / "generation_config.json", True)).get("eos_token_id")
    if (file := folder / "chat_template.jinja").exists():
        settings["chat_template"] = file.read_text("utf-8-sig", "replace")
    return Text(folder / "tokenizer.json", settings | {"eos_token_id": stops, "problem": None})


def check_prompt(ids: Sequence[int], vocabulary: int, context: int) -> list[int]:
    if not ids:
        raise ArgumentError("The prompt is empty, so there is nothing to continue.")
    if len(ids) > context:
        raise ArgumentError(f"The prompt has {len(ids)} tokens, but the model's context holds {context}.\nShorten it.")
    if odd := [token for token in ids if not 0 <= token < vocabulary]:
        raise ArgumentError(f"The prompt has token id {odd[0]}, but the model has {vocabulary} tokens.")
    return list(ids)
