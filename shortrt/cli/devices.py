"""List the devices that open on this machine, by the URIs that --device takes."""

import argparse

from shortrt.cli import flags
from shortrt.cli.report import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    from shortrt.tools.inspection import describe_devices

    found = describe_devices()
    if args.json:
        print_json({"devices": found})
    else:
        print_table(["URI", "name"], [(device["uri"], device["name"]) for device in found], left=2)
    return 0
