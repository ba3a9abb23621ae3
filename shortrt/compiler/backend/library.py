"""Compiled kernels, cached by their content. A model compiles only those that no earlier model needed.

IREE makes one binary of the kernels that it compiles together, at a cost for each binary. So the cache holds whole
batches, and an index that says in which one each kernel lies.
"""

import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_hexdigest

from shortrt.kernels.language.executables import Function

_LEAST_TEXT = 60_000  # characters of code that are worth a thread and a binary of their own


class Batch(NamedTuple):
    names: list[str]
    format: str  # as the HAL calls it
    device: str  # IREE's description of the target
    code: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self[:3]).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(data: bytes) -> "Batch":
        facts, _, code = data.partition(b"\n")
        names, format, device = json.loads(facts)
        return Batch(names, format, device, code)


class Toolchain(Protocol):
    """A compiler with its flags, and the part of the cache that belongs to those."""

    def compile_kernels(self, groups: Sequence[Sequence[Function]]) -> list[Batch]: ...
    def find(self, name: str) -> bytes | None: ...
    def holds(self, name: str) -> bool: ...
    def store(self, name: str, data: bytes) -> None: ...
    def claim(self, name: str) -> AbstractContextManager[None]: ...


def batches_for(functions: Sequence[Function], toolchain: Toolchain) -> list[Batch]:
    index, batches = _index(toolchain), list[Batch]()
    missing = {function.name: function for function in functions}
    for function in functions:
        if function.name in missing and function.name in index and (data := toolchain.find(index[function.name])):
            batches.append(batch := Batch.from_bytes(data))
            missing = {name: each for name, each in missing.items() if name not in batch.names}
    if missing:
        new = toolchain.compile_kernels(_groups(list(missing.values())))
        _remember(new, toolchain)
        batches += new
    return batches


def _index(toolchain: Toolchain) -> dict[str, str]:
    """For each kernel, the name of its batch."""
    return dict(json.loads(toolchain.find("index") or b"{}"))


def _remember(batches: Sequence[Batch], toolchain: Toolchain) -> None:
    with toolchain.claim("index"):
        index = _index(toolchain)
        kept = set(filter(toolchain.holds, set(index.values())))
        index = {name: batch for name, batch in index.items() if batch in kept}
        for batch in batches:
            entry = f"kernels {xxh3_64_hexdigest(' '.join(batch.names).encode())}"
            toolchain.store(entry, batch.to_bytes())
            index |= dict.fromkeys(batch.names, entry)
        toolchain.store("index", json.dumps(index).encode())


def _groups(functions: Sequence[Function]) -> list[list[Function]]:
    """Of about equal size, and no more than there are cores to compile them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    worthwhile = sum(len(function.definition) for function in functions) // _LEAST_TEXT
    groups: list[list[Function]] = [[] for _ in range(max(min(cores, worthwhile, len(functions)), 1))]
    for function in sorted(functions, key=lambda each: -len(each.definition)):
        min(groups, key=lambda group: sum(len(each.definition) for each in group)).append(function)
    return groups
