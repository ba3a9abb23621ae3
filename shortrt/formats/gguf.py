"""GGUF files, through the `gguf` package."""

import math
import struct
from mmap import mmap
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shortrt.dtypes import BY_NAME, FROM_MLIR, Array
from shortrt.errors import ArgumentError
from shortrt.formats.entry import Entry

# A damaged count must not be taken for a reason to fill memory. The longest real lists have half a million merges.
_LONGEST_LIST, _MOST_AXES = 1 << 21, 32


class _Header(gguf.GGUFReader):
    """The package's reader, less the tensors' data, so that a truncated file can be told by the name of a tensor."""

    def __init__(self, path: Path, file: mmap) -> None:
        self._file = file
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        # The package's own gives an empty array past the end, and a damaged count then keeps it looping for hours.
        return np.frombuffer(self._file, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            kind, count = struct.unpack_from("<IQ", self._file, orig_offs)
            if count > _LONGEST_LIST:
                raise ValueError(f"a list of {count:,} {gguf.GGUFValueType(kind).name.lower()} values")
            # The package's own makes an array of each number, which takes seconds for a tokenizer's scores.
            if dtype := self.gguf_scalar_to_np.get(kind):
                numbers = self._get(orig_offs + 12, dtype, count)
                return 12 + numbers.nbytes, [numbers], [0], [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(kind)]
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        if odd := [field for field in fields if len(field.parts[3]) > _MOST_AXES]:
            raise ValueError(f"{odd[0].name} has {len(odd[0].parts[3]):,} axes")
        self.places = [(field.name, *(part.tolist() for part in field.parts[3:])) for field in fields]


def read_header(path: Path, file: mmap, metadata: dict[str, Any] | None = None) -> list[Entry]:
    """The tensors. `metadata` is filled with the file's keys and values."""
    if file[4:8] in (b"\0\0\0\2", b"\0\0\0\3"):
        raise ArgumentError(f"{path} is a big-endian GGUF file.\nConvert it with gguf-convert-endian.")
    if (version := int.from_bytes(file[4:8], "little")) not in (2, 3) and len(file) >= 8:
        raise ArgumentError(f"{path} is GGUF version {version}, and only little-endian versions 2 and 3 are known.")
    header, entries = _Header(path, file), []
    if metadata is not None:
        metadata |= {name: field.contents() for name, field in header.fields.items()}
    for name, lengths, (code,), (offset,) in header.places:
        if code not in gguf.GGML_QUANT_SIZES:
            raise ArgumentError(f"{path}:{name} has GGUF type {code}, which is not known.")
        kind, (elements, nbytes) = gguf.GGMLQuantizationType(code).name, gguf.GGML_QUANT_SIZES[code]
        place = tuple(reversed(lengths)), int(header.data_offset) + offset, math.prod(lengths) // elements * nbytes
        dtype = FROM_MLIR.get(kind.lower(), BY_NAME["float32"])
        entries.append(Entry(path, name, dtype, *place, quantization=kind if elements > 1 else None))
    return entries
