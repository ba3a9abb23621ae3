"""Compile an ONNX model and run it beside ONNX Runtime. The exit status is 1 if they differ."""

import argparse
from contextlib import ExitStack

from shortrt.cli import flags
from shortrt.cli.report import print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an ONNX file, or - for standard input")
    parser.add_argument("--device", default="local-task", metavar="URI", help="local-task unless given")
    flags.add_compiler_flags(parser, checks=False)
    flags.add_input_flags(parser)
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.cli import inputs, loading
    from shortrt.cli.values import read_values
    from shortrt.execution.function import caller_of
    from shortrt.loading import load
    from shortrt.tools.check import check_with_flags

    with ExitStack() as cleanup:
        source, shapes, samples = loading.input_path(args.file, cleanup), dict(args.shapes), None
        if args.input or args.random:
            given = read_values("--input", args.input, cleanup)
            with load(source, args.device, flags=args.flags, shapes=shapes, check=False) as program:
                signature = caller_of(loading.choose_function(program, "")).signature
                samples = inputs.arguments(args, given, signature, program.device)
        report = check_with_flags(source, samples, args.device, shapes, args.flags)
    if args.json:
        print_json(vars(report) | {"outputs": [output._asdict() for output in report.outputs]})
    else:
        print("\n".join(map(printable, str(report).splitlines())))
    return int(report.verdict == "differs")
