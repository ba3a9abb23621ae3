"""From the flags that name a program to the program itself."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shortrt.errors import ArgumentError
from shortrt.execution.function import Function
from shortrt.execution.program import Program, main_functions
from shortrt.formats.mapping import map_file
from shortrt.formats.vmfb.module import is_vmfb, read_info
from shortrt.hal.cores import allowed_cpus, workers_within_quota
from shortrt.hal.device import Device, device
from shortrt.hal.modules import OnTrace
from shortrt.loading import compile, is_compiled, load_traced


def module_paths(args: argparse.Namespace, cleanup: ExitStack) -> list[Path]:
    """The files to link, in order: each --module, then the positional one."""
    names = [*args.module, *([args.file] if args.file else [])]
    if not names or not all(names):
        raise ArgumentError("No program is given.\nName a .vmfb, MLIR or ONNX file, or - for standard input.")
    return [input_path(name, cleanup) for name in names]


def input_path(name: str, cleanup: ExitStack) -> Path:
    """A file that can be read more than once: the one named, or a copy of standard input or of a pipe."""
    if name != "-" and not Path(name).is_fifo():
        return Path(name)
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    if not data:
        raise ArgumentError(f"{'Standard input' if name == '-' else name} is empty, so there is no program to read.")
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    path = Path(folder, "stdin.vmfb" if is_vmfb(data) else "stdin")
    path.write_bytes(data)
    return path


def is_traceable(path: Path) -> bool:
    """Whether a file is a source, or was compiled with tracing."""
    return not is_compiled(path) or "hal.buffer_view.trace" in read_info(map_file(path), str(path)).imports


def choose_device(args: argparse.Namespace) -> Device | None:
    if len(args.device) > 1:
        raise ArgumentError("--device is given more than once, which is not supported: a program runs on one device.")
    uri = args.device[0] if args.device else None
    usable = workers_within_quota() or len(allowed_cpus())
    workers = args.task_topology_group_count or min(args.task_topology_max_group_count, usable)
    if workers and (uri or "local-task").startswith("local-task"):  # as in IREE, other drivers ignore the count
        return device(uri or "local-task", workers=workers)
    return None if uri is None else device(uri)


def _parameter_files(args: argparse.Namespace) -> list[tuple[str, str]]:
    """Each --parameters as its scope and path. A path may hold a `=`, so a file of the whole name comes first."""
    pairs = []
    for text in args.parameters:
        scope, equals, path = text.partition("=")
        pairs.append((scope, path) if equals and not os.path.exists(text) else ("", text))
    return pairs


def parameters(args: argparse.Namespace) -> dict[Any, list[str]] | None:
    """Files without a scope come under None, and serve every scope that is not given."""
    scopes: dict[Any, list[str]] = {}
    for scope, path in _parameter_files(args):
        scopes.setdefault(scope or None, []).append(path)
    return scopes or None


def scoped_parameters(args: argparse.Namespace, modules: list[Path]) -> list[tuple[str, str]]:
    """The same for IREE's own tools, which need each file with each scope that it serves."""
    given = parameters(args) or {}
    needed = {need.scope or "" for path in modules for need in read_info(map_file(path), str(path)).parameters}
    scopes = dict.fromkeys(["", *sorted(needed)], given.pop(None, [])) | given
    return [(scope, path) for scope, paths in scopes.items() for path in paths]


def load_program(args: argparse.Namespace, paths: list[Path], on_trace: OnTrace | None = None) -> Program:
    options: dict[str, Any] = {"parameters": parameters(args), "flags": args.flags, "shapes": dict(args.shapes) or None}
    modes = {args.module_mode, args.parameter_mode}
    options["mmap"] = "mmap" in modes and "preload" not in modes
    return load_traced(paths, choose_device(args), on_trace, check=args.check, **options)


def compiled(args: argparse.Namespace, paths: list[Path], target: Device) -> list[Path]:
    """The .vmfb for each file: itself, or its entry in the cache."""
    shapes = {paths[-1]: dict(args.shapes)}  # a library's inputs are not the program's
    options: dict[str, Any] = {"flags": args.flags, "check": args.check}
    return [p if is_compiled(p) else compile(p, target, shapes=shapes.get(p), **options) for p in paths]


def choose_function(program: Program, name: str) -> Function:
    """The function of this name or, without one, the only function of the last module."""
    choices = main_functions(program)
    if not name and len(choices) == 1:
        return choices[0]
    try:
        return program[name.removeprefix("@").removesuffix("$async")]
    except ArgumentError:
        problem = f"has no function {name!r}" if name else f"has {len(choices)} functions"
        listed = "".join(f"\n  {function.signature}" for function in choices)
        remedy = listed and f"\nChoose one with --function=NAME:{listed}"
        raise ArgumentError(f"The program {problem}.{remedy}") from None
