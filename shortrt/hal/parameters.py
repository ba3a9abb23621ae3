"""Parameter files: finding their entries, and serving them to IREE."""

import json
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.dtypes import FROM_MLIR, Array, DType
from shortrt.errors import LoadError
from shortrt.hal.allocation import ALIGNMENT
from shortrt.hal.mapping import aligned_block, map_file
from shortrt.hal.runtime import FAILURES, reason, rt

SAFETENSORS_DTYPES: dict[str, DType] = {
    **{name.upper(): FROM_MLIR[name] for name in ("f16", "bf16", "f32", "f64")},
    **{f"{sign}{bits}": np.dtype(f"{sign.lower()}{bits // 8}") for sign in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": FROM_MLIR["i1"],
    "C64": FROM_MLIR["complex<f32>"],
    "F8_E4M3": FROM_MLIR["f8E4M3FN"],
    "F8_E5M2": FROM_MLIR["f8E5M2"],
}
_STEP = 16 << 20


class Entry(NamedTuple):
    """One parameter. Only some sources say what its bytes mean."""

    data: Array  # uint8; a splat has two axes, and repeats its pattern along the first
    source: str
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    file: mmap.mmap | None = None  # what `data` is a view of


def read_entries(path: str | os.PathLike[str]) -> dict[str, Entry]:
    """A file's entries, with none of their data read yet."""
    contents, name = map_file(path), os.fspath(path)
    magic = bytes(contents[:4])
    if magic in (b"IRPA", b"GGUF"):
        places = _index_with_iree(contents, magic.decode().lower(), name)
    elif bytes(contents[8:9]) == b"{":
        places = _index_safetensors(contents, name)
    else:
        problem = "is empty" if not contents else f"is not a valid {Path(name).suffix or 'parameter'} file"
        remedy = "Parameters come from .irpa, .safetensors or .gguf files."
        if name.lower().endswith(".npz"):
            problem, remedy = "cannot be mapped as parameters", f"{remedy} In Python, pass dict(np.load(path))."
        raise LoadError(f"{name} {problem}.\n{remedy}")
    data, entries = np.frombuffer(contents, np.uint8), {}
    # Only a file's own mapping can be dropped from memory and read again.
    file = contents.obj if contents.readonly and isinstance(contents.obj, mmap.mmap) else None
    for key, (at, nbytes, dtype, shape) in places.items():
        if isinstance(at, bytes):
            entries[key] = Entry(np.broadcast_to(np.frombuffer(at, np.uint8), (nbytes // len(at), len(at))), name)
        elif at + nbytes > len(data):
            raise LoadError(
                f"{name} is truncated: the parameter {key!r} ends at byte {at + nbytes:,}, "
                f"but the file has {len(data):,}.\nDownload or copy it again."
            )
        else:
            entries[key] = Entry(data[at : at + nbytes], name, dtype, shape, file)
    return entries


_Places = dict[str, tuple[int | bytes, int, DType | None, tuple[int, ...] | None]]  # offset or splat pattern, size


def _index_safetensors(contents: memoryview, name: str) -> _Places:
    start = 8 + int.from_bytes(contents[:8], "little")
    places: _Places = {}
    try:
        for key, facts in json.loads(bytes(contents[8 : min(start, 100 << 20)])).items():
            if key != "__metadata__":
                begin, end = map(int, facts["data_offsets"])
                if not 0 <= begin <= end:
                    raise ValueError(key)
                places[key] = start + begin, end - begin, SAFETENSORS_DTYPES.get(facts["dtype"]), tuple(facts["shape"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise LoadError(f"{name} is truncated or damaged: its header is unreadable.\nDownload it again.") from None
    return places


def _index_with_iree(contents: memoryview, kind: str, name: str) -> _Places:
    def index(memory: Any) -> _Places:
        found = rt.ParameterIndex()
        found.load_from_file_handle(rt.FileHandle.wrap_memory(memory), kind)
        return {
            key: (entry.splat_pattern if entry.is_splat else entry.file_storage[1], entry.length, None, None)
            for key, entry in found.items()
        }

    try:
        return index(contents)
    except FAILURES as error:
        problem = reason(error)
    # IREE refuses a truncated file without naming a key. Given the header and untouched room, it lists them all.
    try:
        roomy = aligned_block(len(contents) + (2 << 30))
        roomy.write(contents[:_STEP])
        places = index(roomy)
        if any(isinstance(at, int) and at + nbytes > len(contents) for at, nbytes, *_ in places.values()):
            return places
    except (*FAILURES, OSError):
        pass
    raise LoadError(f"{name} is truncated or damaged: {problem}.\nDownload or copy it again.")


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
