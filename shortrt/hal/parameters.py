"""Parameter files: finding their entries, and serving them to IREE."""

import mmap
import os
from collections.abc import Container, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from shortrt.dtypes import Array, DType
from shortrt.errors import ArgumentError, LoadError
from shortrt.formats import arrays
from shortrt.formats.mapping import aligned_block, map_opened, opened, read_into
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.loans import ParameterLoan, reclaim_parameters
from shortrt.hal.runtime import rt

_STEP = 16 << 20


class Entry(NamedTuple):
    """One parameter. Only some sources say what its bytes mean. Pickled programs name this class."""

    data: Array  # uint8; a splat has two axes, and repeats its pattern along the first
    source: str
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    file: mmap.mmap | None = None  # what `data` is a view of


def read_entries(path: Path, wanted: Container[str] | None, mapped: bool) -> dict[str, Entry]:
    """A file's entries. Those that are not `wanted` are only named, and hold no data.

    Unless they are `mapped`, they are copies, and the file may change afterwards.
    """
    reclaim_parameters()
    name, entries = os.fspath(path), {}
    with opened(path) as file:
        contents = map_opened(file)
        kind, listed = _listing(path, contents)
        whole = np.frombuffer(contents, np.uint8)
        # Only a file's own mapping can be dropped from memory and read again.
        mapping = cast(mmap.mmap, contents.obj) if contents.readonly else None
        for each in listed:
            # A program may read the blocks of the other formats as any type.
            dtype, shape = (each.dtype, each.shape) if kind == "safetensors" and not each.untyped else (None, None)
            if wanted is not None and each.name not in wanted:
                entries[each.name] = Entry(np.empty(0, np.uint8), name)
            elif each.pattern:
                pattern = np.frombuffer(each.pattern, np.uint8)
                entries[each.name] = Entry(np.broadcast_to(pattern, (each.nbytes // pattern.size, pattern.size)), name)
            elif mapped or mapping is None:
                entries[each.name] = Entry(whole[each.offset : each.offset + each.nbytes], name, dtype, shape, mapping)
            else:
                entries[each.name] = Entry(_read_aligned(file, each.offset, each.nbytes), name, dtype, shape)
    return entries


def _listing(path: Path, contents: memoryview) -> tuple[str, list[arrays.Entry]]:
    """A file's format and what its header lists, all of which is there."""
    if (kind := arrays.format_of(bytes(contents[:64]))) not in arrays.WEIGHT_FORMATS:
        problem = "is empty" if not contents else f"is not a valid {path.suffix or 'parameter'} file"
        remedy = "Parameters come from .irpa, .safetensors or .gguf files."
        if kind == "npz":
            problem, remedy = "cannot be read as parameters", f"{remedy} In Python, pass dict(np.load(path))."
        raise LoadError(f"{path} {problem}.\n{remedy}")
    assert kind is not None and isinstance(contents.obj, mmap.mmap)
    try:
        listed = arrays.read_weights(path, kind, contents.obj)
    except ArgumentError as error:
        raise LoadError(f"{error}\nDownload or copy it again.") from None
    for each in listed:
        if not each.pattern and not 0 <= each.offset <= each.offset + each.nbytes <= len(contents):
            raise LoadError(
                f"{path} is truncated: the parameter {each.name!r} ends at byte {each.offset + each.nbytes:,}, "
                f"but the file has {len(contents):,}.\nDownload or copy it again."
            )
    return kind, listed


def _read_aligned(file: BufferedReader, offset: int, nbytes: int) -> Array:
    """Not copied from the mapping, which would kill the process if the file shrank meanwhile."""
    data = np.frombuffer(aligned_block(nbytes), np.uint8)[:nbytes]
    file.seek(offset)
    read_into(data.data, file)
    return data


def providers(scopes: Mapping[str, Mapping[str, Entry]], loan: ParameterLoan) -> list[Any]:
    """IREE's providers for these entries, which are `aligned`. Any number of contexts can share them."""
    made = []
    for scope, entries in scopes.items():
        index = rt.ParameterIndex()
        for key, entry in entries.items():
            if entry.data.ndim == 2 and entry.data.size:
                index.add_splat(key, entry.data[0].tobytes(), entry.data.size)
            else:
                index.add_buffer(key, loan.lend(entry.data))
        made.append(index.create_provider(scope=scope))
    return made


def aligned(scopes: Mapping[str, Mapping[str, Entry]]) -> dict[str, dict[str, Entry]]:
    """The same, with aligned copies of the entries that need one. IREE would make its own for every context."""
    entries = [entry for scope in scopes.values() for entry in scope.values()]
    moving = {id(e): e for e in entries if e.data.ndim == 1 and e.data.__array_interface__["data"][0] % ALIGNMENT}
    block = np.frombuffer(aligned_block(sum(entry.data.size + ALIGNMENT for entry in moving.values())), np.uint8)
    placed, at = {}, 0
    for key, entry in moving.items():
        copy = block[at : at + entry.data.size]
        placed[key] = entry._replace(data=copy, file=None)
        at += -(-copy.size // ALIGNMENT) * ALIGNMENT
        for start in range(0, copy.size, _STEP):
            copy[start : start + _STEP] = entry.data[start : start + _STEP]
            if entry.file is not None and hasattr(mmap, "MADV_DONTNEED"):  # else the weights are resident twice
                entry.file.madvise(mmap.MADV_DONTNEED)
    return {name: {key: placed.get(id(e), e) for key, e in scope.items()} for name, scope in scopes.items()}
