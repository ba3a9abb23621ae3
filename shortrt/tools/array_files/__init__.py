"""Files of arrays: .npy, .npz, .safetensors, .gguf and .irpa, told apart by their contents rather than their names."""

import os
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from shortrt.errors import ArgumentError
from shortrt.tools.array_files import numpy_formats, weight_formats
from shortrt.tools.array_files.entry import Entry
from shortrt.tools.array_files.numpy_formats import write_npy, write_npz
from shortrt.tools.array_files.weight_formats import write_safetensors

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

_READERS: dict[str, Callable[[Path, BinaryIO], list[Entry]]] = {
    "npy": numpy_formats.read_npy,
    "npz": numpy_formats.read_npz,
    "safetensors": weight_formats.read_safetensors,
    "gguf": weight_formats.read_gguf,
    "irpa": weight_formats.read_irpa,
}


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
    try:
        with open(path, "rb") as file:
            head = file.read(64)
            kind = format_of(head)
            if kind is None:
                raise ArgumentError(f"{path} {_not_an_array_file(head)}.")
            file.seek(0)
            entries = _READERS[kind](path, file)
            size = os.fstat(file.fileno()).st_size
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from None
    except ArgumentError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, EOFError, struct.error) as error:
        raise ArgumentError(f"{path} is truncated or damaged: its header is unreadable ({error}).") from None
    for entry in entries:
        entry.check(size)
    return entries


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
