"""The rows of one input, which may lie in many files, and reading a range of them in bounded memory."""

import bisect
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import IO, Any, NamedTuple

import numpy as np

from shortrt.dtypes import Array, DType, as_dtype, describe
from shortrt.errors import ArgumentError
from shortrt.formats.arrays import Entry
from shortrt.tools.batch.hashing import Tracked, hash_array


class Shard(NamedTuple):
    """Consecutive rows: an array in a file, or one in memory."""

    data: Entry | Array
    file: Tracked | None = None

    def __str__(self) -> str:
        return str(self.data) if self.file else "the array given"

    def record(self) -> dict[str, Any]:
        if isinstance(self.data, Entry) and self.file:
            where = {"path": str(self.file.path), "key": self.data.name, "sha256": self.file.sha256}
            return where | {"rows": self.data.shape[0]}
        return {"path": None, "key": "", "sha256": hash_array(np.asarray(self.data)), "rows": self.data.shape[0]}


class Column:
    """Shards of one type, joined along their first axis."""

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        self.name, self.shards = name, shards
        first = shards[0]
        self.dtype, self.row_shape = _dtype(first), first.data.shape[1:]
        for shard in shards:
            if not shard.data.shape:
                raise ArgumentError(f"Input {name!r}: {shard} is a single number, and so has no rows.")
            if (_dtype(shard), shard.data.shape[1:]) != (self.dtype, self.row_shape):
                raise ArgumentError(
                    f"The shards of input {name!r} disagree: {first} is {describe(self.dtype, first.data.shape)}, "
                    f"but {shard} is {describe(_dtype(shard), shard.data.shape)}.\nOnly the first axis may differ."
                )
        self.starts = [0, *accumulate(shard.data.shape[0] for shard in shards)]
        self.rows = self.starts[-1]

    def record(self) -> dict[str, Any]:
        shards = [shard.record() for shard in self.shards]
        return {"name": self.name, "dtype": self.dtype.name, "shape": [self.rows, *self.row_shape], "shards": shards}


def _dtype(shard: Shard) -> DType:
    if isinstance(shard.data, Entry) and shard.data.untyped:
        raise ArgumentError(f"Neither {shard} nor the program says what its elements are.\nSave it as .safetensors.")
    return as_dtype(shard.data.dtype)


class Reader:
    """Reads a column with one file open at a time, for one thread at a time.

    It reads where it could map: mapped pages count as the process's memory, and a file that shrinks under a mapping
    kills the process. Ranges should ascend, since going back in a compressed file starts it over.
    """

    def __init__(self, column: Column) -> None:
        self._column = column
        self._cleanup = ExitStack()
        self._entry: Entry | None = None
        self._source: IO[bytes] | Array | None = None

    def read(self, start: int, into: Array) -> None:
        """Fill the contiguous array `into` with the rows from `start` on."""
        starts = self._column.starts
        while len(into):
            at = bisect.bisect_right(starts, start) - 1
            (data, file), first = self._column.shards[at], start - starts[at]
            part = into[: starts[at + 1] - start]
            if isinstance(data, Entry) and file:
                file.check()
                self._read_entry(data, first, part)
                file.check()
            else:
                part[...] = np.asarray(data)[first : first + len(part)]
            start, into = start + len(part), into[len(part) :]

    def _read_entry(self, entry: Entry, first: int, into: Array) -> None:
        if entry.fortran and entry.member is None:  # its rows are scattered, so it is mapped, but only briefly
            into[...] = entry.array()[first : first + len(into)]
            return
        if entry is not self._entry:
            self.close()
            streams = not (entry.fortran or entry.pattern or entry.quantization)
            self._source = self._cleanup.enter_context(entry._open()) if streams else entry.array()
            self._entry = entry
        source: Any = self._source
        if isinstance(source, np.ndarray):
            into[...] = source[first : first + len(into)]
            return
        memory = into.reshape(-1).view(np.uint8)
        try:
            source.seek(entry.offset + first * (entry.nbytes // entry.shape[0]))
            if source.readinto(memory.data) != memory.size:
                raise ArgumentError(f"{entry} is truncated.\nCopy or save the file again.")
        except Exception:
            self._entry = None
            with self._cleanup:  # the entry words the errors of a damaged zip file
                raise
        if not entry.dtype.isnative:
            into.byteswap(inplace=True)

    def close(self) -> None:
        self._entry = self._source = None
        self._cleanup.close()
