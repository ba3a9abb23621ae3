"""Reading the values of --input and --expected_output, as far as is possible before the signature is known."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.formats.arrays import Entry, format_of, pick, read_entries, split_key
from shortrt.tools.literals import TensorType, from_bytes, is_type, parse_type, parse_values


class Tensor(NamedTuple):
    array: Array
    signless: bool = False
    opaque: bool = False  # its bits may be read as any type of their width

    @staticmethod
    def typed(array: Array, tensor: TensorType) -> "Tensor":
        return Tensor(array, tensor.signless, tensor.element.startswith("*"))


class Random(NamedTuple):
    """Random values, of the signature's type unless one is given."""

    type: TensorType | None = None
    bounds: tuple[str, str] | None = None


class Archive(NamedTuple):
    """A file of named arrays, to be matched with the signature."""

    entries: list[Entry]
    ordered: bool


class Given(NamedTuple):
    """One value. A str is a bare number, whose type is the signature's, and None is `(null)` or `(ignored)`."""

    flag: str  # as typed, for messages
    name: str | None
    value: Tensor | Random | Archive | str | None
    is_buffer: bool = False


def read_values(flag: str, texts: Sequence[str], cleanup: ExitStack) -> list[Given]:
    """Read every use of one flag. `+file` and `*file` go on from where the last read of that file stopped."""
    reader = _Reader(cleanup)
    values = []
    for text in texts:
        typed = f"{flag}={text if len(text) < 200 else text[:60] + '…'}"
        try:
            name, rest = _split_name(text.strip())
            is_buffer = rest.startswith("&")
            values += [Given(typed, name, value, is_buffer) for value in reader.read(rest.removeprefix("&"))]
        except ArgumentError as error:
            raise ArgumentError(f"{typed}: {error}") from None
    reader.check_raw_files_used_up()
    return values


def _split_name(text: str) -> tuple[str | None, str]:
    head, equals, rest = text.partition("=")
    if not equals or is_type(head) or re.match(r"[@+*&]|[-0-9?]+\s*x|$", head):
        return None, text
    return head.strip(), rest.strip()


def _random(text: str, tensor: TensorType | None) -> Random | None:
    match = re.fullmatch(r"random(?:\(\s*([^,\s]+)\s*,\s*([^,\s]+)\s*\))?", text)
    return Random(tensor, (match[1], match[2]) if match[1] else None) if match else None


class _Reader:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._copies: dict[str, str] = {}
        self._next_array: dict[str, int] = {}
        self._next_byte: dict[str, int] = {}
        self._raw_reads: dict[str, tuple[int, str]] = {}  # the furthest byte read from each file, and as what

    def read(self, text: str) -> Iterator[Tensor | Random | Archive | str | None]:
        head, equals, rest = (part.strip() for part in text.partition("="))
        if not text:
            raise ArgumentError("no value is given.")
        if text in ("(null)", "(ignored)"):
            yield None
        elif text[0] in "@+*" and not is_type(head) and not re.fullmatch(r"\+[0-9.eE+-]+", text):
            yield from self._arrays(text[0], text[1:])
        elif not equals and os.path.isfile(text):
            raise ArgumentError(f"a file needs an @ before its name.\nWrite @{text}.")
        elif re.fullmatch(r"0x[0-9a-f]+", text):  # 0xf32 is a number or an empty tensor, as the signature says
            yield text
        elif not equals and not is_type(head) and not re.match(r"[1-9?][0-9]*x", text):
            yield _random(text, None) or text
        else:
            tensor = parse_type(head)
            if rest[:1] in ("@", "+"):
                yield Tensor.typed(self._raw(tensor, rest[0], rest[1:]), tensor)
            else:
                yield _random(rest, tensor) or Tensor.typed(parse_values(tensor, rest), tensor)

    def _arrays(self, mode: str, path: str) -> Iterator[Tensor | Archive]:
        path, key = split_key(path)
        entries = read_entries(self._seekable(path))
        with open(self._seekable(path), "rb") as file:
            kind = format_of(file.read(64))
        if key is not None:
            yield Tensor(pick(entries, key, path).array())
        elif kind != "npy":
            yield Archive(entries, ordered=kind == "npz")
        else:
            start = 0 if mode == "@" else self._next_array.get(path, 0)
            stop = self._next_array[path] = len(entries) if mode == "*" else start + 1
            if stop > len(entries):
                raise ArgumentError(f"{path} has no more arrays after its first {len(entries)}.")
            yield from (Tensor(entry.array()) for entry in entries[start:stop])

    def _raw(self, tensor: TensorType, mode: str, path: str) -> Array:
        try:
            with open(self._seekable(path), "rb") as file:
                kind, size = format_of(file.read(64)), os.fstat(file.fileno()).st_size
        except OSError as error:
            raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
        # Only .npy's signature is too long to turn up in raw data by chance.
        if kind == "npy" or (kind and path.lower().endswith(kind)):
            raise ArgumentError(
                f"{path} is a .{kind} file, whose header would be read as values.\n"
                f"It carries its own type: write just @{path}."
            )
        start = 0 if mode == "@" else self._next_byte.get(path, 0)
        stop = self._next_byte[path] = start + tensor.nbytes
        if stop > size:
            raise ArgumentError(
                f"{tensor} takes {tensor.nbytes:,} bytes, but {path} has {size - start:,}{' left' if start else ''}."
            )
        self._raw_reads[path] = max(self._raw_reads.get(path, (0, "")), (stop, str(tensor)))
        stored = Entry(Path(self._seekable(path)), "", np.dtype(np.uint8), (tensor.nbytes,), start, tensor.nbytes)
        return from_bytes(tensor, stored.array())

    def check_raw_files_used_up(self) -> None:
        """Bytes left over mean that the shape or the type is not the one that the file was written with."""
        for path, (used, tensor) in self._raw_reads.items():
            if (size := os.path.getsize(self._seekable(path))) != used:
                raise ArgumentError(
                    f"{path} has {size:,} bytes, but reading it as {tensor} ends after {used:,}.\n"
                    "Check the shape and the element type."
                )

    def _seekable(self, path: str) -> str:
        """The path itself or, for a pipe such as /dev/stdin, that of a copy."""
        if path not in self._copies and Path(path).is_fifo():
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
            self._copies[path] = os.path.join(folder, os.path.basename(path))
            with open(path, "rb") as pipe, open(self._copies[path], "wb") as copy:
                shutil.copyfileobj(pipe, copy)
        return self._copies.get(path, path)
