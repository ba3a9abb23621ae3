"""From files and text to a Program."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from shortrt.compiler.driver import cache
from shortrt.compiler.frontends.frameworks import recognise
from shortrt.compiler.frontends.sources import Exported
from shortrt.errors import ArgumentError, CompileError, LoadError
from shortrt.execution.code import Code
from shortrt.execution.parameters import Parameters, StrPath, normalise
from shortrt.execution.program import Program
from shortrt.files import atomic_write
from shortrt.formats.mapping import map_file
from shortrt.formats.vmfb.module import is_vmfb
from shortrt.hal.device import Device, as_device
from shortrt.hal.modules import Module, OnTrace

Shapes = Mapping[str, Sequence[int]]
Samples = bool | Sequence[Any] | Mapping[str, Any]
Precision = Literal["bf16"] | None


def compile(
    path: StrPath | Any,
    target: Device | str = "local-task",
    *,
    output: StrPath | None = None,
    flags: Iterable[str] = (),
    shapes: Shapes | None = None,
    tune: Samples = False,
    check: Samples = True,
    precision: Precision = None,
    example: Any = None,
    dynamic_shapes: Any = None,
) -> Path:
    """Compile whatever `load()` takes as a source. Returns the .vmfb: `output`, or else its place in the cache.

    `target` is a device, a URI, or a chip such as `hip:gfx942`. `flags` go to IREE's compiler, and `shapes` fixes
    inputs' shapes by name. `tune` times several builds and keeps the fastest: it is True, or sample inputs.
    A model that is compiled for a device is first run beside ONNX Runtime, PyTorch or JAX, unless `check` is False.
    Sample inputs as `check` are tried as well as made-up ones. `precision="bf16"` lets a model's products and
    convolutions round their operands to bf16, on a device that is faster so.

    >>> compile("programs/add.mlir").suffix
    '.vmfb'
    """
    path = _as_path(path)
    if isinstance(path, Path) and output and Path(output).exists() and path.exists() and path.samefile(output):
        raise ArgumentError(f"compile(): the output {output} is the source itself. Give another path.")
    source = recognise(path, example, dynamic_shapes)
    built = _build(source, target, _with_precision(flags, precision), shapes, tune, check, None)
    if output is None:
        return built
    try:
        with atomic_write(output) as file:
            file.write(map_file(built))
    except OSError as error:
        raise CompileError(
            f"Cannot write {output}: {error.strerror}.\nThe program is in the cache, as {built}."
        ) from None
    return Path(output)


def load(
    path: StrPath | Sequence[StrPath] | Any,
    device: Device | str | None = None,
    *,
    parameters: Parameters | None = None,
    flags: Iterable[str] = (),
    shapes: Shapes | None = None,
    tune: Samples = False,
    check: Samples = True,
    precision: Precision = None,
    example: Any = None,
    dynamic_shapes: Any = None,
    mmap: bool = False,
) -> Program:
    """Load a .vmfb, or a source through the cache. Several paths are linked in order.

    A source is an MLIR, ONNX or .pt2 file, an `onnx.ModelProto`, an `ExportedProgram` or a `jax.export.Exported`. With
    `example`, a tuple or a dict of arguments, it is an `nn.Module`, a function of tensors or a jitted JAX function.
    `dynamic_shapes` is as for `torch.export.export`, and a model of transformers takes any batch and length without it.
    A module that is on a GPU stays on it, unless `device` names another.

    `parameters` is a path, paths, or a dict from scope to those or to a dict of arrays. The rest is as for
    `compile()`. A .vmfb is native code: load it only from a source that you trust.

    Files are read into memory, and may change afterwards. With `mmap`, a large .vmfb or parameter file is mapped
    instead, and you vouch that it stays as it is for as long as the program lives.

    >>> load("programs/add.mlir")(np.ones(8, np.float32), [2] * 8).numpy().sum()
    np.float32(24.0)
    """
    flags = _with_precision(flags, precision)
    return _load(_sources(path, example, dynamic_shapes), device, None, parameters, flags, shapes, tune, check, mmap)


def loads(
    source: str | bytes,
    device: Device | str | None = None,
    *,
    parameters: Parameters | None = None,
    flags: Iterable[str] = (),
    shapes: Shapes | None = None,
    tune: Samples = False,
    check: Samples = True,
    precision: Precision = None,
) -> Program:
    """`load()` for MLIR text, or for the bytes of any file that it takes.

    >>> loads("func.func @twice(%x: i32) -> i32 { %y = arith.addi %x, %x : i32  return %y : i32 }")(21)
    42
    """
    if not isinstance(source, str | bytes | bytearray | memoryview):
        raise ArgumentError(f"loads() takes text or bytes, but got {type(source).__name__}. For a file, use load().")
    content = recognise(source if isinstance(source, str) else bytes(source))
    return _load([content], device, None, parameters, _with_precision(flags, precision), shapes, tune, check)


def load_traced(
    path: StrPath | Sequence[StrPath],
    device: Device | str | None,
    on_trace: OnTrace | None,
    *,
    parameters: Parameters | None = None,
    flags: Iterable[str] = (),
    shapes: Shapes | None = None,
    tune: Samples = False,
    check: Samples = True,
    mmap: bool = False,
) -> Program:
    """`load()`, with `on_trace` called for every set of tensors that the program traces."""
    return _load(_sources(path), device, on_trace, parameters, flags, shapes, tune, check, mmap)


def _sources(given: Any, *options: Any) -> list[Path | str | bytes | Exported]:
    if not (paths := [_as_path(each) for each in (given if isinstance(given, list | tuple) else [given])]):
        raise ArgumentError("load() needs at least one file.")
    return [*map(recognise, paths[:-1]), recognise(paths[-1], *options)]


def _load(
    sources: Sequence[Path | str | bytes | Exported],
    device: Device | str | None,
    on_trace: OnTrace | None,
    parameters: Parameters | None,
    flags: Iterable[str],
    shapes: Shapes | None,
    tune: Samples,
    check: Samples,
    mmap: bool = False,
) -> Program:
    if not isinstance(mmap, bool):
        raise ArgumentError(f"mmap must be True or False, but got {mmap!r}.")
    if device is None and isinstance(sources[-1], Exported):
        device = sources[-1].home
    target, given = as_device(device), normalise(parameters)
    flags = flags if isinstance(flags, str) else tuple(flags)
    compiled = [is_compiled(source) for source in sources]
    if (all(compiled) and flags) or (compiled[-1] and (shapes or tune is not False)):
        raise ArgumentError(
            "flags, precision, shapes and tune apply to a source, but this is a .vmfb.\nLoad its source instead."
        )
    if compiled[-1] and not isinstance(check, bool):
        raise ArgumentError("A .vmfb holds no model to check samples against.\nLoad its source instead.")
    modules: list[Module] = []
    for source, is_ready in zip(sources, compiled, strict=True):
        name = source.name if isinstance(source, Exported) else str(source) if isinstance(source, Path) else "<source>"
        if not is_ready:
            if len(modules) == len(sources) - 1:
                source = _build(source, target, flags, shapes, tune, check, parameters)
            else:  # a library's inputs are not the program's
                source = _build(source, target, flags, None, False, check is not False, parameters)
        assert isinstance(source, Path | bytes)
        if isinstance(source, bytes):
            modules.append(Module.from_bytes(source, name))
        else:  # What was just built lies in the cache, where no file is ever overwritten.
            modules.append(Module.read(source, name) if is_ready and not mmap else Module.open(source, name))
            cache.hold(source, modules[-1])
    return Program(Code(target, modules, given, mmap), on_trace)


def _with_precision(flags: Iterable[str], precision: object) -> Iterable[str]:
    if precision is None:
        return flags
    if precision != "bf16":
        raise ArgumentError(f'precision must be "bf16" or None, but got {precision!r}.\nLeave it out for float32.')
    from shortrt.compiler.driver.flags import BF16, checked_flags

    return (*checked_flags(flags), BF16)


def _as_path(path: Any) -> Any:
    """A Path, or else a framework's object as it is."""
    if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
        return path
    if not isinstance(path, str | os.PathLike) or "\n" in str(path) or "\0" in str(path):
        raise ArgumentError(f"Expected the path of a file, but got {path!r:.60}.\nFor text or bytes, use loads().")
    return Path(path)


def is_compiled(source: Path | str | bytes | Exported) -> bool:
    if isinstance(source, Path):
        if source.suffix.lower() == ".vmfb":
            return True
        try:
            with open(source, "rb") as file:
                source = file.read(64) if file.seekable() else b""
        except OSError as error:
            raise LoadError(f"Cannot read {source!s}: {error.strerror}.\nCheck the path.") from None
    return isinstance(source, bytes) and is_vmfb(source)


def _build(
    source: Path | str | bytes | Exported,
    target: Device | str,
    flags: Iterable[str],
    shapes: Shapes | None,
    tune: Samples,
    check: Samples,
    parameters: Parameters | None,
) -> Path:
    from shortrt.checking.requests import check_for
    from shortrt.compiler import build, resolve_target
    from shortrt.compiler.driver.targets import is_chip

    flags = flags if isinstance(flags, str) or not isinstance(flags, Iterable) else tuple(flags)

    def built(program: Path | str | bytes | Exported) -> Path:
        how = check_for(check, program, target)
        if tune is False or tune is None:
            return build(program, resolve_target(target), flags=flags, shapes=shapes, check=how)
        from shortrt.checking.samples import host_samples
        from shortrt.tuning.inputs import example_of
        from shortrt.tuning.search import tuned

        if is_chip(target):
            raise ArgumentError(f"Tuning runs the program, so it needs a device, but {target!r} is a chip.")
        samples, content = None if tune is True else tune, program
        if isinstance(content, Exported):
            samples = example_of(content.ports(shapes or {})) if tune is True else host_samples(tune, "tune", content)
            content = content.convert(shapes or {}).content
        return tuned(
            content, as_device(target), flags=flags, shapes=shapes, parameters=parameters, samples=samples, check=how
        )

    try:
        return built(source)
    except CompileError:
        if not isinstance(source, Exported) or source.fallback is None:
            raise
        return built(source.fallback())
