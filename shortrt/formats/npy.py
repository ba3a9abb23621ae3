"""NumPy's .npy and .npz.

`np.load` cannot map an array that follows another in a file or lies in a .npz, and fails on some ml_dtypes that
`np.save` writes, so the header is parsed here.
"""

import ast
import math
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, BinaryIO

import ml_dtypes
import numpy as np

from shortrt.dtypes import TO_HAL, Array, DType
from shortrt.errors import ArgumentError
from shortrt.formats.entry import Entry, zip_errors
from shortrt.layout.chunks import flat_chunks

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16
# What np.save writes for the ml_dtypes. No other type is two opaque bytes, but one byte could be any fp8 or int4.
_ML_DTYPES = {"V2": ml_dtypes.bfloat16, "f1": ml_dtypes.float8_e5m2}


def read_npy(path: Path, file: BinaryIO) -> list[Entry]:
    size = os.fstat(file.fileno()).st_size
    entries: list[Entry] = []
    while file.tell() < size:
        entries.append(entry := _read_header(path, "", file))
        entry.check(size)
        file.seek(entry.offset + entry.nbytes)
    return entries if len(entries) == 1 else [replace(e, name=f"arr_{i}") for i, e in enumerate(entries)]


def read_npz(path: Path, file: BinaryIO) -> list[Entry]:
    import zipfile  # slow to import

    entries = []
    with zip_errors(path), zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.is_dir() or info.filename.startswith("__MACOSX/"):
                continue
            if not info.filename.lower().endswith(".npy"):
                raise ArgumentError(
                    f"{path} is a zip file but no .npz: it holds {info.filename!r}.\n"
                    "If it is a PyTorch checkpoint, save the tensors as .safetensors."
                )
            with archive.open(info) as member:
                entry = _read_header(path, info.filename[:-4], member)
            entry.check(info.file_size)
            if info.compress_type == zipfile.ZIP_STORED:
                file.seek(info.header_offset + 26)
                start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                entries.append(replace(entry, offset=start + entry.offset))
            else:
                entries.append(replace(entry, member=info.filename))
    return entries


def write_npy(file: IO[bytes], array: Array) -> None:
    """Write one array as `np.save` does, but so that `np.load` can open it whatever its type."""
    native = array.dtype.isbuiltin != 2
    descr = array.dtype.str if native else f"|V{array.dtype.itemsize}"
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": array.shape})
    for chunk in flat_chunks(array):
        file.write(chunk.tobytes())


def write_npz(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)


def _read_header(path: Path, name: str, file: IO[bytes]) -> Entry:
    start = file.tell()
    magic, major, _ = struct.unpack("<6sBB", file.read(8).ljust(8))
    if magic != _MAGIC:
        raise ArgumentError(f"{path} is damaged: what starts at byte {start:,} is not an array.")
    if major not in (1, 2, 3):
        raise ArgumentError(f"{path} is in .npy format {major}, and only 1 to 3 are known.")
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    text = file.read(min(length, _LONGEST_HEADER)).decode("utf-8" if major == 3 else "latin-1")
    if len(text.encode()) < length:
        raise EOFError("it is cut short")
    try:
        header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))  # Python 2 wrote 3L
    except (SyntaxError, MemoryError):
        raise ValueError("it is not a dictionary") from None
    dtype, shape = _dtype(f"{path}:{name}" if name else str(path), header["descr"]), tuple(header["shape"])
    if not all(type(n) is int for n in shape):
        raise ValueError(f"its shape is {shape}")
    nbytes = math.prod(shape) * dtype.itemsize
    return Entry(path, name, dtype, shape, file.tell(), nbytes, fortran=bool(header["fortran_order"]))


def _dtype(where: str, descr: object) -> DType:
    if not isinstance(descr, str):
        raise ArgumentError(f"{where} holds records, which a device cannot.\nSave each field as an array of its own.")
    code = descr.lstrip("<>|=")
    if code.startswith("O"):
        raise ArgumentError(
            f"{where} holds pickled Python objects, which can run code and are never loaded.\n"
            "Save it as one numeric array, such as np.save(path, np.asarray(x, np.float32))."
        )
    if code == "V1":
        return np.dtype("V1")
    dtype: DType = np.dtype(_ML_DTYPES.get(code, descr))
    if code == "V2" and descr[0] == ">":
        return dtype.newbyteorder(">")
    if (dtype if dtype.isnative else dtype.newbyteorder()) not in TO_HAL:
        raise ArgumentError(f"{where} holds {dtype}, which a device cannot.\nSave it as numbers of 64 bits or fewer.")
    return dtype
