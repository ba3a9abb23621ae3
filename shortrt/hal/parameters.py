"""Parameter files: finding their entries, and serving them to IREE."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.dtypes import Array, DType
from shortrt.errors import ArgumentError, LoadError
from shortrt.formats.arrays import WEIGHT_FORMATS, format_of, read_weights
from shortrt.formats.mapping import aligned_block, map_file
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.runtime import rt

_STEP = 16 << 20


class Entry(NamedTuple):
    """One parameter. Only some sources say what its bytes mean. Pickled programs name this class."""

    data: Array  # uint8; a splat has two axes, and repeats its pattern along the first
    source: str
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    file: mmap.mmap | None = None  # what `data` is a view of


def read_entries(path: str | os.PathLike[str]) -> dict[str, Entry]:
    """A file's entries, with none of their data read yet."""
    contents, name = map_file(path), os.fspath(path)
    if (kind := format_of(bytes(contents[:64]))) not in WEIGHT_FORMATS:
        problem = "is empty" if not contents else f"is not a valid {Path(name).suffix or 'parameter'} file"
        remedy = "Parameters come from .irpa, .safetensors or .gguf files."
        if kind == "npz":
            problem, remedy = "cannot be mapped as parameters", f"{remedy} In Python, pass dict(np.load(path))."
        raise LoadError(f"{name} {problem}.\n{remedy}")
    assert kind is not None and isinstance(contents.obj, mmap.mmap)
    try:
        listed = read_weights(Path(path), kind, contents.obj)
    except ArgumentError as error:
        raise LoadError(f"{error}\nDownload or copy it again.") from None
    data, entries = np.frombuffer(contents, np.uint8), {}
    # Only a file's own mapping can be dropped from memory and read again.
    file = contents.obj if contents.readonly else None
    for each in listed:
        if each.pattern:
            pattern = np.frombuffer(each.pattern, np.uint8)
            entries[each.name] = Entry(np.broadcast_to(pattern, (each.nbytes // pattern.size, pattern.size)), name)
        elif not 0 <= each.offset <= (end := each.offset + each.nbytes) <= len(data):
            raise LoadError(
                f"{name} is truncated: the parameter {each.name!r} ends at byte {each.offset + each.nbytes:,}, "
                f"but the file has {len(data):,}.\nDownload or copy it again."
            )
        else:  # A program may read the blocks of the other formats as any type.
            dtype, shape = (each.dtype, each.shape) if kind == "safetensors" and not each.untyped else (None, None)
            entries[each.name] = Entry(data[each.offset : end], name, dtype, shape, file)
    return entries


def providers(scopes: Mapping[str, Mapping[str, Entry]]) -> list[Any]:
    """IREE's providers for these entries. Any number of contexts can share them."""
    placed = _aligned([entry for entries in scopes.values() for entry in entries.values()])
    made = []
    for scope, entries in scopes.items():
        index = rt.ParameterIndex()
        for key, entry in entries.items():
            if entry.data.ndim == 2 and entry.data.size:
                index.add_splat(key, entry.data[0].tobytes(), entry.data.size)
            else:
                index.add_buffer(key, placed.get(id(entry), entry.data))
        made.append(index.create_provider(scope=scope))
    return made


def _aligned(entries: list[Entry]) -> dict[int, Array]:
    """Aligned copies of the entries that need one, by id. IREE would make its own for every context."""
    moving = {id(e): e for e in entries if e.data.ndim == 1 and e.data.__array_interface__["data"][0] % ALIGNMENT}
    block = np.frombuffer(aligned_block(sum(entry.data.size + ALIGNMENT for entry in moving.values())), np.uint8)
    placed, at = {}, 0
    for key, entry in moving.items():
        placed[key] = copy = block[at : at + entry.data.size]
        at += -(-copy.size // ALIGNMENT) * ALIGNMENT
        for start in range(0, copy.size, _STEP):
            copy[start : start + _STEP] = entry.data[start : start + _STEP]
            if entry.file is not None and hasattr(mmap, "MADV_DONTNEED"):  # else the weights are resident twice
                entry.file.madvise(mmap.MADV_DONTNEED)
    return placed
