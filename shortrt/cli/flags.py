"""The flags that several subcommands share, flag files, and the flags of iree-run-module that are refused."""

import argparse
import codecs
import os
import re
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from shortrt.errors import ArgumentError

_USE_IREE = "Leave it out, or use iree-run-module"
UNSUPPORTED = {
    "--list_drivers --list_devices --dump_devices --dump_task_topologies": "Use `shortrt devices`",
    "--device_profiling_* --print_device_statistics": "Use `shortrt bench --profile`",
    "--trace_execution --instrument_file": "Use `shortrt trace`",
    "--task_*": "Only --task_topology_group_count and --task_topology_max_group_count are",
    "--cuda_* --hip_* --vulkan_*": "Choose a GPU by its URI, as in --device=cuda://1",
    "--device_allocator --device_lead_allocator --device_replay_* --device_capture_*": _USE_IREE,
    "--executable_plugin --agents_md": _USE_IREE,
}
_WORKER_FLAGS = ("--task_topology_group_count", "--task_topology_max_group_count")
_PATHS = (
    "--input",
    "--output",
    "--expected_output",
    "--module",
    "--parameters",
    "--flagfile",
    "--save",
    "--plot",
    "--save-trace",
)
_LONGEST_FLAG_FILE = 256 << 20


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse a subcommand's words, with flag files expanded in place and `--iree-*` flags kept for the compiler."""
    parser.add_argument("--flagfile", metavar="FILE", help="read more flags from FILE, one to a line")
    compiles = parser.get_default("flags") is not None
    words = [f"--flag={word}" if compiles and word.startswith("--iree-") else word for word in _expand(words, ())]
    for name in (word.partition("=")[0] for word in words if not word.startswith(_WORKER_FLAGS)):
        for patterns, remedy in UNSUPPORTED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise ArgumentError(f"{name} is a flag of iree-run-module that is not supported.\n{remedy}.")
    args, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        from difflib import get_close_matches

        near = get_close_matches(unknown[0].partition("=")[0], parser._option_string_actions, 1, 0.75)
        remedy = f"Did you mean {near[0]}?" if near else f"`{parser.prog} --help` lists the flags."
        raise ArgumentError(f"Not understood: {' '.join(unknown)[:200]}\n{remedy}")
    return args


def _expand(words: Iterable[str], open_files: tuple[str, ...]) -> Iterator[str]:
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name.startswith("--") and len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
            value = value[1:-1]  # no shell has been through a flag file
        if equals and name in _PATHS:  # a shell expands ~ only at the start of a word
            value = re.sub(r"(^|[=@+])(~(?=/))", lambda found: found[1] + os.path.expanduser("~"), value, count=1)
        if name == "--flagfile":
            path = value if equals else next(remaining, "")
            if os.path.realpath(path) in open_files:
                raise ArgumentError(f"The flag file {path} includes itself.")
            yield from _expand(_read_flag_file(path), (*open_files, os.path.realpath(path)))
        elif word == "--print_statistics":  # IREE's booleans take a value only after =
            yield f"{word}=true"
        else:
            yield name + equals + value


def _read_flag_file(path: str) -> Iterator[str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(_LONGEST_FLAG_FILE)
    except OSError as error:
        raise ArgumentError(f"Cannot read the flag file {path!r}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what PowerShell's > writes
    text = data.decode("utf-16", "replace") if wide else data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise ArgumentError(f"The flag file {path} is not text.\nSave it as UTF-8.")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = line.replace("\ufeff", "").strip()
        if not line or line.startswith(("#", "//")):
            continue
        # A flag, then its value after = or a space, then perhaps a comment.
        match = re.fullmatch(r"""(--[\w-]+)(?:(\s*=\s*|\s+(?![\s#]))(".*"|'.*'|.*?))?(?:\s+(?:#|//)\s.*)?""", line)
        if match is None:
            raise ArgumentError(f"{path}, line {number}: {line[:60]!r} is not a flag.\nWrite one --name=value a line.")
        yield f"{match[1]}={match[3]}" if match[2] else match[1]


def count(text: str) -> int:
    """A flag's value that is a whole number, zero or more."""
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"must be a whole number, zero or more, but got {text!r}")
    return int(text)


def amount(text: str) -> float:
    """A flag's value that is a number, zero or more."""
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number, zero or more, but got {text!r}")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, lengths = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]{1,18}([x,][0-9]{1,18})*)?", lengths):
        raise argparse.ArgumentTypeError(f"must be like input_ids=1x128, but got {text!r}")
    return name, tuple(map(int, re.findall(r"[0-9]+", lengths)))


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _precision(text: str) -> str:
    if text.lower() != "bf16":
        raise argparse.ArgumentTypeError(f"it can only be bf16, not {text!r}")
    from shortrt.compiler.driver.flags import BF16

    return BF16


def add_compiler_flags(parser: argparse.ArgumentParser, checks: bool = True) -> None:
    group = parser.add_argument_group("compiling a source", "Any --iree-* flag is passed to the compiler.")
    group.add_argument(
        "--flag", dest="flags", action="append", default=[], metavar="FLAG", help="any other compiler flag: --flag=--x"
    )
    group.add_argument(
        "--shape", dest="shapes", type=_shape, action="append", default=[], metavar="NAME=1x128", help="fix an input"
    )
    group.add_argument(
        "--precision", dest="flags", type=_precision, action="append", metavar="bf16", help="let products round to it"
    )
    if checks:
        text = "do not run an ONNX model beside ONNX Runtime first"
        group.add_argument("--no-check", dest="check", action="store_false", help=text)


def add_program_flags(parser: argparse.ArgumentParser) -> None:
    """Which program, which of its functions, and where. `shortrt.cli.loading` acts on these."""
    parser.add_argument("file", nargs="?", metavar="FILE", help="a .vmfb, MLIR or ONNX file, or - for standard input")
    add = parser.add_argument
    add("--module", action="append", default=[], metavar="FILE", help="the same; repeat it to link modules in order")
    add("--function", default="", metavar="NAME", help="needed only if there are several")
    add("--device", action="append", default=[], metavar="URI", help="local-task unless given")
    add("--parameters", action="append", default=[], metavar="[SCOPE=]FILE", help=".irpa, .safetensors or .gguf")
    add("--task_topology_group_count", type=count, default=0, metavar="N", help="the worker threads of local-task")
    add("--task_topology_max_group_count", type=count, default=0, metavar="N", help="at most this many of them")
    add("--module_mode", choices=["preload", "mmap"], help="mmap maps large files, which must not change")
    add("--parameter_mode", choices=["preload", "mmap", "file"], help=argparse.SUPPRESS)
    add_compiler_flags(parser)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """The arguments of a call. `shortrt.cli.inputs` acts on these."""
    add = parser.add_argument_group("inputs").add_argument
    add(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]VALUE",
        help="5, 2x2xf32=[1 2][3 4], 2x2xf32=@raw.bin, 2x2xf32=random, @x.npy, @all.npz, @all.safetensors:key",
    )
    add("--random", action="store_true", help="make every input that is not given from the signature")
    add("--seed", type=count, default=0, metavar="N", help="of random inputs (default: 0)")
