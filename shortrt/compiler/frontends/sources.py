"""Telling what a source is, and refusing what is none."""

import codecs
import os
import stat
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shortrt.errors import ArgumentError, CompileError

Form = Literal["text", "bytecode", "onnx", "recorded"]
MODELS = ("onnx", "recorded")  # the forms that become a graph

_HEAD = 512
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_EXPECTED = "shortrt compiles MLIR (text or bytecode), ONNX, PyTorch's .pt2 files and JAX's serialized exports."


class Source(NamedTuple):
    """A program to compile. `name` is what diagnostics call it."""

    name: str
    form: Form
    content: Path | bytes


class Port(NamedTuple):
    """One input of a model. A dynamic axis is a symbol, or a formula of symbols such as `2*half + 1`."""

    name: str
    dtype: Any
    axes: Sequence[int | str]
    example: Any = None


class Exported(ABC):
    """A framework's program. It is converted only if it is not in the cache, and is its own reference."""

    framework: str
    form: Form = "onnx"  # once it is converted
    fallback: Callable[[], "Exported"] | None = None  # gives a less general program, should this one not compile

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def folder(self) -> Path:
        """For its graph. It goes when this object does."""
        import shutil
        import tempfile

        path = Path(tempfile.mkdtemp(prefix="shortrt-export-"))
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return path

    @property
    def home(self) -> str | None:
        """The URI of the GPU on which the framework has it, if it is on one."""
        return None

    @property
    def mutated(self) -> tuple[list[int], list[str]]:
        """The inputs that it writes, and the names of its state."""
        return [], []

    @property
    @abstractmethod
    def structure(self) -> str:
        """As in a `Contract`."""

    @abstractmethod
    def identity(self) -> Iterator[Path | bytes | memoryview]:
        """All that its results depend on."""

    @abstractmethod
    def convert(self, shapes: Mapping[str, Sequence[int]]) -> Source:
        """Its graph, as an ONNX file."""

    @abstractmethod
    def ports(self, shapes: Mapping[str, Sequence[int]]) -> list[Port]:
        """Its inputs, with the axes that `shapes` fixes as numbers."""

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The framework's results, then the inputs that it wrote. With state, those of a second call."""


def open_source(source: os.PathLike[str] | str | bytes) -> Source:
    """Identify a file, MLIR text or bytes by their contents."""
    if isinstance(source, str):
        source = source.encode(errors="replace")
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return Source("<source>", _form("The data", data[:_HEAD], ""), data)
    if not isinstance(source, os.PathLike):
        raise ArgumentError(f"A source must be a path, MLIR text or bytes, but got {type(source).__name__}.")
    path = Path(source)
    try:
        with open(path, "rb") as file:
            # A pipe can be read only once.
            content = path if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else file.read()
            head = content[:_HEAD] if isinstance(content, bytes) else file.read(_HEAD)
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror}.\nGive the path of an MLIR or ONNX file.") from None
    return Source(str(path), _form(str(path), head, path.suffix.lower()), content)


def plain_text(data: bytes) -> bytes:
    """MLIR text as its parser takes it, whichever byte order mark and line ends an editor gave it."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            data = data.decode(encoding, errors="replace").encode()
            break
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _form(name: str, head: bytes, suffix: str) -> Form:
    if not head:
        raise CompileError(f"{name} is empty.\n{_EXPECTED}")
    if head.startswith(b"ML\xefR"):
        return "bytecode"
    if head.startswith(b"version https://git-lfs"):
        raise CompileError(f"{name} is a Git LFS pointer, not the file itself.\nFetch it with: git lfs pull")
    if (head.startswith(b"PK\x03\x04") and b"module.fb" in head) or head[8:12] == b"IREE":
        raise CompileError(f"{name} is a .vmfb, which is compiled already.\nLoad it, or compile its source.")
    # A model starts with protobuf field 1, its IR version.
    if head[0] == 0x08 or suffix == ".onnx":
        return "onnx"
    if b"\0" in head and not head.startswith(tuple(mark for mark, _ in _MARKS)):
        raise CompileError(f"{name} is not a source: it starts with {head[:8]!r}.\n{_EXPECTED}")
    return "text"
