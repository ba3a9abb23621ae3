"""Finding the data that a user names, and matching it with a function's inputs."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.arrays.values import as_numbers
from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.execution.signature import Signature, Value
from shortrt.formats.arrays import Entry, list_names, pick, read_entries, split_key
from shortrt.tools.batch.hashing import Tracked
from shortrt.tools.batch.rows import Column, Shard


class File(NamedTuple):
    tracked: Tracked
    entries: Sequence[Entry]


class Given(NamedTuple):
    """What was given for one input, or for several if it is an archive without a name."""

    name: str | None
    source: list[File] | Array | complex


def gather(pairs: Sequence[tuple[str | None, Any]]) -> list[Given]:
    """Expand patterns and read the headers of all files."""
    opened: dict[str, File] = {}  # an archive that serves several inputs is hashed once

    def open_file(path: str, key: str | None) -> File:
        if path not in opened:
            opened[path] = File(Tracked(Path(path)), read_entries(os.path.abspath(path)))
        tracked, entries = opened[path]
        return File(tracked, entries if key is None else [pick(entries, key, path)])

    given = []
    for name, source in pairs:
        paths = source if isinstance(source, list | tuple) and source else [source]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            source = [open_file(*found) for path in paths for found in _expand(os.fspath(path))]
        elif not isinstance(source, int | float | complex):
            source = as_numbers(source, "An input" if name is None else f"Input {name!r}")
        given.append(Given(name, source))
    return given


def as_pairs(inputs: Any) -> list[tuple[str | None, Any]]:
    """The `inputs` of `batch()`, each with its name if it has one."""
    if isinstance(inputs, Mapping):
        return list(inputs.items())
    return [(None, source) for source in (inputs if isinstance(inputs, list | tuple) else [inputs])]


def _expand(text: str) -> list[tuple[str, str | None]]:
    """The files that `path`, `pattern` or either with `:key` stands for. A file of that very name comes first."""
    text = os.path.expanduser(text)
    path, key = split_key(text)
    if os.path.exists(path) or not re.search(r"[*?[]", text):
        return [(path, key)]
    for pattern, key in [(text, None), *((text[: c.start()], text[c.end() :]) for c in re.finditer(":", text))]:
        if matches := {path for path in glob.iglob(pattern, recursive=True) if not os.path.isdir(path)}:
            return [(path, key) for path in sorted(matches, key=_natural_order)]
    raise ArgumentError(f"No file matches {text}.\nCheck the pattern.")


def _natural_order(path: str) -> tuple[list[Any], str]:
    """Numbers in names count as numbers, so that shard 10 follows shard 9."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", path))], path


def match(given: Sequence[Given], signature: Signature) -> list[Column | Array | complex]:
    """For each input of the function: its rows, or the number that every batch gets."""
    names = [value.name or f"input{at}" for at, value in enumerate(signature.inputs)]
    usage = f"\nIts signature is {signature}."
    placed: dict[str, Any] = {}
    for name, source in given:
        if name is None:
            continue
        if name not in names:
            raise ArgumentError(f"{signature.name}() has no input named {name!r}.{usage}")
        if name in placed:
            raise ArgumentError(f"Input {name!r} is given twice.\nFor shards, give one pattern such as 'rows-*.npy'.")
        placed[name] = source

    in_order: list[Any] = []
    for source in (source for name, source in given if name is None):
        keys = [entry.name for entry in source[0].entries] if isinstance(source, list) else [""]
        if isinstance(source, list) and (known := [name for name in names if name in keys]):
            placed |= {name: _select(source, name) for name in known if name not in placed}
        elif len(keys) == 1:
            in_order.append(source)
        elif isinstance(source, list) and keys and keys == [f"arr_{at}" for at in range(len(keys))]:
            in_order += [_select(source, key) for key in keys]
        elif isinstance(source, list):
            raise ArgumentError(
                f"{source[0].tracked.path} has {list_names(source[0].entries)}, but {signature.name}() takes "
                f"{', '.join(map(repr, names))}.\nSay which is which, as in NAME=@FILE:KEY."
            )
    free = [name for name in names if name not in placed]
    if len(in_order) > len(free):
        raise ArgumentError(
            f"{signature.name}() takes {len(names)}, but got {len(placed) + len(in_order)} inputs.{usage}"
        )
    if missing := free[len(in_order) :]:
        raise ArgumentError(f"{signature.name}() got nothing for {', '.join(map(repr, missing))}.{usage}")
    placed |= zip(free, in_order, strict=True)
    return [_argument(name, value, placed[name]) for name, value in zip(names, signature.inputs, strict=True)]


def _select(files: list[File], key: str) -> list[File]:
    return [File(tracked, [pick(entries, key, str(tracked.path))]) for tracked, entries in files]


def _argument(name: str, declared: Value, source: list[File] | Array | complex) -> Column | Array | complex:
    if not isinstance(source, list):
        return Column(name, [Shard(np.asarray(source))]) if np.ndim(source) else source
    shards = []
    for tracked, entries in source:
        entry = entries[0] if len(entries) == 1 else pick(entries, name, str(tracked.path))
        if len(source) == 1 and not entry.shape:
            return entry.array().copy()
        typed = declared.dtype is not None and declared.dtype.itemsize == 1 and declared.dtype.isbuiltin == 2
        shards.append(Shard(entry.typed(declared.dtype) if typed and declared.dtype else entry, tracked))
    return Column(name, shards)
