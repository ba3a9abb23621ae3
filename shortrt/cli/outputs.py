"""The results of a call: printed, written to files, and checked against those expected."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.summary import widen
from shortrt.cli.inputs import conform, labels, place, resolve
from shortrt.cli.report import plural
from shortrt.cli.values import Given, Tensor
from shortrt.dtypes import BITS, Array, DType, as_dtype, describe, kind, pack_nibbles
from shortrt.errors import ArgumentError
from shortrt.execution.signature import Signature, Value
from shortrt.files import atomic_write
from shortrt.formats.arrays import write_npy, write_npz, write_safetensors
from shortrt.hal.storage import Storage
from shortrt.layout.chunks import flat_chunks
from shortrt.tools.compare import compare
from shortrt.tools.literals import format_scalar, format_tensor

_ARCHIVES = {".npz": write_npz, ".safetensors": write_safetensors}


class Result(NamedTuple):
    name: str
    declared: Value
    value: Any

    def array(self) -> DeviceArray | Array:
        array = _as_array(self.value, self.declared.dtype)
        if array is None:
            raise ArgumentError(f"{self.name} is {_kind_of(self.value)}, and only arrays can be written to files.")
        return array


def _as_array(value: Any, dtype: DType | None) -> DeviceArray | Array | None:
    """A result as an array, if it can be one: a scalar has rank 0, and a buffer is its bytes."""
    if isinstance(value, Storage):
        return DeviceArray(value, (value.nbytes,), np.int8)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.int8)
    if isinstance(value, int) and dtype is None:  # an item of a list, whose width the bindings do not give
        return np.asarray(value, np.int32 if -(2**31) <= value < 2**31 else np.int64)
    if isinstance(value, int | float):
        return np.asarray(value, dtype)
    return value if isinstance(value, DeviceArray) else None


def _kind_of(value: Any) -> str:
    return "null" if value is None else "a list" if isinstance(value, list) else "an opaque reference"


def results_of(signature: Signature, returned: Any) -> list[Result]:
    values = [returned] if len(signature.outputs) == 1 else returned or ()
    return list(map(Result, labels(signature.outputs, "output"), signature.outputs, values))


def leading(x: DeviceArray | Array, limit: int) -> Array:
    """The first `limit` elements (all, if it is negative), reading no others."""
    flat = x.reshape(-1)
    return np.asarray(flat) if limit < 0 else np.asarray(flat[: limit + limit % 2])[:limit]  # whole bytes of int4


def as_text(value: Any, dtype: DType | None, limit: int) -> str:
    """A result as iree-run-module prints it."""
    if isinstance(value, list):
        return "vm.list\n" + "".join(f"child_list[{i}]: {as_text(v, None, limit)}\n" for i, v in enumerate(value))
    array = _as_array(value, dtype)
    if array is None:
        return "(null)" if value is None else "(no printer)"
    if isinstance(value, int | float):
        return format_scalar(np.asarray(array))
    heading = {Storage: "hal.buffer\n&", bytes: "vm.buffer\n"}.get(type(value), "hal.buffer_view\n")
    return heading + format_tensor(array.shape, leading(array, limit))


def as_json(value: Any, dtype: DType | None, limit: int) -> dict[str, Any]:
    if isinstance(value, list):
        return {"items": [as_json(item, None, limit) for item in value]}
    array = _as_array(value, dtype)
    if array is None:
        return {"values": None}
    shown = leading(array, limit)
    values = (shown if shown.dtype == bool else widen(shown)).tolist()
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values, "complete": shown.size == array.size}


def destinations(texts: Sequence[str], count: int) -> list[str]:
    """One --output for each result, or none at all. Raises now for whatever would go wrong after the call."""
    texts = [text.strip() for text in texts]
    if len(texts) == 1 and Path(texts[0]).suffix.lower() in _ARCHIVES:
        texts *= count
    if texts and len(texts) != count:
        raise ArgumentError(
            f"The function has {plural(count, 'result')}, but --output is given {plural(len(texts), 'time')}.\n"
            "Give one for each (an empty one skips its result), or a single .npz or .safetensors file for all."
        )
    for text in texts:
        if text in ("", "-"):
            continue
        path = Path(text[1:])
        if text[0] not in "@+" or len(text) == 1:
            raise ArgumentError(f"--output={text}: write @FILE to replace a file, +FILE to append, or - to print.")
        if path.is_dir() or not path.parent.is_dir():
            problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ArgumentError(f"--output={text}: cannot write there, since {problem}.")
        if text[0] == "+" and path.suffix.lower() in _ARCHIVES and path.exists() and f"@{text[1:]}" not in texts:
            raise ArgumentError(f"--output={text}: an existing {path.suffix} file cannot be appended to.\nUse @.")
    return texts


def write_files(texts: Sequence[str], results: Sequence[Result]) -> None:
    """Write every file in full before any takes the place of an old one."""
    plans: dict[str, tuple[str, list[Result]]] = {}  # for each file: the flag that opened it, and its contents
    for text, result in zip(texts, results, strict=False):
        if text not in ("", "-"):
            path = os.path.realpath(text[1:]) if _is_ordinary(text[1:]) else text[1:]
            if path not in plans or (text[0] == "@" and Path(text).suffix.lower() not in _ARCHIVES):
                plans[path] = (text, [])
            plans[path][1].append(result)
    sys.stdout.flush()
    with ExitStack() as files:
        for path, (text, contents) in plans.items():
            try:
                file = (
                    files.enter_context(atomic_write(path))
                    if _is_ordinary(path)
                    else files.enter_context(open(path, "wb"))
                )
                if text[0] == "+" and os.path.isfile(path):
                    with open(path, "rb") as old:
                        shutil.copyfileobj(old, file)
                _write(file, Path(text).suffix.lower(), contents)
                file.flush()
            except OSError as error:
                raise ArgumentError(f"--output={text}: cannot write it: {error.strerror}.") from None


def _is_ordinary(path: str) -> bool:
    """Whether a new file may take this one's place, which a pipe's or /dev/null's it must not."""
    return os.path.isfile(path) or not os.path.exists(path)


def _write(file: IO[bytes], suffix: str, results: list[Result]) -> None:
    arrays: dict[str, Any] = {}
    for result in results:
        arrays[f"{result.name}_{len(arrays)}" if result.name in arrays else result.name] = result.array()
    if suffix in _ARCHIVES:
        _ARCHIVES[suffix](file, arrays)
        return
    for array in arrays.values():
        if suffix == ".npy":
            write_npy(file, array)
        elif BITS[array.dtype] == 4:
            file.write(pack_nibbles(np.asarray(array)).tobytes())
        else:
            file.writelines(chunk.tobytes() for chunk in flat_chunks(array))


class Verdict(NamedTuple):
    """Whether one result is as expected. `result` is None where the fault is with the list of results as a whole."""

    result: int | None
    match: bool
    message: str
    details: dict[str, Any]


def check(args: argparse.Namespace, expected: list[Given], results: list[Result]) -> list[Verdict]:
    """A verdict on every result that has an expected value."""
    placed, surplus = place(expected, [result.declared for result in results], "output")
    if surplus or (len(placed) < len(results) and any(item.name is None for item in placed.values())):
        message = f"expected {plural(len(placed) + len(surplus), 'result')}, but the function has {len(results)}"
        return [Verdict(None, False, message, {})]
    return [_verdict(args, i, results[i], item) for i, item in sorted(placed.items()) if item.value is not None]


def _verdict(args: argparse.Namespace, index: int, result: Result, item: Given) -> Verdict:
    actual = _as_array(result.value, result.declared.dtype)
    if actual is None:
        return Verdict(index, False, f"got {_kind_of(result.value)}, expected an array", {})
    if isinstance(item.value, Tensor):
        # With no signature to go by, an integer result's sign is unknown.
        wanted = conform(item.value, actual.dtype, result.declared.signless or result.declared.dtype is None)
    else:
        wanted = np.asarray(resolve(item, result.declared))
    dtype = as_dtype(wanted.dtype)
    if isinstance(result.value, Storage) and wanted.nbytes == actual.nbytes:
        actual = DeviceArray(result.value, wanted.shape, dtype)
    elif result.declared.kind == "scalar" and (kind(dtype) == "f") == (kind(actual.dtype) == "f"):
        dtype = actual.dtype  # the virtual machine widens scalars, so i32=1 is how a true i1 is printed
    if (actual.dtype, actual.shape) != (dtype, wanted.shape):
        message = f"got {describe(actual.dtype, actual.shape)}, expected {describe(dtype, wanted.shape)}"
        return Verdict(index, False, message, {})
    exact = args.equality_mode == "exact"
    atol = {
        "float16": args.expected_f16_threshold,
        "bfloat16": args.expected_bf16_threshold,
        **dict.fromkeys(["float32", "complex64"], args.expected_f32_threshold),
        **dict.fromkeys(["float64", "complex128"], args.expected_f64_threshold),
    }.get(dtype.name)
    tolerant = not exact and atol is not None
    report = compare(actual, wanted, rtol=args.expected_rtol if tolerant else 0, atol=atol if tolerant else 0)
    if report and exact and np.asarray(actual).tobytes() != wanted.astype(dtype).tobytes():
        return Verdict(index, False, "the values are equal, but their bits are not: a zero's sign, or a NaN's", {})
    details = {name: getattr(report, name) for name in ("mismatches", "max_error", "actual", "expected")}
    return Verdict(index, bool(report), str(report), {**details, "worst_index": report.index})
