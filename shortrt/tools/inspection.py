"""Descriptions of devices, compiled programs and array files, as plain data."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shortrt.arrays.summary import Summary, summarize_chunks
from shortrt.errors import CompileError, DeviceError, Error, require
from shortrt.formats.arrays import Entry
from shortrt.hal.device import backend_of
from shortrt.tools.compare import Comparison, compare_chunks
from shortrt.tools.origins import read_origins

_BUILT_IN = ("hal", "io_parameters")


def describe_devices() -> list[dict[str, str]]:
    from shortrt.hal.device import devices

    kinds = {"local-task": "CPU, on a pool of threads", "local-sync": "CPU, on the calling thread"}
    backends = [backend_of(each, start=False) for each in devices()]
    return [{"uri": b.uri, "driver": b.driver, "name": kinds.get(b.driver) or b.info["name"]} for b in backends]


def describe_module(path: Path) -> dict[str, Any]:
    """What a .vmfb holds and needs. None of its code runs, and its device need not be here."""
    from shortrt.compiler.driver import provenance
    from shortrt.execution.signature import parse_signature
    from shortrt.formats.mapping import map_file
    from shortrt.formats.vmfb.module import read_info

    data = map_file(path)
    info, made = read_info(data, str(path)), provenance.read(data)
    functions: dict[str, dict[str, Any]] = {}
    for export in sorted(info.functions, key=lambda export: export.fenced):  # the plain twin first, since it says more
        name = export.name.removesuffix("$async")
        signature = parse_signature(export)
        described = {
            "name": name,
            "signature": str(signature),
            "inputs": list(map(_describe_value, signature.inputs)),
            "outputs": list(map(_describe_value, signature.outputs)),
            "calling_models": [],
        }
        functions.setdefault(name, described)["calling_models"].append("fenced" if export.fenced else "plain")
    devices, why_not = _where_it_runs(info)
    return {
        "file": str(path),
        "name": info.name,
        "nbytes": info.nbytes,
        "bytecode_version": "{}.{}".format(*info.bytecode_version),
        "functions": list(functions.values()),
        "targets": [{**target._asdict(), "description": str(target)} for target in info.targets],
        "modules": list(info.modules),
        "other_modules": [name for name in info.modules if name not in _BUILT_IN],
        "parameters": [parameter._asdict() for parameter in info.parameters],
        "build": made and made._asdict(),
        "layers": read_origins(path).get("layers", []),
        "runnable": bool(devices),
        "runs_on": devices,
        "why_not": why_not,
    }


def describe_model(path: Path) -> dict[str, Any]:
    """What an ONNX file holds, and what of it would be refused. A damaged one may crash its reader."""
    from shortrt.execution.isolation import Crashed, apart

    try:
        return apart(None, None, _survey, path)
    except Crashed as error:
        raise CompileError(f"Reading {path} {error}.\nCheck it with onnx.checker.check_model.") from None


def _survey(path: Path) -> dict[str, Any]:
    require("onnxscript", "onnx")
    from shortrt.compiler.frontends.onnx.survey import survey

    return survey(path)


def _describe_value(value: Any) -> dict[str, Any]:
    dtype = None if value.dtype is None else value.dtype.name
    return {"name": value.name, "kind": value.kind, "dtype": dtype, "shape": value.shape}


def _where_it_runs(info: Any) -> tuple[list[str], str | None]:
    from shortrt.formats.vmfb.module import why_not_runnable
    from shortrt.hal.device import backend_of

    drivers, reasons = list[str](), list[str]()
    for kind in dict.fromkeys(target.device for target in info.targets) or ["local"]:
        reason = why_not_runnable(info, "local-task" if kind == "local" else kind)
        if reason is None and kind != "local":
            try:
                reason = why_not_runnable(info, kind, backend_of(kind).subgroup_size, backend_of(kind).workgroup)
            except DeviceError as error:
                reason = str(error)
        if reason is None:
            drivers += ["local-task", "local-sync"] if kind == "local" else [kind]
        else:
            reasons.append(reason)
    return drivers, None if drivers else "\n".join(reasons)


def type_name(entry: Entry) -> str:
    return entry.quantization or ("bytes" if entry.untyped else entry.dtype.name)


def entry_summary(entry: Entry) -> tuple[Summary | None, str | None]:
    """The statistics of an array in a file, or why there are none."""
    if entry.untyped:
        return None, "The file gives no type for what is listed as bytes. Name one with --dtype for statistics."
    try:
        return summarize_chunks(entry.chunks()), None
    except Error as error:
        if entry.quantization is None:
            raise
        return None, f"Quantised tensors have no statistics. {error}"


class Difference(NamedTuple):
    """How the arrays of one name in two files compare. `comparison` is None if one file lacks the name."""

    name: str
    first: Entry | None
    second: Entry | None
    comparison: Comparison | None


def compare_files(first: list[Entry], second: list[Entry], rtol: float | None, atol: float | None) -> list[Difference]:
    """Compare arrays of the same name, streaming both. Two files of one array each are compared whatever the names."""
    if len(first) == len(second) == 1:
        return [_difference(first[0].name or second[0].name, first[0], second[0], rtol, atol)]
    left, right = ({entry.name: entry for entry in entries} for entries in (first, second))
    return [_difference(name, left.get(name), right.get(name), rtol, atol) for name in left | right]


def _difference(
    name: str, first: Entry | None, second: Entry | None, rtol: float | None, atol: float | None
) -> Difference:
    if first is None or second is None:
        return Difference(name, first, second, None)
    a, b = _typed_like(first, second), _typed_like(second, first)
    chunks = a.row_major_chunks(), b.row_major_chunks()
    return Difference(name, a, b, compare_chunks(*chunks, a.shape, b.shape, rtol, atol))


def _typed_like(entry: Entry, other: Entry) -> Entry:
    """An entry with no type of its own takes that of its counterpart, or else is compared as bytes."""
    if entry.untyped and not other.untyped and other.quantization is None and entry.nbytes == other.nbytes:
        return replace(entry, dtype=other.dtype, shape=other.shape)
    return entry.typed(np.dtype(np.uint8))
