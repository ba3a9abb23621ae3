"""How a family's code asks for weights. What it asks for becomes a parameter, and is written down for the packer."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.kernels.weights.types import GROUP, WEIGHT_TYPES
from shortrt.llm.stored import Stored
from shortrt.llm.tensors import Recording, Tensor

# What may be done to a matrix's floats. Errors in a table of tokens reach the scores undamped, so it keeps 8 bits.
Role = Literal["product", "table", "exact"]
# A model that was saved without its head, or with a vision tower, has other prefixes.
_PREFIX = re.compile(r"^(transformer\.|(model\.)?language_model\.(model\.)?|model\.)")
_LINE = 64  # bytes


class Wanted(NamedTuple):
    """A matrix in one of the weight types, or else floats after a `change`."""

    stored: Stored
    type: str = ""
    change: Callable[[Array], Array] = np.asarray


class Checkpoint:
    def __init__(self, entries: Mapping[str, Entry], origin: str, gguf_names: Mapping[str, str] | None = None) -> None:
        """The weights of a folder have transformers' names, and those of a .gguf file are found by `gguf_names`."""
        self.entries = {_PREFIX.sub("", name): entry for name, entry in entries.items()}
        self.origin, self.gguf_names, self.unused = origin, gguf_names, set(self.entries)
        self.offered: dict[str, Stored] = {}

    def key(self, path: str, part: str) -> str:
        if self.gguf_names is not None:
            ((number, name),) = re.findall(r"^(?:layers\.(\d+)\.)?(.*)$", path)
            path = f"blk.{number}." * bool(number) + self.gguf_names.get(name, name)
        return path if part == "weight" and path in self.entries else f"{path}.{part}"


class Order(NamedTuple):
    """The parameters of one recording, and how their floats are rounded."""

    recording: Recording
    rounding: str | None  # a weight type
    wanted: dict[str, Wanted]


class Matrix(NamedTuple):
    words: Tensor
    type: str
    columns: int
    length: int

    def __call__(self, x: Tensor, routes: Tensor | None = None) -> Tensor:
        """The product of rows with its transpose."""
        return x.apply("Linear", self.words, routes, shape=(*x.shape[:-1], self.columns), **self._facts())

    def rows(self, ids: Tensor) -> Tensor:
        """For the int32 in the first column of `ids`. One out of range gives NaN."""
        return ids.apply("Embed", self.words, shape=(-1, self.length), **self._facts())

    def _facts(self) -> dict[str, object]:
        return {"type": self.type, "columns": self.columns, "length": self.length}


@dataclass(frozen=True)
class Weights:
    """A module of the checkpoint. `weights / "mlp"` is one within it."""

    checkpoint: Checkpoint
    order: Order
    path: str = ""
    layer: int = 0  # the number of the one that it belongs to

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, path=f"{self.path}.{name}".lstrip("."))

    def of_layer(self, number: int, name: str = "layers") -> "Weights":
        return replace(self / f"{name}.{number}", layer=number)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def in_gguf(self) -> bool:
        return self.checkpoint.gguf_names is not None

    def entry(self, part: str = "weight") -> Entry | None:
        self.checkpoint.unused.discard(key := self.checkpoint.key(self.path, part))
        return self.checkpoint.entries.get(key)

    def find(self, part: str = "weight") -> Stored | None:
        offered, entry = self.checkpoint.offered.get(f"{self.path}.{part}"), self.entry(part)
        return offered or (Stored.of(entry, is_column=part == "bias") if entry else None)

    def offer(self, stored: Stored | None, part: str = "weight") -> None:
        """Have a weight that the checkpoint keeps elsewhere be found here."""
        if stored is not None:
            self.checkpoint.offered[f"{self.path}.{part}"] = stored

    def split(self, whole: str, **counts: int) -> None:
        """If the checkpoint has a module `whole`, runs of its rows are these others."""
        for part in ("weight", "bias"):
            if stored := (self / whole).find(part):
                self._require_form(stored, (*stored.shape[:-2], sum(counts.values()), stored.shape[-1]))
                for (name, count), stop in zip(counts.items(), accumulate(counts.values()), strict=True):
                    (self / name).offer(stored.take(slice(stop - count, stop)), part)

    def matrix(self, *shape: int, role: Role = "product") -> Matrix:
        """Of the shape [columns, length], or [experts, columns, length]."""
        stored, rounding = self._required("weight", shape), self.order.rounding
        kind, (*experts, columns, length) = stored.type, shape
        if rounding and WEIGHT_TYPES[kind].element and role != "exact" and length % GROUP == 0:
            kind = "q8_0" if role == "table" and rounding != "bf16" else rounding
        lines = math.ceil(math.prod(experts) * WEIGHT_TYPES[kind].matrix_bytes(columns, length) / _LINE)
        return Matrix(self._parameter("weight", Wanted(stored, kind), (lines * _LINE // 4,)), kind, columns, length)

    def floats(self, *shape: int, part: str = "weight", change: Callable[[Array], Array] = np.asarray) -> Tensor:
        """`change` is applied once, on the host."""
        wanted = Wanted(self._required(part, shape), change=lambda x: change(x.reshape(shape)))
        return self._parameter(part, wanted, change(np.zeros(shape, np.float32)).shape)

    def _parameter(self, part: str, wanted: Wanted, shape: tuple[int, ...]) -> Tensor:
        self.order.wanted[key := f"{self.path}.{part}"] = wanted
        return self.order.recording.given(key, "int32" if wanted.type else "float32", shape)

    def _required(self, part: str, shape: tuple[int, ...]) -> Stored:
        if (stored := self.find(part)) is None:
            key, origin = self.checkpoint.key(self.path, part), self.checkpoint.origin
            raise LoadError(f"{origin} calls for the weight {key!r}, which the checkpoint lacks.\nDownload it again.")
        self._require_form(stored, shape)
        return stored

    def _require_form(self, stored: Stored, shape: tuple[int, ...]) -> None:
        """Only a shape that the file has is sure to be of a size that memory can hold."""
        if (kind := WEIGHT_TYPES.get(stored.type)) is None:
            raise LoadError(
                f"The weight {stored.name!r} is {stored.type.upper()}, which is not supported.\n"
                f"Choose a file that has only {', '.join(WEIGHT_TYPES).upper()}, such as a Q4_K_M or a Q8_0."
            )
        ours, theirs = ([size for size in each if size != 1] for each in (shape, stored.shape))
        if ours != theirs or (not kind.element and stored.shape[-1] % kind.block):
            raise LoadError(
                f"The weight {stored.name!r} must have the shape {ours} according to {self.checkpoint.origin}, "
                f"but has {theirs}."
            )
