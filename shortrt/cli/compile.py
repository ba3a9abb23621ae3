"""Compile an MLIR or ONNX file to a .vmfb, which also runs under iree-run-module."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shortrt.cli import flags
from shortrt.cli.report import print_json, size
from shortrt.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="an MLIR or ONNX file, or - for standard input")
    add(
        "--target",
        default="local-task",
        help="a device's URI, or a chip: hip:gfx942, cuda:sm_90, vulkan:rdna3, cpu:x86-64-v3 (default: local-task)",
    )
    add("-o", "--output", type=Path, metavar="OUT.vmfb", help="by default FILE's name with .vmfb, in this folder")
    add("--tune", action="store_true", help="time several builds, on the inputs if any are given, and keep the fastest")
    add("--parameters", action="append", default=[], metavar="[SCOPE=]FILE", help="the weights to tune with")
    flags.add_compiler_flags(parser)
    flags.add_input_flags(parser)
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.cli.loading import input_path
    from shortrt.loading import compile

    if not args.tune and (args.input or args.random or args.parameters):
        raise ArgumentError("Inputs and parameters are used only for tuning.\nAdd --tune, or leave them out.")
    if args.file == "-" and args.output is None:
        raise ArgumentError("Standard input has no name to give the .vmfb.\nAdd --output.")
    output = args.output or Path(f"{Path(args.file).stem}.vmfb")
    if str(output) == "-" or (output.exists() and not output.is_file()) or not output.parent.is_dir():
        raise ArgumentError(f"Cannot write {output}.\nGive --output the name of a file in a folder that exists.")
    with ExitStack() as cleanup:
        source = input_path(args.file, cleanup)
        options: dict[str, Any] = {"flags": args.flags, "shapes": dict(args.shapes) or None}
        if args.tune:
            _tune(args, source, output, options, cleanup)
        else:
            compile(source, args.target, output=output, check=args.check, **options)
    nbytes = output.stat().st_size
    if args.json:
        print_json({"output": str(output), "target": args.target, "nbytes": nbytes})
    else:
        print(f"Wrote {output} ({size(nbytes)}) for {args.target}")
    return 0


def _tune(args: argparse.Namespace, source: Path, output: Path, options: dict[str, Any], cleanup: ExitStack) -> None:
    from shortrt.checking.requests import check_for
    from shortrt.cli import inputs, loading
    from shortrt.cli.values import read_values
    from shortrt.compiler.driver.targets import is_chip
    from shortrt.execution.function import caller_of
    from shortrt.files import atomic_write
    from shortrt.hal.device import device
    from shortrt.loading import load
    from shortrt.tuning.search import tuned

    if is_chip(args.target):
        raise ArgumentError(f"Tuning runs the program, so --target must be a device, but {args.target} is a chip.")
    if output.exists() and source.exists() and output.samefile(source):
        raise ArgumentError(f"The output {output} is the source itself.\nGive another path.")
    target, parameters, samples = device(args.target), loading.parameters(args), None
    if args.input or args.random:
        given = read_values("--input", args.input, cleanup)
        with load(source, target, parameters=parameters, check=False, **options) as program:  # for its signature
            signature = caller_of(loading.choose_function(program, "")).signature
        samples = inputs.arguments(args, given, signature, target)
    built = tuned(
        source, target, parameters=parameters, samples=samples, check=check_for(args.check, source, target), **options
    )
    with atomic_write(output) as file:
        file.write(built.read_bytes())
