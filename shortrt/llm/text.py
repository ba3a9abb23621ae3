"""From text to a model's token ids and back."""

from collections.abc import Callable
from datetime import datetime
from typing import NoReturn

from shortrt.errors import ArgumentError, LoadError, require
from shortrt.llm.checkpoint import Checkpoint, read_json


class Tokenizer:
    def __init__(self, model: Checkpoint) -> None:
        self._model = model
        self._library = require("tokenizers", "examples")
        path = model.folder / "tokenizer.json"
        try:
            self._tokenizer = self._library.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"Cannot read {path}: {error}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = read_json(model.folder / "config.json") | read_json(model.folder / "generation_config.json", True)
        stops = settings.get("eos_token_id")
        self.stops: list[int] = [stops] if isinstance(stops, int) else stops or []

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        """The ids of a prompt that the model can take: as typed, or as a user's turn in its chat format."""
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"The prompt is not valid Unicode at character {error.start}.") from None
        ids: list[int] = self._tokenizer.encode(self._chat(prompt) if chat else prompt, add_special_tokens=not chat).ids
        config = self._model.config
        if not ids:
            raise ArgumentError("The prompt is empty, so there is nothing to continue.")
        if len(ids) > config.context:
            raise ArgumentError(
                f"The prompt has {len(ids)} tokens, but the model's context holds {config.context}.\nShorten it."
            )
        if max(ids) >= config.vocabulary:
            raise ArgumentError(f"The prompt has token id {max(ids)}, but the model has {config.vocabulary} tokens.")
        return ids

    def stream(self, prompt: list[int]) -> Callable[[int], str]:
        """A function from each next token to the text that it adds. Half a character waits for its other half."""
        decoder = self._library.decoders.DecodeStream(prompt, skip_special_tokens=True)
        return lambda token: decoder.step(self._tokenizer, token) or ""

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _chat(self, prompt: str) -> str:
        settings = read_json(self._model.folder / "special_tokens_map.json", optional=True)
        settings |= read_json(self._model.folder / "tokenizer_config.json", optional=True)
        file = self._model.folder / "chat_template.jinja"
        template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            raise ArgumentError(
                "This model has no chat template.\nLeave out --chat, or choose an instruction-tuned one."
            )

        def refuse(message: str) -> NoReturn:
            raise ArgumentError(f"The model's chat template refuses the prompt: {message}")

        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }
        jinja, sandbox = require("jinja2", "examples"), require("jinja2.sandbox", "examples")
        # A template is code that came with a download, hence the sandbox.
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            text: str = environment.from_string(template).render(
                special,
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=refuse,
                strftime_now=datetime.now().strftime,
            )
        except jinja.TemplateError as error:
            raise LoadError(f"The model's chat template failed: {error}") from None
        return text
