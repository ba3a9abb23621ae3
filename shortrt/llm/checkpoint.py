"""A Llama whose program reads its .safetensors files as they are, as `programs.llama` offers it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from shortrt.compiler.driver.targets import resolve_target
from shortrt.dtypes import TO_MLIR
from shortrt.errors import ArgumentError, LoadError
from shortrt.formats.arrays import Entry, read_entries
from shortrt.hal.device import Device
from shortrt.kernels.targets.table import machine_for
from shortrt.kernels.weights.types import WEIGHT_TYPES
from shortrt.llm import program
from shortrt.llm.config import Config
from shortrt.llm.folder_tokenizer import folder_text
from shortrt.llm.hub import find_folder, read_json, weight_files
from shortrt.llm.tensors import has_own_head
from shortrt.llm.text import check_prompt


class Checkpoint:
    """A Llama as transformers saves it. `name` is a folder, or else a model to download."""

    def __init__(self, name: str | Path) -> None:
        self.folder = find_folder(name, Config.parse)
        self.config = Config.parse(read_json(self.folder / "config.json"))
        self.parameters = weight_files(self.folder)
        try:
            entries = {entry.name: entry for path in self.parameters for entry in read_entries(path)}
        except ArgumentError as error:
            raise LoadError(str(error)) from None
        if self.config.tied and has_own_head("llama", entries):
            self.config = replace(self.config, tied=False)
        self.elements = element_types(entries, self.config, self.folder)

    def source(self, device: Device) -> str:
        """The program's MLIR, tiled for `device`."""
        return program.source(self.config, self.elements, machine_for(resolve_target(device)))


def element_types(found: Mapping[str, Entry], config: Config, folder: Path) -> dict[str, str]:
    """The MLIR element type of each weight, once its shape is known to be the one that the kernels will read."""
    elements = {}
    for key, expected in config.weights().items():
        if key not in found:
            raise LoadError(f"config.json calls for the weight {key!r}, which {folder} lacks.")
        dtype, shape = TO_MLIR.get(found[key].dtype, "untyped"), found[key].shape
        if dtype not in WEIGHT_TYPES or shape != expected:
            raise LoadError(
                f"The weight {key!r} must be BF16, F16 or F32 of shape {list(expected)} according to config.json, "
                f"but is {dtype.upper()} of shape {list(shape)}."
            )
        elements[key] = dtype
    return elements


class Tokenizer:
    """From text to a checkpoint's token ids and back."""

    def __init__(self, model: Checkpoint) -> None:
        self._model, text = model, folder_text(model.folder)
        text.require_tokenizer()
        self.stops, self.stream, self.decode = text.endings.tokens, text.stream, text.decode
        self._text = text

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        """The ids of a prompt that the model can take: as typed, or as a user's turn in its chat format."""
        ids = (
            folder_text(self._model.folder).encode([{"role": "user", "content": prompt}])
            if chat
            else self._text.encode(prompt)
        )
        return check_prompt(ids, self._model.config.vocabulary, self._model.config.context)
