"""List the devices that open on this machine, by the URIs that --device takes."""

import argparse
from typing import TYPE_CHECKING, Any

from shortrt.cli import flags
from shortrt.cli.report import duration, print_json, print_table, printable

if TYPE_CHECKING:
    from shortrt.tools.selftest import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_json_flag(parser)
    parser.add_argument("--test", action="store_true", help="check each device against NumPy, and time it")


def main(args: argparse.Namespace) -> int:
    from shortrt.tools.inspection import describe_devices

    found = describe_devices()
    if args.test:
        return _test(found, args.json)
    if args.json:
        print_json({"devices": found})
    else:
        print_table(["URI", "name"], [(device["uri"], device["name"]) for device in found], left=2)
    return 0


def _test(devices: list[dict[str, Any]], as_json: bool) -> int:
    from shortrt.tools import selftest

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    system, failed = selftest.describe_system(), []
    say("\n".join(f"{name:<20}{version}" for name, version in system.items()))
    for device in devices:
        device["facts"] = facts = selftest.describe_driver(device["uri"])
        say(f"\n{device['uri']}: {printable(device['name'])}")
        for name, value in facts.items():
            say(f"  {name}: {printable(value)}")
        outcomes = selftest.try_device(device["uri"])
        device["checks"] = [outcome._asdict() for outcome in outcomes]
        say("\n".join(f"  {outcome.name:<18}{_verdict(outcome)}" for outcome in outcomes))
        if any(outcome.status == "failed" for outcome in outcomes):
            failed.append(device["uri"])
    say(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    if as_json:
        print_json({"system": system, "devices": devices})
    return int(bool(failed))


def _verdict(outcome: "Outcome") -> str:
    if outcome.figure is not None:
        return duration(outcome.figure) if outcome.name == "latency" else f"{outcome.figure / 1e9:.1f} GB/s"
    return "ok" if outcome.status == "ok" else f"{outcome.status.upper()}: {printable(outcome.detail)}"
