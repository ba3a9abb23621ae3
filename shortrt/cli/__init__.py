"""The `shortrt` command.

Each subcommand is a module with `add_arguments(parser)` and `main(args)`, which returns the exit status. They import
NumPy and IREE inside `main`, so that help and usage errors come at once.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from shortrt import __version__
from shortrt.cli import flags
from shortrt.errors import Error

COMMANDS = {
    "devices": "list the devices that open on this machine",
    "compile": "compile MLIR, ONNX or a framework's export to a .vmfb",
    "check": "run a model beside its reference, and name the first node that differs",
    "run": "call a function, with the flags of iree-run-module",
    "inspect": "describe a .vmfb, an ONNX model or an array file, or compare two array files",
    "bench": "time a function, and each of its dispatches",
    "trace": "show what every dispatch of a function writes, and which made the first NaN",
    "generate": "continue a prompt, or chat, with a language model",
    "batch": "run a function over every row of a dataset, on this machine or a Ray cluster",
    "cache": "show the cache's place, size and limit, or clear it",
}

_COULD_NOT_RUN, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. The status is 0 if all is well, 1 if outputs differ, and 2 if it could not run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except SystemExit as exit_:  # argparse, after help or a usage error
        return int(exit_.code or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _COULD_NOT_RUN
    except Error as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except MemoryError:
        return _fail("This machine ran out of memory.")
    except Exception:  # a fault in shortrt, which Python's own status 1 would pass off as a difference in outputs
        sys.excepthook(*sys.exc_info())
        return _COULD_NOT_RUN
    return status


def _fail(message: str) -> int:
    print(f"shortrt: error: {message}", file=sys.stderr)
    return _COULD_NOT_RUN


def _dispatch(words: list[str]) -> int:
    if not words or words[0] not in COMMANDS:
        parser = _overview()
        parser.parse_args(words[:1] or ["--help"])
        parser.error("the command must come first")
    command = importlib.import_module(f"shortrt.cli.{words[0]}")
    parser = argparse.ArgumentParser(prog=f"shortrt {words[0]}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    parser.add_argument("--verbose", action="store_true", help="report each recipe, with IREE's own messages")
    if (args := flags.parse(parser, words[1:])).verbose:
        import logging

        logging.basicConfig(format="%(message)s")
        logging.getLogger("shortrt").setLevel(logging.DEBUG)
    return int(command.main(args))


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shortrt",
        description="Compile, run and inspect IREE programs.",
        epilog="`shortrt COMMAND --help` lists a command's flags. "
        "Exit status: 0 if all is well, 1 if outputs differ from those expected, 2 if it could not run.",
    )
    parser.add_argument("--version", action="version", version=f"shortrt {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser
