"""Matching values from the command line with a function's signature."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shortrt.arrays.creation import asarray
from shortrt.arrays.summary import widen
from shortrt.cli.values import Archive, Given, Random, Tensor
from shortrt.dtypes import BITS, TO_MLIR, Array, DType, describe, kind
from shortrt.errors import ArgumentError
from shortrt.execution.signature import Signature, Value
from shortrt.formats.arrays import list_names
from shortrt.hal.device import Device
from shortrt.layout.chunks import CHUNK, flat_chunks
from shortrt.tools.literals import TensorType, check_size, is_type, parse_type, parse_values

_NUMBERED = re.compile(r"(?:arr_|input|arg|output|result)([0-9]{1,9})")


def labels(values: Sequence[Value], stem: str) -> list[str]:
    """The names of inputs or outputs: their own, or IREE's `input0`, `output0`."""
    return [value.name or f"{stem}{index}" for index, value in enumerate(values)]


def arguments(args: argparse.Namespace, given: list[Given], signature: Signature, device: Device) -> list[Any]:
    """The arguments of a call. Arrays stay on the host, mapped from their files, for the call to copy once."""
    names = labels(signature.inputs, "input")
    placed, surplus = place(given, signature.inputs, "input")
    missing = [name for index, name in enumerate(names) if index not in placed]
    if surplus or (missing and not args.random):
        problem = f"{len(placed) + len(surplus)} were given" if surplus else f"{', '.join(missing)} got no value"
        remedy = "" if surplus else "\nGive each with --input, or make them up with --random."
        raise ArgumentError(f"{signature} takes {len(names)} input{'s' * (len(names) != 1)}, but {problem}.{remedy}")
    values = []
    for index, declared in enumerate(signature.inputs):
        item = placed.get(index, Given(f"--random for {names[index]}", None, Random()))
        value: Any = resolve(item, declared, np.random.default_rng([args.seed, index]) if _is_random(item) else None)
        if value is not None and (item.is_buffer or declared.kind == "buffer"):
            value = asarray(value, device=device).storage
        elif value is not None and declared.kind == "bytes":
            value = value.tobytes()
        elif declared.kind == "scalar" and not np.ndim(value):
            value = value[()] if value is not None else np.zeros((), declared.dtype)[()]
        values.append(value)
    return values


def _is_random(item: Given) -> bool:
    return isinstance(item.value, Random)


def place(given: list[Given], values: Sequence[Value], stem: str) -> tuple[dict[int, Given], list[Given]]:
    """Put named values in their places and the others, in order, in those left. Also returns any beyond the end."""
    names = labels(values, stem)
    items = [item for one in given for item in _unpack(one, values, names)]
    placed: dict[int, Given] = {}
    for item in items:
        if item.name is None:
            continue
        if item.name not in names:
            raise ArgumentError(
                f"{item.flag}: {item.name!r} is neither the name of an {stem} nor a type such as 2x3xf32.\n"
                f"The {stem}s are: {', '.join(names) or 'none'}."
            )
        if names.index(item.name) in placed:
            raise ArgumentError(f"{item.flag}: {item.name!r} already has a value.")
        placed[names.index(item.name)] = item
    free = [index for index in range(len(names)) if index not in placed]
    unnamed = [item for item in items if item.name is None]
    return placed | dict(zip(free, unnamed, strict=False)), unnamed[len(free) :]


def _unpack(item: Given, values: Sequence[Value], names: list[str]) -> Iterator[Given]:
    """The arrays that an archive stands for: by name where its names match, else in order where it has one."""
    if not isinstance(item.value, Archive):
        yield item
        return
    entries, ordered = item.value
    wanted = names if item.name is None else [item.name]
    if named := [entry for entry in entries if entry.name in wanted]:
        yield from (item._replace(name=entry.name, value=Tensor(entry.array())) for entry in named)
        return
    numbered = {int(match[1]): entry for entry in entries if (match := _NUMBERED.fullmatch(entry.name))}
    if len(numbered) == len(entries):
        entries, ordered = [numbered[number] for number in sorted(numbered)], True
    elif any(value.name for value in values):
        ordered = False  # both sides have names, and they disagree
    if len(entries) != 1 and (item.name is not None or not ordered or not entries):
        raise ArgumentError(
            f"{item.flag}: the file holds {list_names(entries)}, and none is named {' or '.join(map(repr, wanted))}.\n"
            "Pick each one as @FILE:KEY."
        )
    yield from (item._replace(value=Tensor(entry.array())) for entry in entries)


def resolve(item: Given, declared: Value, generator: "np.random.Generator | None" = None) -> Array | None:
    """A value as an array, in the declared type if its own type allows that."""
    value = item.value
    try:
        if isinstance(value, Tensor):
            return conform(value, declared.dtype, declared.signless)
        if isinstance(value, Random):
            if generator is None:
                raise ArgumentError("only an input can be random.")
            tensor = value.type or _declared_type(declared)
            array = _draw(generator, tensor, value.bounds)
            return conform(Tensor.typed(array, tensor), declared.dtype, declared.signless)
        if isinstance(value, str):
            if declared.kind != "scalar" and is_type(value):
                return parse_values(parse_type(value), "")
            if declared.kind != "scalar" and declared.shape != ():
                raise ArgumentError(f"a tensor needs its shape and type.\nWrite {_example(declared)}={value}.")
            return parse_values(_declared_type(declared), value)
    except ArgumentError as error:
        raise ArgumentError(f"{item.flag}: {error}") from None
    return None


def conform(tensor: Tensor, dtype: DType | None, signless: bool) -> Array:
    """View an array as `dtype` where that is the same value: IREE's integers have no sign, and its i1 is an i8."""
    array = tensor.array
    if array.dtype == np.dtype("V1"):
        if dtype is None or dtype.itemsize != 1:
            raise ArgumentError("the file does not say what type its bytes are, and the signature has no such type.")
        return array.view(dtype)
    own = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype is None or own == dtype or BITS[own] != BITS[dtype]:
        return array
    if kind(own) in "fc" or kind(dtype) in "fc":
        fits = tensor.opaque
    elif kind(dtype) == "b":
        fits = _all_below(array, 2)
    else:
        fits = tensor.signless or signless or _all_below(array, 1 << BITS[dtype] - 1)
    return array.view(dtype if array.dtype.isnative else dtype.newbyteorder()) if fits else array


def _all_below(array: Array, limit: int) -> bool:
    return all(int((wide := widen(chunk)).min()) >= 0 and int(wide.max()) < limit for chunk in flat_chunks(array))


def _declared_type(declared: Value) -> TensorType:
    shape = () if declared.kind == "scalar" else declared.shape
    if declared.dtype is None or shape is None or None in shape:
        known = "says nothing of it" if shape is None else f"says only {describe(declared.dtype, shape)}"
        raise ArgumentError(f"the signature {known}.\nGive its type, as in --input={_example(declared)}=random.")
    element = TO_MLIR[declared.dtype]
    # A scalar that is signless takes a number from either range.
    element = f"s{element}" if kind(declared.dtype) == "i" and not declared.signless else element
    tensor = TensorType(tuple(n or 0 for n in shape), declared.dtype, element)
    check_size(tensor)
    return tensor


def _example(declared: Value) -> str:
    lengths = (2, 3) if declared.shape is None else [1 if n is None else n for n in declared.shape]
    return "x".join([*map(str, lengths), "f32" if declared.dtype is None else TO_MLIR[declared.dtype]])


def _draw(generator: "np.random.Generator", tensor: TensorType, bounds: tuple[str, str] | None) -> Array:
    """Standard normal floats, or integers that are 0 or 1 and so safe as indices; with bounds, uniform in them."""
    letter = kind(tensor.dtype)
    low, high = _bounds(tensor, bounds) if bounds else (0, 2)
    flat = np.empty(tensor.size, tensor.dtype)
    for start in range(0, flat.size, CHUNK):
        piece = flat[start : start + CHUNK]
        if letter in "biu":
            piece[...] = generator.integers(low, high, piece.size, np.int64 if letter == "i" else np.uint64)
            continue
        count = piece.size * (2 if letter == "c" else 1)
        drawn = generator.uniform(low, high, count) if bounds else generator.standard_normal(count)
        piece[...] = drawn.view(np.complex128) if letter == "c" else drawn
    return flat.reshape(tensor.shape)


def _bounds(tensor: TensorType, bounds: tuple[str, str]) -> tuple[Any, Any]:
    integral = kind(tensor.dtype) in "biu"
    try:
        low, high = map(int if integral else float, bounds)
    except ValueError:
        raise ArgumentError(f"the bounds of random(low, high) must be {tensor.element} values.") from None
    if not 0 < high - low < float("inf"):
        raise ArgumentError("random(low, high) needs finite bounds with low below high.")
    strict = f"s{tensor.element}" if kind(tensor.dtype) == "i" and tensor.signless else tensor.element
    for bound in (low, high - 1 if integral else high):  # raises if one does not fit
        parse_values(TensorType((), tensor.dtype, strict), str(bound))
    return low, high
