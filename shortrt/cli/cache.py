"""Show where the cache of compiled programs and packed weights lies, its size and its limit."""

import argparse

from shortrt.cli import flags
from shortrt.cli.report import print_json, printable, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove all but tuning records and what is in use")
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.compiler.driver import cache, upkeep

    root, limit = cache.folder(), upkeep.limit()
    removed, kept = sum(each.nbytes for each in cache.clear()) if args.clear else 0, list(upkeep.entries(root))
    nbytes, records = sum(each.nbytes for each in kept), len(list(root.glob("tuning/*.json")))
    if args.json:
        report = {"folder": str(root.parent), "entries": len(kept), "nbytes": nbytes, "limit": limit}
        print_json(report | {"tuning_records": records, "removed": removed})
        return 0
    print(
        f"folder          {printable(str(root.parent))}\nentries         {len(kept):,}\nsize            {size(nbytes)}"
    )
    print(f"limit           {size(limit)} (set {upkeep.VARIABLE} to change it)\ntuning records  {records:,}")
    if args.clear:
        print(f"removed         {size(removed)}")
    return 0
