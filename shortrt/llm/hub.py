"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shortrt.errors import ArgumentError, LoadError, require

_FILES = ["config.json", "model*.safetensors*", "*token*.json", "generation_config.json", "*chat_template*.jinja"]
_ADAPTER = "adapter_config.json"


def find_folder(name: str | Path, admit: Callable[[dict[str, Any]], object], revision: str | None = None) -> Path:
    """`admit` sees config.json first, so that a model which cannot run costs no more than that file."""
    if local := Path(name).expanduser().is_dir():
        _require_no_revision(name, revision)
    folder = Path(name).expanduser() if local else _download(str(name), revision, ["config.json", _ADAPTER])
    if (folder / _ADAPTER).exists():
        raise LoadError(
            f"{name} has an {_ADAPTER}, and adapters are not supported.\n"
            "Merge it into the weights with PEFT's merge_and_unload(), and save the result in a new folder."
        )
    admit(config := read_json(folder / "config.json"))
    patterns = [*_FILES, "*.safetensors*"] if config.get("transformers_weights") else _FILES
    return folder if local else _download(str(name), revision, patterns, progress=not any(folder.glob("*.safetensors")))


def find_gguf(name: str | Path, revision: str | None = None) -> Path | None:
    """A file, or `owner/model/file.gguf` on the Hub."""
    if (path := Path(name).expanduser()).is_file():
        _require_no_revision(name, revision)
        return path
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return None
    if (found := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/([^*?[]+)", str(name))) and not Path(path.parts[0]).exists():
        path = (
            _download(found[1], revision, [part.as_posix() for part in gguf_parts(Path(found[2]))], progress=True)
            / found[2]
        )
    if not path.is_file():
        raise LoadError(f"There is no file {name}.\nCheck the path.")
    return path


def gguf_parts(path: Path) -> list[Path]:
    """All files of a model that may be split, given any of them."""
    if not (found := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", path.name, re.IGNORECASE)):
        return [path]
    return [path.with_name(f"{found[1]}{at + 1:05}{found[2]}") for at in range(max(int(found[3]), 1))]


def _require_no_revision(name: str | Path, revision: str | None) -> None:
    if revision is not None:
        raise ArgumentError(
            f"{name} is on this machine, and only a model on the Hub has revisions.\nLeave out revision."
        )


def _download(name: str, revision: str | None, patterns: list[str], progress: bool = False) -> Path:
    from tqdm import tqdm

    class NoProgress(tqdm):  # type: ignore[type-arg]
        """The Hub's client draws its bars even when every file is at hand."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    hub = require("huggingface_hub", "llm")
    try:
        bars = None if progress else NoProgress
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bars))
    except hub.errors.RevisionNotFoundError:
        raise LoadError(f"{name!r} has no revision {revision!r}.\nGive a commit, a tag or a branch.") from None
    except hub.errors.GatedRepoError:
        raise LoadError(
            f"{name!r} is a gated model, to which you have no access.\n"
            "Accept its terms on its page on the Hub, and log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except hub.errors.RepositoryNotFoundError:
        raise LoadError(
            f"{name!r} is not a folder, and the Hub shows no such model.\n"
            "Check the spelling. For a private model, log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except hub.errors.HFValidationError:
        raise LoadError(f"{name!r} is not a folder, and cannot be a name on the Hub.\nCheck the path.") from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise LoadError(f"{name!r} is not a folder, and could not be downloaded: {reason}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(contents, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return contents


def weight_files(folder: Path) -> list[Path]:
    usual = "model.safetensors" if (folder / "model.safetensors").exists() else "model.safetensors.index.json"
    if not (name := str(read_json(folder / "config.json").get("transformers_weights") or usual)).endswith(".json"):
        return [folder / name]
    shards = read_json(folder / name, optional=name == usual).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise LoadError(
            f"{folder} has neither model.safetensors nor model.safetensors.index.json.\n"
            "Save the model as safetensors, with transformers' save_pretrained()."
        )
    return [folder / shard for shard in sorted(set(map(str, shards.values())))]
