"""Time a function: the median, the 95th percentile and the throughput of calls on inputs already on the device."""

import argparse
import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shortrt.cli import flags
from shortrt.cli.report import duration, plural, print_json, print_table
from shortrt.errors import ArgumentError

_PROFILED_CALLS = range(5, 201)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program_flags(parser)
    flags.add_input_flags(parser)
    add = parser.add_argument_group("timing").add_argument
    add("--seconds", type=flags.amount, default=1.0, metavar="X", help="how long to measure (default: 1)")
    add("--calls", type=flags.count, default=0, metavar="N", help="measure exactly this many calls instead")
    add("--warmup", type=flags.count, default=3, metavar="N", help="calls before measuring (default: 3)")
    add("--profile", action="store_true", help="also time each dispatch")
    add("--save-trace", type=Path, metavar="OUT.json", help="profile, and save one call as a trace for Perfetto")
    add("--against", type=str.lower, choices=["onnxruntime"], help="also time an ONNX file in that runtime")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.cli import inputs, loading
    from shortrt.cli.values import read_values
    from shortrt.compiler.frontends.frameworks import recognise
    from shortrt.compiler.frontends.sources import open_source
    from shortrt.execution.function import caller_of
    from shortrt.files import atomic_write
    from shortrt.hal.profiling import check_driver
    from shortrt.loading import is_compiled
    from shortrt.tools import bench

    args.random = args.random or not args.input  # the values seldom matter to the time
    args.profile = args.profile or bool(args.save_trace)
    with ExitStack() as cleanup:
        given = read_values("--input", args.input, cleanup)
        paths = loading.module_paths(args, cleanup)
        if args.against and (
            is_compiled(paths[-1]) or recognise(paths[-1]) is not paths[-1] or open_source(paths[-1]).form != "onnx"
        ):
            raise ArgumentError(
                f"{paths[-1]} is not an ONNX file, so ONNX Runtime cannot run it.\nLeave --against out."
            )
        program = cleanup.enter_context(loading.load_program(args, paths))
        function, device = loading.choose_function(program, args.function), program.device
        if args.profile:
            check_driver(device)
        arguments = inputs.arguments(args, given, caller_of(function).signature, device)
        timing = bench.time_calls(
            function, arguments, device, seconds=args.seconds, calls=args.calls, warmup=args.warmup
        )
        report: dict[str, Any] = {"function": function.name, "device": device.uri, **timing._asdict()}
        if args.against:
            ours, theirs = bench.time_beside_onnx_runtime(paths[-1], function, arguments, device, args.seconds)
            report["against"] = {"peer": args.against, "ours": ours, "theirs": theirs, "ratio": ours / theirs}
        if args.profile:
            modules = loading.compiled(args, paths, device)
            parameters = loading.scoped_parameters(args, modules)
            calls = min(max(timing.calls, _PROFILED_CALLS[0]), _PROFILED_CALLS[-1])
            dispatches = bench.time_dispatches(modules, parameters, function.name, arguments, device, calls)
            report["dispatches"] = bench.profile_rows(dispatches, modules[-1], arguments)
        if args.save_trace:
            with atomic_write(args.save_trace) as file:
                file.write(json.dumps(bench.timeline(dispatches, report["dispatches"])).encode())

    if args.json:
        print_json(report)
        return 0
    print(f"{function.name} on {device}: {plural(timing.calls, 'call')} after {args.warmup} to warm up")
    print(f"median      {duration(timing.median)}\np95         {duration(timing.p95)}")
    print(f"throughput  {timing.calls_per_second:,.1f} calls/s")
    if args.against:
        print(
            f"against     {ours / theirs:.2f} of ONNX Runtime's time "
            f"({duration(ours)} and {duration(theirs)}, NumPy to NumPy)"
        )
    if args.profile:
        _print_profile(report["dispatches"])
    return 0


def _print_profile(rows: list[dict[str, Any]]) -> None:
    from shortrt.tools.origins import headline

    def cells(row: dict[str, Any]) -> list[str]:
        flops, moved, name = row["gflops_per_second"], row["gigabytes_per_second"], row["name"]
        rate = f"{flops:.3g} GFLOP/s" if flops else f"{moved:.3g} GB/s" if moved else ""
        shape = "" if row["shape"] is None else f"[{', '.join('?' if n is None else str(n) for n in row['shape'])}]"
        kernel = re.sub(r"_(\d.*|[0-9a-f]{16})$", "", name)  # without its sizes and its digest
        place = [headline(row["nodes"][0]) or name, kernel, shape] if row["nodes"] else [name, "", ""]
        return [*place, f"{row['launches']:g}", duration(row["seconds"]), f"{row['share']:.1%}", rate]

    table = [["dispatch", "kernel", "result", "launches", "time a call", "share", "rate"], *map(cells, rows)]
    table.append(["all", "", "", "", duration(sum(row["seconds"] for row in rows)), "", ""])
    placed = any(row["nodes"] for row in rows)
    header, *body = (line if placed else [line[0], *line[3:6]] for line in table)
    print()
    print_table(header, body, left=3 if placed else 1)
