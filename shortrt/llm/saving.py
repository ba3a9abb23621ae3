"""A folder that holds a compiled language model. docs/llm.md has its format."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from shortrt.errors import ArgumentError, LoadError
from shortrt.files import atomic_write
from shortrt.llm.hub import read_json
from shortrt.llm.preparing import WEIGHTS, Facts
from shortrt.llm.text import Text, stored_text

VERSION = 1
_FACTS, _PROGRAM = "shortrt.json", "model.vmfb"


class Compiled(NamedTuple):
    facts: Facts
    program: Path
    weights: Path
    text: Text


def is_saved(folder: Path) -> bool:
    return (folder / _FACTS).is_file()


def save(model: Compiled, folder: Path) -> None:
    if folder.exists() and not is_saved(folder) and (folder.is_file() or any(folder.iterdir())):
        raise ArgumentError(f"{folder} holds other files.\nSave the model in a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Until the last step, the folder is known for one of ours, and for one that is incomplete.
        _write_facts(folder, {})
        for name, source in ((_PROGRAM, model.program), (WEIGHTS, model.weights)):
            with open(source, "rb") as original, atomic_write(folder / name) as copy:
                shutil.copyfileobj(original, copy, 1 << 24)
        model.text.store(folder)
        _write_facts(folder, model.facts._asdict())
    except OSError as error:
        raise ArgumentError(f"Cannot save the model in {folder}: {error.strerror}.") from None


def _write_facts(folder: Path, facts: dict[str, object]) -> None:
    with atomic_write(folder / _FACTS) as file:
        file.write(json.dumps({"version": VERSION, **facts}).encode())


def open_saved(folder: Path) -> Compiled:
    facts = read_json(folder / _FACTS)
    if (version := facts.pop("version", None)) != VERSION:
        raise LoadError(
            f"{folder} is a saved model of version {version!r}, and only {VERSION} is known.\nUpgrade shortrt."
        )
    if facts.keys() != set(Facts._fields):
        raise LoadError(f"{folder} was not saved completely.\nSave the model again.")
    return Compiled(Facts(**facts), folder / _PROGRAM, folder / WEIGHTS, stored_text(folder, str(folder)))
