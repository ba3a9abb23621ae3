"""Files of arrays: .npy, .npz, .safetensors, .gguf and .irpa, told apart by their contents rather than their names."""

import mmap
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shortrt.errors import ArgumentError
from shortrt.formats import irpa, npy, safetensors
from shortrt.formats.entry import Entry
from shortrt.formats.npy import write_npy, write_npz
from shortrt.formats.safetensors import write_safetensors

__all__ = [
    "Entry",
    "format_of",
    "list_names",
    "pick",
    "read_entries",
    "split_key",
    "write_npy",
    "write_npz",
    "write_safetensors",
]

WEIGHT_FORMATS = ("safetensors", "gguf", "irpa")


def format_of(head: bytes) -> str | None:
    """The format of a file that begins with `head` (64 bytes are enough), if it is an array file."""
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and head[30:39] != b"module.fb":
        return "npz"
    if head[:4] in (b"GGUF", b"IRPA"):
        return head[:4].decode().lower()
    return "safetensors" if head[4:9] == b"\0\0\0\0{" else None


def read_entries(path: str | os.PathLike[str]) -> list[Entry]:
    """The arrays in a file, in the order stored. Only headers are read here: see `Entry.array` and `Entry.chunks`.

    A .npy file can hold several arrays, one after another. Raises ArgumentError for any file that cannot be read.
    """
    path = Path(path)
    with _reading(path), open(path, "rb") as file:
        kind, size = format_of(head := file.read(64)), os.fstat(file.fileno()).st_size
        if kind is None:
            raise ArgumentError(f"{path} {_not_an_array_file(head)}.")
        file.seek(0)
        if kind in WEIGHT_FORMATS:
            entries = read_weights(path, kind, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        else:
            entries = (npy.read_npy if kind == "npy" else npy.read_npz)(path, file)
    for entry in entries:
        entry.check(size)
    return entries


def read_metadata(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """A GGUF file's keys and values, and its tensors by name."""
    from shortrt.formats import gguf

    with _reading(path), open(path, "rb") as file:
        if (kind := format_of(head := file.read(64))) != "gguf":
            problem = (
                _not_an_array_file(head) if kind is None and head[:7] in (b"", b"version") else "is not a .gguf file"
            )
            raise ArgumentError(f"{path} {problem}.\nGive a .gguf file, or the folder of a Hugging Face model.")
        data, metadata = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dict[str, Any]()
        entries = gguf.read_header(path, data, metadata)
    for entry in entries:
        entry.check(len(data))
    return metadata, {entry.name: entry for entry in entries}


def read_weights(path: Path, kind: str, file: mmap.mmap) -> list[Entry]:
    """What the header of a file in one of `WEIGHT_FORMATS` lists, whether or not the data is all there."""
    file.seek(0)
    with _reading(path):
        if kind == "gguf":
            from shortrt.formats import gguf  # slow to import

            return gguf.read_header(path, file)
        return irpa.read_header(path, file) if kind == "irpa" else safetensors.read_header(path, file)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from None
    except ArgumentError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, EOFError, struct.error) as error:
        raise ArgumentError(f"{path} is truncated or damaged: its header is unreadable ({error}).") from None


def split_key(path: str) -> tuple[str, str | None]:
    """`weights.npz:key` as its two parts. Either may hold a colon, so the file that exists decides."""
    if not os.path.exists(path):
        for colon in re.finditer(":", path):
            if os.path.isfile(path[: colon.start()]):
                return path[: colon.start()], path[colon.end() :]
    return path, None


def list_names(entries: Sequence[Entry]) -> str:
    return (", ".join(repr(entry.name) for entry in entries[:12]) or "nothing") + (", …" if len(entries) > 12 else "")


def pick(entries: Sequence[Entry], key: str, path: str) -> Entry:
    """The array named `key` among those of the file `path`."""
    entry = next((entry for entry in entries if entry.name == key), None)
    if entry is None:
        raise ArgumentError(f"{path} has no array {key!r}.\nIt has: {list_names(entries)}.")
    return entry


def _not_an_array_file(head: bytes) -> str:
    if not head:
        return "is empty"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer.\nFetch the file itself with `git lfs pull`"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "is a pickle, which can run code and is never loaded.\nSave the array with np.save"
    return "is not a .npy, .npz, .safetensors, .gguf or .irpa file"
