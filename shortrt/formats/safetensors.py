"""The .safetensors format. Its own library does not tell where a tensor lies, which mapping it needs."""

import json
import struct
from collections.abc import Mapping
from mmap import mmap
from pathlib import Path
from typing import IO

from shortrt.dtypes import BY_NAME, Array
from shortrt.errors import ArgumentError
from shortrt.formats.entry import UNTYPED, Entry, read_exactly
from shortrt.layout.chunks import flat_chunks

_TYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_header(path: Path, file: mmap) -> list[Entry]:
    header = dict(json.loads(read_exactly(file, int.from_bytes(read_exactly(file, 8), "little"))))
    header.pop("__metadata__", None)
    entries = []
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        known = fields["dtype"] in _TYPES
        dtype = BY_NAME[_TYPES[fields["dtype"]]] if known else UNTYPED
        shape = tuple(fields["shape"]) if known else (stop - start,)
        if start < 0:
            raise ValueError(f"{name!r} starts at {start}")
        entries.append(Entry(path, name, dtype, shape, file.tell() + start, stop - start))
    return sorted(entries, key=lambda entry: entry.offset)


def write_safetensors(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write arrays with the widest types first, so that every one is aligned."""
    ordered = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    write_header(file, ordered)
    for array in ordered.values():
        for chunk in flat_chunks(array):
            file.write(chunk.tobytes())


def write_header(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """What comes before the bytes of arrays like these, which must follow in this order."""
    codes, header, at = {name: code for code, name in _TYPES.items()}, {}, 0
    for name, array in arrays.items():
        if name == "__metadata__":
            raise ArgumentError("A .safetensors file keeps the name '__metadata__' for itself.\nUse .npz.")
        if array.dtype.name not in codes:
            raise ArgumentError(f"A .safetensors file cannot hold {name!r}, which is {array.dtype}.\nUse .npz.")
        header[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": (at, at + array.nbytes)}
        at += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    file.write(struct.pack("<Q", len(text)) + text)
