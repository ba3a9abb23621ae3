"""manifest.json: what a folder of results was made from, and how far it has come."""

import json
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from shortrt.dtypes import TO_HAL
from shortrt.errors import ArgumentError
from shortrt.files import atomic_write
from shortrt.tools.batch.names import is_file_name
from shortrt.version import VERSION as RELEASE

NAME = "manifest.json"
FORMAT, VERSION = "shortrt.batch", 1
DTYPES = {dtype.name: dtype for dtype in TO_HAL}

Manifest = dict[str, Any]


def new(program: dict[str, Any], plan: dict[str, Any]) -> Manifest:
    head = {"format": FORMAT, "version": VERSION, "complete": False}
    return head | {"program": program, **plan, "results": [], "runs": []}


def read(folder: Path) -> Manifest | None:
    """The manifest in a folder, if there is one."""
    path = folder / NAME
    if not path.exists() and not path.is_symlink():
        return None
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError
        if manifest["version"] <= VERSION:
            _validate(manifest)
            return manifest
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, FileNotFoundError, IsADirectoryError):
        raise ArgumentError(f"{path} is damaged, or is not from `shortrt batch`.\nChoose another folder.") from None
    raise ArgumentError(
        f"{path} is of version {manifest['version']}, and this shortrt reads up to {VERSION}.\nUpgrade shortrt."
    )


def _validate(manifest: Manifest) -> None:
    list(_identity(manifest))
    if type(manifest["runs"]) is not list or type(manifest["complete"]) is not bool:
        raise ValueError
    if type(manifest["results"]) is not list or (manifest["complete"] and not manifest["results"]):
        raise ValueError
    for result in manifest["results"]:
        sizes = all(type(n) is int and n >= 0 for n in (*result["shape"], result["offset"]))
        if not (sizes and result["shape"][0] == manifest["rows"] and result["dtype"] in DTYPES):
            raise ValueError
        if not is_file_name(result["file"]):
            raise ValueError


def write(folder: Path, manifest: Manifest) -> None:
    with atomic_write(folder / NAME) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")


def difference(stored: Manifest, wanted: Manifest) -> str | None:
    """What a folder was made with that this run does not share. Paths, devices and versions may change."""
    ours = dict(_identity(wanted))
    return next((what for what, value in _identity(stored) if ours.get(what) != value), None)


def _identity(manifest: Manifest) -> Iterator[tuple[str, object]]:
    def contents(files: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{key: value for key, value in file.items() if key != "path"} for file in files]

    program = manifest["program"]
    yield "another program", contents(program["files"])
    yield f"the function {program['function']!r}", True
    yield "other parameters", contents(program["parameters"])
    yield "other compiler flags", program["flags"]
    for at, given in enumerate(manifest["inputs"]):
        data = given["dtype"], given.get("shape"), given.get("value"), contents(given.get("shards", []))
        yield f"other data for input {at}, {given['name']!r}", data
    yield f"the batch size {manifest['batch_size']}", True
    yield "other shapes", program["shapes"]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "shortrt": RELEASE}
    for package in ("iree-base-runtime", "iree-base-compiler", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
