"""Measure shortrt beside its peers: `python scripts/bench.py [SUITE ...] [--json FILE]`.

The exit status is 1 if a target is missed. Options that name things may be repeated. To time another checkout of
shortrt, put it on PYTHONPATH.
"""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import shortrt as srt

from benchmarks.harness import Row, settings

SUITES = ["calls", "transfers", "memory", "views", "kernels", "models", "zoo", "small", "precisions", "published"]
SUITES += ["clients", "frameworks", "llm", "cli", "batch", "operations", "loads", "regressions"]
# These are spelled out, since the modules that define them need libraries that most suites do without.
SIZES = ("tiny", "usual", "large")
INTERFACES = ("fixed", "dynamic", "vmfb", "torch.compile", "jax", "batch")


def quantity(value: float, unit: str) -> str:
    if unit == "s":
        scale, unit = next(((s, u) for s, u in ((1e6, "µs"), (1e3, "ms")) if value * s < 1000), (1.0, "s"))
        value *= scale
    return f"{value:.3g} {unit}" if value < 1000 else f"{value:,.0f} {unit}"


def line(row: Row) -> str:
    if row.lacking:
        return f"{row.name:<66} unmeasured  target {row.target:g}  [this CPU has no {row.lacking}]"
    text = f"{row.name:<66} {quantity(row.ours, row.unit):>10}"
    if row.peer is not None:
        text += f"  {row.score:5.2f}× {row.peer_name} ({quantity(row.peer, row.unit)})"
    if row.floor is not None:
        text += f"  {row.ours / row.floor:5.2f}× its floor"
    if row.target is not None:
        text += f"  target {row.target:g}: {'MISSED' if row.missed else 'met'}"
    return text + f"  [{row.setting}]" * bool(row.setting)


def run_here(suite: str) -> list[dict[str, object]]:
    print(f"# {suite}, with {Path(srt.__file__).parent}", flush=True)
    rows = []
    for row in importlib.import_module(f"benchmarks.{suite}").run():
        print(line(row), flush=True)
        rows.append({"suite": suite, **dataclasses.asdict(row), "missed": row.missed})
    return rows


def run_apart(suite: str) -> list[dict[str, object]]:
    """A process for each suite, so that one's threads and memory do not weigh on the next."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "rows.json")
        flags = [*sys.argv[1:], "--only", suite, "--ignore-targets", "--json", str(report)]
        subprocess.run([sys.executable, __file__, *flags], check=True)
        return list(json.loads(report.read_text()))


def checkout(text: str) -> Path:
    """Python would quietly import the installed package if the folder had none."""
    if not Path(text, "shortrt", "__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{text} is no checkout of shortrt")
    return Path(text).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--only", help=argparse.SUPPRESS)  # the suite of one of `run_apart`'s processes
    several = partial(parser.add_argument, action="append")
    several("--device", dest="uris", metavar="URI", help="for calls and transfers; all by default")
    several("--model", dest="models", metavar="NAME", help="for the suites of models; all by default")
    several("--size", dest="sizes", choices=SIZES, help="of the zoo's models; usual by default")
    several("--interface", dest="interfaces", choices=INTERFACES, help="for zoo; fixed by default")
    several("--threads", choices=("one", "all"), help="for zoo; all by default")
    several("--llama-bench", dest="llama_benches", type=Path, metavar="PATH", help="for llm: a peer's program")
    parser.add_argument("--seconds", type=float, help=f"that each model is timed for; {settings.seconds} by default")
    parser.add_argument("--once", action="store_true", help="time a single round, to see that a suite runs")
    parser.add_argument(
        "--case", dest="pattern", metavar="REGEX", help="for operations, precisions, clients and llm: only these"
    )
    parser.add_argument(
        "--baseline", type=checkout, metavar="FOLDER", help="for loads and regressions: another checkout"
    )
    parser.add_argument("--ignore-targets", action="store_true", help="exit with 0 even if one is missed")
    options = parser.parse_args()
    for field in dataclasses.fields(settings):
        if (given := getattr(options, field.name)) is not None:
            setattr(settings, field.name, given)
    suites = [options.only] if options.only else options.suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    rows = [row for suite in suites for row in (run_here if len(suites) == 1 else run_apart)(suite)]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(any(row["missed"] for row in rows) and not options.once and not options.ignore_targets)


if __name__ == "__main__":
    sys.exit(main())
