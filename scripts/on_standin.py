"""Run a command with a stand-in for NVIDIA's driver, which executes kernels on the CPU. It needs Linux and `cc`.

The exit status is the command's, or 1 if any of its processes broke one of the stand-in's rules.

    python scripts/on_standin.py python -m pytest -m "" --device cuda --only-device tests/kernels
    python scripts/on_standin.py python scripts/zoo.py gpt2 --device cuda
"""

import argparse
import sys

from standins.running import run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capability", type=int, default=90, metavar="N", help="claim to be sm_N (default: 90)")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    try:
        return run(options.command, options.capability)
    except FileNotFoundError as error:
        parser.error(f"there is no program {error.filename!r}")


if __name__ == "__main__":
    sys.exit(main())
