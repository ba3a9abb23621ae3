"""A tensor in a checkpoint, as matrices whose rows are read on demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import TO_MLIR, Array
from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.kernels.weights.affine import unpacked
from shortrt.kernels.weights.types import GROUP

Rows = Array | slice


class Stored(NamedTuple):
    name: str
    type: str  # as in the table of weight types
    shape: tuple[int, ...]  # [..., rows, length]
    # Some rows of one matrix: numbers, or else the bytes of their blocks. The file's pages leave memory with them.
    read: Callable[[int, Rows], Array]

    @staticmethod
    def of(entry: Entry, is_column: bool = False) -> "Stored":
        """A vector is a column, and so is each row of an entry that `is_column`."""
        shape = (*entry.shape, 1) if is_column or len(entry.shape) < 2 else entry.shape
        shape = (1, *shape) if len(shape) < 2 else shape
        kind = (entry.quantization or TO_MLIR.get(entry.dtype, "untyped")).lower()
        if entry.quantization:
            entry = replace(entry, dtype=np.dtype(np.uint8), shape=(entry.nbytes,), quantization=None)
        lines = math.prod(shape[:-2]), shape[-2], -1
        return Stored(entry.name, kind, shape, lambda matrix, rows: entry.array().reshape(lines)[matrix, rows])

    @staticmethod
    def stack(parts: Sequence["Stored"]) -> "Stored":
        first = parts[0]
        if odd := [part for part in parts if (part.type, part.shape) != (first.type, first.shape)]:
            raise LoadError(f"The weight {odd[0].name!r} has another type or shape than {first.name!r}.")
        return first._replace(shape=(len(parts), *first.shape), read=lambda matrix, rows: parts[matrix].read(0, rows))

    @staticmethod
    def of_mxfp4(blocks: Entry, scales: Entry) -> "Stored":
        """As a folder has it: neighbours share a byte, and the exponents are a tensor of their own."""
        if blocks.shape != (*scales.shape, GROUP // 2) or len(scales.shape) != 3 or blocks.dtype != np.uint8:
            raise LoadError(f"The weights {blocks.name!r} and {scales.name!r} are not in the format MXFP4.")

        def read(matrix: int, rows: Rows) -> Array:
            low, high = np.split(unpacked(blocks.array()[matrix, rows], 4), 2, -1)
            exponents = scales.array()[matrix, rows, :, None].view(np.uint8)
            return np.concatenate([exponents, low | high << 4], -1).reshape(len(low), -1)

        return Stored(blocks.name, "mxfp4", (*scales.shape[:2], scales.shape[2] * GROUP), read)

    def take(self, wanted: Rows) -> "Stored":
        numbers = np.arange(self.shape[-2])[wanted]
        shape = (*self.shape[:-2], len(numbers), self.shape[-1])
        return self._replace(shape=shape, read=lambda matrix, rows: self.read(matrix, numbers[rows]))

    def transposed(self) -> "Stored":
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return self._replace(shape=shape, read=lambda matrix, rows: self.read(matrix, slice(None)).T[rows])

    def floats(self, matrix: int, rows: Rows = slice(None)) -> Array:
        if (data := self.read(matrix, rows)).dtype != np.uint8:
            return data.astype(np.float32)
        import gguf

        return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[self.type.upper()]))
