"""Export real architectures, run them through shortrt, and compare the results with those of their own library.

A network has random weights, and is exported by both of PyTorch's exporters, with fixed and with dynamic axes. A forest
is fitted by scikit-learn and exported by skl2onnx.
Each export is right, refused, wrong or crashed, and the exit status is 1 if any is wrong or crashed. An export that
fails, or on which ONNX Runtime too gives other results, is "not exportable". Exports are kept in the user's cache.

    python scripts/zoo.py                                     # everything
    python scripts/zoo.py gpt2 resnet --exporter dynamo --shapes dynamic
"""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from architectures.catalogue import ARCHITECTURES, EXPORTERS, SHAPES, Export, cache_folder
from architectures.definition import SIZES
from tqdm import tqdm
from trials.running import OUTCOMES, Trial, Verdict, exit_status, run_trial, totals

from shortrt.compiler.driver.provenance import Provenance

NOT_EXPORTABLE, EXPORTED = "not exportable", "exported"


class Row(NamedTuple):
    export: Export
    verdict: Verdict
    load_seconds: float | None = None
    build: Provenance | None = None

    def __str__(self) -> str:
        name, exporter, shapes, _ = self.export
        seconds = "" if self.load_seconds is None else f"{self.load_seconds:.1f} s"
        build = self.build
        made = "" if build is None else f"{build.recipe}, {sum(build.kernels.values())} kernels, {build.verdict}"
        details = self.verdict.summary or made
        return f"{name:17}{exporter:12}{shapes:8}{self.verdict.outcome:15}{seconds:>7}  {details}".rstrip()


def export_missing(exports: Sequence[Export]) -> None:
    if missing := [export for export in exports if not export.is_current()]:
        from architectures.exporting import write  # this imports PyTorch, which a filled cache does without

        for export in tqdm(missing, desc="Exporting", unit="model", disable=None):
            write(export)


def try_export(export: Export, options: argparse.Namespace) -> Row:
    if problem := export.problem():
        return Row(export, Verdict(NOT_EXPORTABLE, problem))
    if options.export_only:
        return Row(export, Verdict(EXPORTED))
    result = run_trial(Trial(export.model, [export.runs()], options.device, options.check), options.limit)
    return Row(export, result.failure or result.verdicts[0], result.load_seconds, result.build)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--exporter", choices=EXPORTERS, help="only this exporter")
    parser.add_argument("--shapes", choices=SHAPES, help="only these exports")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many models to try at a time")
    parser.add_argument("--limit", type=float, default=300, metavar="SECONDS", help="the time allowed for one model")
    parser.add_argument("--check", action="store_true", help="let shortrt check each build, and refuse a wrong one")
    parser.add_argument("--export-only", action="store_true", help="fill the cache, and load nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the outcomes here")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ARCHITECTURES]:
        parser.error(f"there is no architecture {unknown[0]!r}; choose from {', '.join(ARCHITECTURES)}")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def main() -> int:
    options = parse_arguments()
    exports = [
        Export(name, exporter, shapes, options.size)
        for name in options.names or ARCHITECTURES
        for exporter, shapes in itertools.product(ARCHITECTURES[name].exporters, SHAPES)
        if options.exporter in (None, exporter) and options.shapes in (None, shapes)
    ]
    export_missing(exports)

    rows = []
    pool = ThreadPoolExecutor(options.jobs)
    try:
        for row in pool.map(lambda export: try_export(export, options), exports):
            print(row, flush=True)
            rows.append(row)
    finally:
        pool.shutdown(cancel_futures=True)
    if options.json:
        records = [
            row.export._asdict()
            | row.verdict._asdict()
            | {"load_seconds": row.load_seconds, "build": row.build and row.build._asdict()}
            for row in rows
        ]
        options.json.write_text(json.dumps(records, indent=1) + "\n")
    outcomes = [row.verdict.outcome for row in rows]
    kinds = [EXPORTED] if options.export_only else OUTCOMES
    print(f"{len(rows)} exports in {cache_folder()}: {totals(outcomes, [*kinds, NOT_EXPORTABLE])}")
    print(f"ONNX Runtime gives the networks' results for {len(rows) - outcomes.count(NOT_EXPORTABLE)}")
    return exit_status([outcome for outcome in outcomes if outcome != NOT_EXPORTABLE])


if __name__ == "__main__":
    sys.exit(main())
