"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shortrt.compiler.driver.recipes import machine_for
from shortrt.compiler.driver.targets import resolve_target
from shortrt.dtypes import TO_MLIR
from shortrt.errors import ArgumentError, LoadError, require
from shortrt.formats.arrays import read_entries
from shortrt.hal.device import Device
from shortrt.kernels.weights import WEIGHT_TYPES
from shortrt.llm import program
from shortrt.llm.config import Config

FILES = ["config.json", "model*.safetensors*", "*token*.json", "generation_config.json", "chat_template.jinja"]


class Checkpoint:
    """A Llama as transformers saves it. `name` is a folder, or else a model to download."""

    def __init__(self, name: str | Path) -> None:
        local = Path(name).is_dir()
        self.folder = Path(name) if local else download(str(name), ["config.json"])
        self.config = Config.parse(read_json(self.folder / "config.json"))
        if not local:  # only now, so that a model which cannot run costs no more than its config.json
            self.folder = download(str(name), FILES, progress=not any(self.folder.glob("*.safetensors")))
        self.parameters = weight_files(self.folder)
        self.elements = element_types(self.parameters, self.config)

    def source(self, device: Device) -> str:
        """The program's MLIR, tiled for `device`."""
        return program.source(self.config, self.elements, machine_for(resolve_target(device)))


class NoProgress(tqdm):  # type: ignore[type-arg]
    """The Hub's client draws its bars even when every file is at hand."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def download(name: str, patterns: list[str], progress: bool = False) -> Path:
    hub = require("huggingface_hub", "examples")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=None if progress else NoProgress))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise LoadError(f"{name!r} is not a folder, and could not be downloaded: {reason}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(contents, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return contents


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / "model.safetensors.index.json", optional=True).get("weight_map")
    if not shards:
        raise LoadError(
            f"{folder} has neither model.safetensors nor model.safetensors.index.json.\n"
            "Save the model as safetensors, with transformers' save_pretrained()."
        )
    return [folder / name for name in sorted(set(shards.values()))]


def element_types(files: list[Path], config: Config) -> dict[str, str]:
    """The MLIR element type of each weight, once its shape is known to be the one that the kernels will read."""
    try:
        found = {entry.name: entry for path in files for entry in read_entries(path)}
    except ArgumentError as error:
        raise LoadError(str(error)) from None
    elements = {}
    for key, expected in config.weights().items():
        if key not in found:
            raise LoadError(f"config.json calls for the weight {key!r}, which {files[0].parent} lacks.")
        dtype, shape = TO_MLIR.get(found[key].dtype, "untyped"), found[key].shape
        if dtype not in WEIGHT_TYPES or shape != expected:
            raise LoadError(
                f"The weight {key!r} must be BF16, F16 or F32 of shape {list(expected)} according to config.json, "
                f"but is {dtype.upper()} of shape {list(shape)}."
            )
        elements[key] = dtype
    return elements
