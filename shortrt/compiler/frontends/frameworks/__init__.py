"""Programs of PyTorch and of JAX. Telling what an object is imports neither."""

import mmap
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shortrt.compiler.frontends.sources import Exported
from shortrt.errors import ArgumentError

_REMEDY = "Give a path, an nn.Module, a function, an export of PyTorch or JAX, or an onnx.ModelProto."


def recognise(given: Any, example: Any = None, dynamic_shapes: Any = None) -> Path | str | bytes | Exported:
    """A framework's program for an object or a file of its own. Any other path, text or bytes stay as they are."""

    def is_a(module: str, name: str) -> bool:
        return isinstance(given, getattr(sys.modules.get(module), name, ()))

    is_module, is_jitted = is_a("torch.nn", "Module"), is_a("jax.stages", "Wrapped")
    if callable(given) and not (is_module or is_jitted or is_a("torch.export", "ExportedProgram")):
        if not _has_tensors(example):
            raise ArgumentError(
                "A plain function is traced by PyTorch, on an example of its arguments.\n"
                "Give tensors as example=(x,). For a function of JAX, give jax.jit(function)."
            )
        from shortrt.compiler.frontends.frameworks.pytorch.functions import as_module

        given, is_module = as_module(given), True
    if dynamic_shapes is not None and not is_module:
        remedy = "For JAX, give jax.ShapeDtypeStruct with a symbolic shape in the example." * is_jitted
        raise ArgumentError(
            f"dynamic_shapes applies only to an nn.Module or a function of tensors.\n{remedy or 'Leave it out.'}"
        )
    if is_module or is_jitted:
        if example is None:
            raise ArgumentError(
                f"A {'module' if is_module else 'function'} is traced on an example of its arguments.\n"
                "Give them as a tuple: example=(x,)"
            )
        named = dict(example) if isinstance(example, Mapping) else {}
        ordered = () if isinstance(example, Mapping) else example if isinstance(example, tuple | list) else (example,)
        if is_module:
            from shortrt.compiler.frontends.frameworks.pytorch.programs import from_module

            return from_module(given, tuple(ordered), named, dynamic_shapes)
        from shortrt.compiler.frontends.frameworks.jax.programs import from_function

        return from_function(given, tuple(ordered), named)
    if example is not None:
        raise ArgumentError("example applies only to an nn.Module or a function.\nLeave it out.")
    if is_a("onnx", "ModelProto"):
        if given.ByteSize() >= 2**31:
            raise ArgumentError("The model is over 2 GiB.\nSave it with external data, and give its path.")
        return bytes(given.SerializeToString())
    saved_by = _saved_by(given) if isinstance(given, Path | bytes) else ""
    if saved_by == "torch" or is_a("torch.export", "ExportedProgram"):
        from shortrt.compiler.frontends.frameworks.pytorch.programs import TorchProgram

        return TorchProgram(given)
    if saved_by == "jax" or is_a("jax.export", "Exported"):
        from shortrt.compiler.frontends.frameworks.jax.programs import JaxProgram

        return JaxProgram(given)
    if not isinstance(given, Path | str | bytes | Exported):
        raise ArgumentError(f"Expected the path of a file or a model, but got {given!r:.60}.\n{_REMEDY}")
    return given


def _has_tensors(example: Any) -> bool:
    if (torch := sys.modules.get("torch")) is None:
        return False
    leaves = torch.utils._pytree.tree_leaves(dict(example) if isinstance(example, Mapping) else example)
    return any(map(torch.is_tensor, leaves))


def _saved_by(source: Path | bytes) -> str:
    """The framework whose archive this is. JAX's has no mark of its own, but holds a module that has."""
    if isinstance(source, bytes):
        return _marked(source, "")
    try:
        if not source.is_file():  # a pipe can be read only once
            return ""
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _marked(data, source.suffix.lower())
    except (OSError, ValueError):  # whoever reads it next says why
        return ""


def _marked(data: bytes | mmap.mmap, suffix: str) -> str:
    if data[:4] == b"PK\x03\x04":
        return "torch" if suffix == ".pt2" or b"/archive_format" in data[-4096:] else ""
    return "jax" if data[1:4] == bytes(3) and data[8:12] != b"IREE" and data.find(b"StableHLO_v") > 0 else ""
