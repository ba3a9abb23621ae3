"""One array in a file, and the two ways to read it: mapped, or streamed."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from shortrt.dtypes import Array, DType
from shortrt.errors import ArgumentError
from shortrt.layout.chunks import CHUNK, flat_chunks

UNTYPED = np.dtype("V1")


@dataclass(frozen=True)
class Entry:
    """Where an array lies in a file.

    `dtype` is as stored, so it may be big-endian. It is `V1` where the file does not say what the bytes are: NumPy
    saves fp8 and int4 arrays so, and an .irpa entry often has no type.
    """

    path: Path
    name: str
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    fortran: bool = False
    member: str | None = None  # a compressed member of a zip file, from whose start `offset` then counts
    pattern: bytes | None = None  # of a splat, which takes no room in the file
    quantization: str | None = None  # GGUF's name for a block format, whose values are read as float32

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def untyped(self) -> bool:
        return bool(self.dtype == UNTYPED)

    def check(self, file_size: int) -> None:
        """Raise unless the shape, the length and the file agree."""
        plausible = all(type(n) is int and 0 <= n < 1 << 48 for n in (*self.shape, self.offset, self.nbytes))
        if not plausible or len(self.shape) > 32 or math.prod(filter(None, self.shape)) >= 1 << 56:
            raise ArgumentError(f"{self} is damaged: no array has the shape {self.shape} and {self.nbytes} bytes.")
        if self.quantization is None and self.nbytes != self.size * self.dtype.itemsize:
            raise ArgumentError(f"{self} is damaged: {self.nbytes:,} bytes are no {self.dtype}{list(self.shape)}.")
        if self.member is None and self.pattern is None and self.nbytes and self.offset + self.nbytes > file_size:
            raise ArgumentError(
                f"{self} is truncated: its data takes {self.nbytes:,} bytes, and only "
                f"{max(file_size - self.offset, 0):,} are there.\nCopy or save the file again."
            )

    def typed(self, dtype: DType) -> "Entry":
        """An untyped entry read as `dtype`, where its length allows. Any other entry is returned as it is."""
        if not self.untyped or self.nbytes % dtype.itemsize:
            return self
        return replace(self, dtype=dtype, shape=self.shape if dtype.itemsize == 1 else (self.nbytes // dtype.itemsize,))

    def array(self) -> Array:
        """The array, read-only. It is the file's own memory, mapped, unless the file is compressed."""
        if self.nbytes and self.member is None and self.pattern is None and self.quantization is None:
            with open(self.path, "rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            flat = np.frombuffer(mapping, self.dtype, self.size, self.offset)
        else:
            flat, at = np.empty(self.size, self.dtype), 0
            for chunk in self.chunks():
                flat[at : at + chunk.size] = chunk
                at += chunk.size
            flat.flags.writeable = False
        return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def chunks(self) -> Iterator[Array]:
        """The elements in the order stored, a few at a time, so that memory stays flat whatever the size."""
        if self.pattern is not None:
            block = np.frombuffer(self.pattern * (CHUNK * self.dtype.itemsize // len(self.pattern)), self.dtype)
            yield from (block[: self.size - start] for start in range(0, self.size, CHUNK))
            return
        with self._open() as file:
            file.seek(self.offset)
            for start in range(0, self.size, CHUNK):
                nbytes = min(CHUNK, self.size - start) * self.nbytes // self.size
                data = file.read(nbytes)
                if len(data) < nbytes:
                    raise ArgumentError(f"{self} is truncated.\nCopy or save the file again.")
                yield self._decode(data)

    def row_major_chunks(self) -> Iterator[Array]:
        """As `chunks`, in C order."""
        return flat_chunks(self.array()) if self.fortran else self.chunks()

    def _decode(self, data: bytes) -> Array:
        if self.quantization is None:
            return np.frombuffer(data, self.dtype)
        import gguf

        try:
            kind = gguf.GGMLQuantizationType[self.quantization]
            return np.asarray(gguf.dequantize(np.frombuffer(data, np.uint8), kind), np.float32)
        except (KeyError, NotImplementedError):
            raise ArgumentError(f"{self} is {self.quantization}, which the gguf package cannot decode.") from None

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self.member is None:
            with open(self.path, "rb") as file:
                yield file
            return
        with zip_errors(self.path):
            import zipfile  # slow to import, and only .npz files need it

            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                yield member


def read_exactly(file: mmap.mmap, nbytes: int) -> bytes:
    if nbytes > len(file) - file.tell():
        raise EOFError("it is cut short")
    return file.read(nbytes)


@contextmanager
def zip_errors(path: Path) -> Iterator[None]:
    """Locked what `zipfile` raises for a bad file into an ArgumentError."""
    import zipfile
    import zlib

    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise ArgumentError(f"{path} is truncated or damaged ({error}).\nCopy or save the file again.") from None
