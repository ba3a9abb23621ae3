"""Call a function of a .vmfb, MLIR or ONNX file. It takes the flags and the value syntax of iree-run-module."""

import argparse
import sys
from contextlib import ExitStack

from shortrt.cli import flags
from shortrt.cli.report import print_json

_THRESHOLDS = {"f16": 1e-3, "bf16": 1e-2, "f32": 1e-4, "f64": 1e-4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program_flags(parser)
    flags.add_input_flags(parser)
    add = parser.add_argument_group("results").add_argument
    add(
        "--output",
        action="append",
        default=[],
        metavar="TO",
        help="one for each result: @x.npy, @x.bin, +FILE to append, - to print, empty to skip; "
        "or one @all.npz or @all.safetensors",
    )
    add("--output_max_element_count", type=int, default=1024, metavar="N", help="to print (default: 1024; -1: all)")
    add("--expected_output", action="append", default=[], metavar="[NAME=]VALUE", help="as --input, or (ignored)")
    for name, default in _THRESHOLDS.items():
        text = f"absolute tolerance (default: {default:g})"
        add(f"--expected_{name}_threshold", type=flags.amount, default=default, metavar="X", help=text)
    add("--expected_rtol", type=flags.amount, default=1e-5, metavar="X", help="relative tolerance (default: 1e-05)")
    add("--equality_mode", choices=["approximate", "exact"], default="approximate", help="exact compares bits")
    add("--print_statistics", choices=["true", "false"], help="print memory use at the end")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.cli import inputs, loading, outputs
    from shortrt.cli.values import read_values
    from shortrt.execution.function import caller_of, flat_call

    with ExitStack() as cleanup:
        given = read_values("--input", args.input, cleanup)
        expected = read_values("--expected_output", args.expected_output, cleanup)
        program = cleanup.enter_context(loading.load_program(args, loading.module_paths(args, cleanup)))
        function = loading.choose_function(program, args.function)
        destinations = outputs.destinations(args.output, len(caller_of(function).signature.outputs))
        arguments = inputs.arguments(args, given, caller_of(function).signature, program.device)
        if not args.json:
            print(f"EXEC @{function.name}", flush=True)
        results = outputs.results_of(caller_of(function).signature, flat_call(function)(*arguments))
        program.device.synchronize()  # a failure counts even if no result is read

        verdicts = outputs.check(args, expected, results) if args.expected_output else []
        match = all(verdict.match for verdict in verdicts)
        if match:
            outputs.write_files(destinations, results)
        elif set(destinations) - {"", "-"}:
            print("shortrt: no --output file was written, since the results differ.", file=sys.stderr)

        limit = args.output_max_element_count
        if args.json:
            shown = [{"name": r.name, **outputs.as_json(r.value, r.declared.dtype, limit)} for r in results]
            report = {"function": function.name, "device": program.device.uri, "results": shown}
            checks = [{"result": v.result, "match": v.match, "message": v.message, **v.details} for v in verdicts]
            print_json(report | ({"match": match, "checks": checks} if args.expected_output else {}))
        else:
            for index, result in enumerate(results):
                if destinations[index] == "-" if destinations else not args.expected_output:
                    label = "" if destinations else f"result[{index}]: "
                    print(label + outputs.as_text(result.value, result.declared.dtype, limit))
            for verdict in verdicts:
                if not verdict.match:
                    print(
                        f"[FAILED] {'' if verdict.result is None else f'result[{verdict.result}]: '}{verdict.message}"
                    )
            if args.expected_output and match:
                print("[SUCCESS] all function outputs matched their expected values.")
        if args.print_statistics == "true":
            print(program.device.memory(), file=sys.stderr)
    return 0 if match else 1
