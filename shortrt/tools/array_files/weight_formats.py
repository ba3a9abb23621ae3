"""The headers of .safetensors, .gguf and .irpa files.

Their own libraries load whole tensors, or drop their types, and this needs only to know where each one lies.
"""

import json
import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from shortrt.arrays.summary import flat_chunks
from shortrt.dtypes import TO_HAL, Array, DType
from shortrt.errors import ArgumentError
from shortrt.tools.array_files.entry import Entry

_BY_NAME = {dtype.name: dtype for dtype in TO_HAL}
_UNTYPED = np.dtype("V1")
_SAFETENSORS = {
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
_GGUF_PLAIN = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16",
}  # fmt: skip
# The name of a block format, the elements in a block, and its bytes.
_GGUF_BLOCKS = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 40), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36),
}  # fmt: skip
_GGUF_VALUES = dict(enumerate("BbHhIif?  Qqd"))  # struct codes by type; 8 is a string and 9 an array
_IRPA_SPLAT, _IRPA_DATA, _IRPA_EXTERNAL = 1, 2, 3


def _read(file: BinaryIO, nbytes: int) -> bytes:
    data = file.read(nbytes) if nbytes < 4096 or nbytes <= os.fstat(file.fileno()).st_size else b""
    if len(data) < nbytes:
        raise EOFError("it is cut short")
    return data


def _unpack(file: BinaryIO, codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", _read(file, struct.calcsize(f"<{codes}")))


def read_safetensors(path: Path, file: BinaryIO) -> list[Entry]:
    header = dict(json.loads(_read(file, *_unpack(file, "Q"))))
    header.pop("__metadata__", None)
    entries = []
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        known = fields["dtype"] in _SAFETENSORS
        dtype = _BY_NAME[_SAFETENSORS[fields["dtype"]]] if known else _UNTYPED
        shape = tuple(fields["shape"]) if known else (stop - start,)
        if start < 0:
            raise ValueError(f"{name!r} starts at {start}")
        entries.append(Entry(path, name, dtype, shape, file.tell() + start, stop - start))
    return sorted(entries, key=lambda entry: entry.offset)


def write_safetensors(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write arrays with the widest types first, so that every one is aligned."""
    codes = {name: code for code, name in _SAFETENSORS.items()}
    ordered = sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize)
    header, at = {}, 0
    for name, array in ordered:
        if array.dtype.name not in codes:
            raise ArgumentError(f"A .safetensors file cannot hold {name!r}, which is {array.dtype}.\nUse .npz.")
        header[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": (at, at + array.nbytes)}
        at += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, array in ordered:
        for chunk in flat_chunks(array):
            file.write(chunk.tobytes())


def read_gguf(path: Path, file: BinaryIO) -> list[Entry]:
    _, version, tensor_count, value_count = _unpack(file, "4sIQQ")
    if version not in (2, 3):
        raise ArgumentError(f"{path} is GGUF version {version}, and only little-endian versions 2 and 3 are known.")
    settings = {_gguf_text(file): _gguf_value(file, *_unpack(file, "I")) for _ in range(value_count)}
    tensors = []
    for _ in range(tensor_count):
        name = _gguf_text(file)
        *lengths, kind, offset = _unpack(file, f"{_unpack(file, 'I')[0]}QIQ")
        tensors.append((name, tuple(reversed(lengths)), kind, offset))  # GGUF lists the innermost axis first
    start = file.tell() + -file.tell() % (settings.get("general.alignment") or 32)
    entries = []
    for name, shape, kind, offset in tensors:
        if kind in _GGUF_PLAIN:
            dtype = _BY_NAME[_GGUF_PLAIN[kind]]
            entries.append(Entry(path, name, dtype, shape, start + offset, math.prod(shape) * dtype.itemsize))
        elif kind in _GGUF_BLOCKS:
            block, elements, nbytes = _GGUF_BLOCKS[kind]
            nbytes *= math.prod(shape) // elements
            entries.append(Entry(path, name, _BY_NAME["float32"], shape, start + offset, nbytes, quantization=block))
        else:
            raise ArgumentError(f"{path}:{name} has GGUF type {kind}, which is not known.")
    return entries


def _gguf_text(file: BinaryIO) -> str:
    return _read(file, *_unpack(file, "Q")).decode(errors="replace")


def _gguf_value(file: BinaryIO, kind: int) -> Any:
    """One setting. Arrays, which hold whole vocabularies, are skipped."""
    if kind == 8:
        return _gguf_text(file)
    if kind != 9:
        return _unpack(file, _GGUF_VALUES[kind])[0]
    kind, count = _unpack(file, "IQ")
    for _ in range(count):
        _gguf_value(file, kind)
    return None


def read_irpa(path: Path, file: BinaryIO) -> list[Entry]:
    """Every archive in the file: each header gives the distance to the next."""
    entries, base = [], 0
    while True:
        file.seek(base)
        magic, major, following, count, table, texts, storage = _unpack(file, "4sH10xQ8xQQ8xQ8xQ")
        if (magic, major) != (b"IRPA", 0):
            raise ArgumentError(f"{path} holds a parameter archive of version {major}, and only 0 is known.")
        at = base + table
        for _ in range(count):
            file.seek(at)
            size, kind, *spans = _unpack(file, "QI8xQQQQ8x")
            if size < file.tell() - at:
                raise ValueError("an entry is too short")
            at += size + -size % 16
            if kind in (_IRPA_SPLAT, _IRPA_DATA):
                entries.append(_irpa_entry(path, file, kind, spans, base + texts, base + storage))
            elif kind == _IRPA_EXTERNAL:
                raise ArgumentError(f"{path} refers to other files.\nPack them in with iree-convert-parameters.")
        if not following:
            return entries
        base += following


def _irpa_entry(path: Path, file: BinaryIO, kind: int, spans: list[int], texts: int, storage: int) -> Entry:
    if kind == _IRPA_SPLAT:
        nbytes, pattern, length = _unpack(file, "Q16sB")
        if length not in (1, 2, 4, 8, 16):
            raise ValueError(f"a splat's pattern has {length} bytes")
        offset, pattern = 0, pattern[:length]
    else:
        (offset, nbytes), pattern = _unpack(file, "QQ"), None
    file.seek(texts + spans[0])
    name = _read(file, spans[1]).decode(errors="replace")
    file.seek(texts + spans[2])
    dtype, shape = _irpa_type(_read(file, spans[3]), nbytes)
    return Entry(path, name, dtype, shape, storage + offset, nbytes, pattern=pattern)


def _irpa_type(metadata: bytes, nbytes: int) -> tuple[DType, tuple[int, ...]]:
    """The type that iree.runtime and iree-turbine record beside an entry. The format itself has none."""
    try:
        fields = json.loads(metadata.partition(b":")[2])
        dtype, shape = _BY_NAME[fields["dtype"].removeprefix("torch.")], tuple(map(int, fields["shape"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        return _UNTYPED, (nbytes,)
    return (dtype, shape) if math.prod(shape) * dtype.itemsize == nbytes else (_UNTYPED, (nbytes,))
