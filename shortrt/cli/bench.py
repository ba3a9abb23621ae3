"""Time a function: the median, the 95th percentile and the throughput of calls on inputs already on the device."""

import argparse
from contextlib import ExitStack

from shortrt.cli import flags
from shortrt.cli.report import duration, plural, print_json, print_table

_PROFILED_CALLS = range(5, 201)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program_flags(parser)
    flags.add_input_flags(parser)
    add = parser.add_argument_group("timing").add_argument
    add("--seconds", type=flags.amount, default=1.0, metavar="X", help="how long to measure (default: 1)")
    add("--calls", type=flags.count, default=0, metavar="N", help="measure exactly this many calls instead")
    add("--warmup", type=flags.count, default=3, metavar="N", help="calls before measuring (default: 3)")
    add("--profile", action="store_true", help="also time each dispatch")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.cli import inputs, loading
    from shortrt.cli.values import read_values
    from shortrt.execution.function import caller_of
    from shortrt.hal.profiling import check_driver
    from shortrt.tools.bench import time_calls, time_dispatches

    args.random = args.random or not args.input  # the values seldom matter to the time
    with ExitStack() as cleanup:
        given = read_values("--input", args.input, cleanup)
        paths = loading.module_paths(args, cleanup)
        program = cleanup.enter_context(loading.load_program(args, paths))
        function, device = loading.choose_function(program, args.function), program.device
        if args.profile:
            check_driver(device)
        arguments = inputs.arguments(args, given, caller_of(function).signature, device)
        timing = time_calls(function, arguments, device, seconds=args.seconds, calls=args.calls, warmup=args.warmup)
        dispatches = []
        if args.profile:
            modules = loading.compiled(args, paths, device)
            parameters = loading.scoped_parameters(args, modules)
            calls = min(max(timing.calls, _PROFILED_CALLS[0]), _PROFILED_CALLS[-1])
            dispatches = time_dispatches(modules, parameters, function.name, arguments, device, calls)

    if args.json:
        report = {"function": function.name, "device": device.uri, **timing._asdict()}
        print_json(report | ({"dispatches": [dispatch._asdict() for dispatch in dispatches]} if args.profile else {}))
        return 0
    print(f"{function.name} on {device}: {plural(timing.calls, 'call')} after {args.warmup} to warm up")
    print(f"median      {duration(timing.median)}\np95         {duration(timing.p95)}")
    print(f"throughput  {timing.calls_per_second:,.1f} calls/s")
    if args.profile:
        total = sum(dispatch.seconds for dispatch in dispatches)
        rows = [(d.name, f"{d.launches:g}", duration(d.seconds), f"{d.seconds / (total or 1):.1%}") for d in dispatches]
        print()
        print_table(["dispatch", "launches", "time a call", "share"], [*rows, ("all", "", duration(total), "")])
    return 0
