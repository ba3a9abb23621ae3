"""Finding a model's external data without importing onnx, since every cache hit has to."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shortrt.errors import CompileError

# The fields of onnx.proto that lead to a tensor's external data: message -> field number -> message.
_SCHEMA = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
GRAPH, WEIGHTS = 7, 5  # the fields of a model and of a graph
_KEY = b"location"
_QUICK_TO_SEARCH = 4096


def source_files(path: Path) -> list[Path]:
    """The model's file, then every file that holds external data of it."""
    locations: dict[str, None] = {}
    # A damaged file is for the importer to describe.
    with (
        suppress(ValueError, IndexError, KeyError, RecursionError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        locations = dict.fromkeys(_locations(data, "model", 0, len(data)))
    return [path, *(data_file(path, location) for location in locations)]


def data_file(model: Path, location: str) -> Path:
    """Where external data lies. The file may be a link, as in Hugging Face's cache, but not be named from outside."""
    if os.path.isabs(location) or ".." in PurePosixPath(location.replace("\\", "/")).parts or "\0" in location:
        raise CompileError(
            f"{model} names {location!r} as its external data, which is outside its folder.\n"
            "Save the model again with its data beside it."
        )
    return model.parent / location


def _locations(data: mmap.mmap, message: str, start: int, end: int) -> Iterator[str]:
    if end - start < _QUICK_TO_SEARCH and data.find(_KEY, start, end) < 0:
        return
    if message == "entry":
        entry = {number: data[first:last] for number, _, first, last in fields(data, start, end)}
        if entry[1] == _KEY:
            yield entry[2].decode()
        return
    for number, _, first, last in fields(data, start, end):
        if inner := _SCHEMA[message].get(number):
            yield from _locations(data, inner, first, last)


def fields(data: mmap.mmap | bytes, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each length-delimited field of a protobuf message: its number, its start, and the range of its contents."""
    while (start := position) < end:
        tag, position = varint(data, position)
        if tag & 7 in (0, 2):
            value, position = varint(data, position)
            if tag & 7 == 2:
                if position + value > end:
                    raise ValueError("a field runs past the end of its message")
                yield tag >> 3, start, position, position + value
                position += value
        else:
            position += {1: 8, 5: 4}[tag & 7]


def varint(data: mmap.mmap | bytes, position: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        byte = data[position + i]
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, position + i + 1
    raise ValueError("not a varint")
