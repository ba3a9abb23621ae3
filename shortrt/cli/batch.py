"""Run a function over every row of its inputs, into a folder of results. Run it again to resume."""

import argparse
import os
import re
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress

from shortrt.cli import flags
from shortrt.cli.report import duration, plural, print_json, printable
from shortrt.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program_flags(parser)
    add = parser.add_argument_group("the run", "Repeat --device to use several.").add_argument
    add(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]VALUE",
        help="@rows.npy, @all.npz, @all.safetensors:key, '@shard-*.npy', or a number that every batch gets",
    )
    add("--out", required=True, metavar="DIR", help="gets one NAME.npy for each result, and manifest.json")
    add("--batch-size", type=flags.count, metavar="N", help="rows in a batch; needed unless the program fixes it")
    add("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT or `auto`; `local` starts one")
    add("--no-progress", action="store_true", help="show no progress bar")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    started = time.monotonic()
    from shortrt.cli import loading
    from shortrt.hal.device import as_device
    from shortrt.tools.batch.inputs import gather
    from shortrt.tools.batch.model import Model
    from shortrt.tools.batch.running import run

    given = gather([_input(text) for text in args.input])
    if args.ray is None:
        each = [argparse.Namespace(**vars(args) | {"device": [uri]}) for uri in args.device or [None]]
        devices = [as_device(loading.choose_device(one)) for one in each]
    elif args.task_topology_group_count or args.task_topology_max_group_count:
        raise ArgumentError("With --ray, a node's CPUs set its number of threads.\nLeave --task_topology_* out.")
    else:
        devices = args.device
    with ExitStack() as cleanup:
        cleanup.enter_context(redirect_stdout(sys.stderr))  # Ray prints its warnings, which would spoil the report
        paths = loading.module_paths(args, cleanup)
        model = Model(paths, args.function, loading.parameters(args), args.flags, dict(args.shapes) or None, args.check)
        manifest = run(model, given, args.out, args.batch_size, devices, args.ray, not args.no_progress, started)
    if args.json:
        print_json(manifest)
        return 0
    for result in manifest["results"]:
        print(f"{printable(os.path.join(args.out, result['file']))}: {result['dtype']}{result['shape']}")
    print(f"Complete: {plural(manifest['rows'], 'row')}, after {duration(time.monotonic() - started)}.")
    return 0


def _input(text: str) -> tuple[str | None, object]:
    """`[NAME=]@FILE` or `[NAME=]NUMBER`. Both a name and a path may hold a `=`."""
    if found := re.fullmatch(r"(?:([^@].*?)=)??@(.+)", text, re.DOTALL):
        return found[1], found[2]
    name, _, value = text.rpartition("=")
    for number in (int, float):
        with suppress(ValueError):
            return name or None, number(value)
    raise ArgumentError(f"--input={text[:200]} is neither a file nor a number.\nWrite a file as NAME=@rows.npy.")
