"""Matching the parameters that a user gives with those that a program needs."""

import difflib
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.arrays.values import as_numbers
from shortrt.compiler.driver import cache
from shortrt.dtypes import BITS, as_dtype, describe, kind, pack_nibbles
from shortrt.errors import ArgumentError, LoadError
from shortrt.execution.signature import parse_tensor_type
from shortrt.formats.mapping import aligned_block
from shortrt.formats.vmfb.module import Parameter
from shortrt.hal.modules import Module
from shortrt.hal.parameters import Entry, read_entries

StrPath = str | os.PathLike[str]
Parameters = StrPath | Sequence[StrPath] | Mapping[str, Any]
# By scope, with None for what was given without one: files, or the entries made from arrays.
Given = dict[str | None, list[Path] | dict[str, Entry]]


def normalise(parameters: Parameters | None) -> Given:
    """The parameters in a form that does not change when the caller's arrays or working directory do."""
    if parameters is None:
        return {}
    if not isinstance(parameters, Mapping):
        return {None: _paths(parameters)}
    if parameters and all(hasattr(value, "__array__") for value in parameters.values()):
        return {None: _entries(parameters)}
    return {scope: _entries(v) if isinstance(v, Mapping) else _paths(v) for scope, v in parameters.items()}


def _paths(value: Any) -> list[Path]:
    paths = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ArgumentError(
            "parameters must be a path, a list of paths, or a dict from scope to those or to a dict of arrays, "
            f"but holds {value!r:.60}."
        )
    return [Path(path).absolute() for path in paths]


def _entries(arrays: Mapping[str, Any]) -> dict[str, Entry]:
    entries = {}
    for key, value in arrays.items():
        array = as_numbers(value, f"The parameter {key!r}")
        dtype, shape = as_dtype(array.dtype), array.shape
        array = pack_nibbles(array) if BITS[dtype] < 8 else array
        data = np.frombuffer(aligned_block(array.nbytes), np.uint8)[: array.nbytes]
        np.ndarray(array.shape, as_dtype(array.dtype), data)[...] = array
        entries[key] = Entry(data, "the dict of arrays", dtype, shape)
    return entries


def resolve(given: Given, modules: Sequence[Module], mmap: bool) -> dict[str, dict[str, Entry]]:
    """The entries to serve, by scope. IREE itself would take one that is too large, or of another type."""
    needs = [(module.info.source, need) for module in modules for need in module.info.parameters]
    # The list of needs of a program that was compiled elsewhere may be incomplete.
    described = all(any("shortrt.signature" in f.reflection for f in module.info.functions) for module in modules)
    wanted = {need.key for _, need in needs} if described else None
    offered = {scope: each if isinstance(each, dict) else _read(each, wanted, mmap) for scope, each in given.items()}
    unscoped = offered.pop(None, None)
    scopes = {str(scope): entries for scope, entries in offered.items()}
    if unscoped is not None:  # they serve every scope that was not given
        scopes = {need.scope or "": unscoped for _, need in needs} | {"": unscoped} | scopes
    for source, need in needs:
        if need.scope is not None:
            _check(source, need, scopes)
    if not described:
        return scopes
    keys = {(need.scope, need.key) for _, need in needs}
    return {scope: {k: e for k, e in entries.items() if (scope, k) in keys} for scope, entries in scopes.items()}


def _read(paths: list[Path], wanted: Container[str] | None, mmap: bool) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in dict.fromkeys(paths):
        for key, entry in read_entries(path, wanted, mapped=mmap or cache.owns(path)).items():
            if key in entries and not np.array_equal(entry.data, entries[key].data):
                raise LoadError(f"The parameter {key!r} differs between {entries[key].source} and {path}.\nGive one.")
            entries[key] = entry
    return entries


def _check(source: str, need: Parameter, scopes: dict[str, dict[str, Entry]]) -> None:
    scope, key = need.scope or "", need.key
    entry = scopes.get(scope, {}).get(key)
    if entry is None:
        problem = f"{source} needs the parameter {key!r}" + f" in the scope {scope!r}" * bool(scope)
        usage = f"parameters={{{scope!r}: ...}}" if scope else "parameters=..."
        if elsewhere := [name for name, entries in scopes.items() if key in entries]:
            raise LoadError(f"{problem}, but it was given in the scope {elsewhere[0]!r}.\nPass it as {usage}.")
        if not scopes.get(scope):
            raise LoadError(f"{problem}, but none were given for it.\nPass a file or a dict of arrays as {usage}.")
        near = difflib.get_close_matches(key, scopes[scope], 3, 0)
        raise LoadError(f"{problem}, which is not among those given.\nThe nearest are {', '.join(map(repr, near))}.")
    dtype, shape = parse_tensor_type(need.type or "")
    wanted = f"{need.nbytes:,} bytes" if shape is None else f"{describe(dtype, shape)} ({need.nbytes:,} bytes)"
    size = entry.data.size
    found = f"{size:,} bytes" if entry.shape is None else f"{describe(entry.dtype, entry.shape)} ({size:,} bytes)"
    if (need.nbytes and size != need.nbytes) or (dtype is not None and shape and _is_another_type(entry, dtype, shape)):
        raise LoadError(
            f"{source} needs the parameter {key!r} as {wanted}, but {entry.source} has {found}.\n"
            "Give the weights that the program was built for."
        )


def _is_another_type(entry: Entry, dtype: Any, shape: tuple[int | None, ...]) -> bool:
    """Bytes can be anything, a program may unpack narrow floats from integers, and it may split or join axes."""
    if entry.dtype is None or entry.shape is None or entry.dtype == np.uint8:
        return False
    if entry.dtype != dtype:
        return kind(dtype) in "fc" or (kind(entry.dtype) == "f" and BITS[entry.dtype] == BITS[dtype] > 16)
    theirs, ours = [n for n in entry.shape if n != 1], [n for n in shape if n != 1]
    return len(theirs) == len(ours) and theirs != ours
