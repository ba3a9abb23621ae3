"""A Llama as transformers saves it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from programs.llama.steps import record
from shortrt import ArgumentError, Device, LoadError
from shortrt.llm.families import describe
from shortrt.llm.folder_tokenizer import folder_text
from shortrt.llm.hub import find_folder, read_json
from shortrt.llm.model import build_recorded
from shortrt.llm.preparing import open_folder, prepare
from shortrt.llm.text import check_prompt

_REMEDY = "\nshortrt.LanguageModel runs more kinds of models."


@dataclass(frozen=True)
class Config:
    layers: int
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        """Read the contents of config.json, refusing whatever the program would compute differently."""
        if (family := settings.get("model_type")) != "llama":
            raise LoadError(f"config.json has model_type {family!r}, but only the Llama family runs here.{_REMEDY}")
        model = describe(settings)
        if (rotary := model.layers[0].rotary) and rotary.long_from:
            raise LoadError(f"config.json has rope type 'longrope', which is not supported here.{_REMEDY}")
        return cls(len(model.layers), *(getattr(model, field.name) for field in fields(cls)[1:]))

    def cache_shape(self, positions: int) -> tuple[int, ...]:
        """The float32 cache of one sequence: [layer, keys or values, head, position, channel]."""
        return self.layers, 2, self.kv_heads, positions, self.head_dim


class Checkpoint:
    """`name` is a folder, or else a model to download."""

    def __init__(self, name: str | Path) -> None:
        self.folder = find_folder(name, Config.parse)
        self.config = Config.parse(read_json(self.folder / "config.json"))
        try:
            self._recorded = record(*open_folder(self.folder), str(name))
        except ArgumentError as error:
            raise LoadError(str(error)) from None

    @cached_property
    def parameters(self) -> list[Path]:
        return [prepare(self.folder).weights]

    def source(self, device: Device | str) -> bytes:
        """The program for a device, as `loads` takes it."""
        return build_recorded(self._recorded, device).read_bytes()


class Tokenizer:
    """From text to a checkpoint's token ids and back."""

    def __init__(self, model: Checkpoint) -> None:
        self._model, self._text = model, folder_text(model.folder)
        self._text.require_tokenizer()
        self.stops, self.stream, self.decode = self._text.endings.tokens, self._text.stream, self._text.decode

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        """The ids of a prompt that the model can take: as typed, or as a user's turn in its chat format."""
        ids = self._text.encode([{"role": "user", "content": prompt}] if chat else prompt)
        return check_prompt(ids, self._model.config.vocabulary, self._model.config.context)
