"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shortrt.errors import LoadError, require

_FILES = ["config.json", "model*.safetensors*", "*token*.json", "generation_config.json", "chat_template.jinja"]


def find_folder(name: str | Path, admit: Callable[[dict[str, Any]], object]) -> Path:
    """`admit` sees config.json first, so that a model which cannot run costs no more than that file."""
    local = Path(name).expanduser().is_dir()
    folder = Path(name).expanduser() if local else _download(str(name), ["config.json"])
    admit(read_json(folder / "config.json"))
    return folder if local else _download(str(name), _FILES, progress=not any(folder.glob("*.safetensors")))


def find_gguf(name: str | Path) -> Path | None:
    """A file, or `owner/model/file.gguf` on the Hub."""
    if (path := Path(name).expanduser()).is_file():
        return path
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return None
    if (found := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/([^*?[]+)", str(name))) and not Path(path.parts[0]).exists():
        path = _download(found[1], [found[2]], progress=True) / found[2]
    if not path.is_file():
        raise LoadError(f"There is no file {name}.\nCheck the path.")
    return path


def _download(name: str, patterns: list[str], progress: bool = False) -> Path:
    from tqdm import tqdm

    class NoProgress(tqdm):  # type: ignore[type-arg]
        """The Hub's client draws its bars even when every file is at hand."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    hub = require("huggingface_hub", "llm")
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
