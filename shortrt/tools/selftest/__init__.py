"""Trying a device in a child process, so that a driver that crashes or hangs is reported like any other failure."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from shortrt import __version__
from shortrt.errors import Error
from shortrt.hal.device import backend_of

CHECKS = ("transfers", "views", "calls", "barriers", "threads", "state", "reduction", "product")
TIMINGS = ("latency", "upload", "download")  # in seconds, and in bytes a second
SECONDS = 55.0
PROGRAM = Path(__file__).with_name("program.mlir")

_START = "import sys; sys.path[:] = {!r}; from shortrt.tools.selftest.checks import main; main(*sys.argv[1:])"
_FACTS = r"^(?:- )?(api|driver|driver_info|subgroup|gpu-compute-capability|gpu-arch-name|driver-max-cuda-version): (.*)"


class Outcome(NamedTuple):
    name: str
    status: str  # ok, failed or skipped
    detail: str = ""
    figure: float | None = None


def describe_system() -> dict[str, str]:
    """The versions that a bug report needs."""
    found = {"shortrt": __version__, "python": platform.python_version(), "system": platform.platform()}
    for package in ("iree-base-runtime", "iree-base-compiler", "numpy"):
        found[package] = next((each.version for each in metadata.distributions(name=package)), "not installed")
    return found


def describe_driver(uri: str) -> dict[str, str]:
    """What a GPU's driver says of its version and of the chip."""
    from shortrt.hal.device import device

    return dict(re.findall(_FACTS, backend_of(device(uri), start=False).report(), re.MULTILINE))


def try_device(uri: str) -> list[Outcome]:
    """One outcome for each check and timing, and one for the exit of the process."""
    _compile_for(uri)
    paths = [path for path in sys.path if isinstance(path, str) and os.path.isabs(path)]
    start = _START.format([*paths, str(Path(__file__).parents[3])])
    command = [sys.executable, "-X", "faulthandler", "-c", start, uri, *CHECKS, *TIMINGS]
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS, stdin=subprocess.DEVNULL)
        output, fault = done.stdout, _fault(done.returncode, done.stderr.decode(errors="replace"))
    except subprocess.TimeoutExpired as error:
        output, fault = error.stdout or b"", f"it had not ended after {SECONDS:g} s"
    outcomes = [Outcome(*json.loads(line)[1:]) for line in output.splitlines() if line.startswith(b'["check", ')]
    first, *rest = (*CHECKS, *TIMINGS, "exit")[len(outcomes) :]
    outcomes.append(Outcome(first, "failed", fault) if fault else Outcome(first, "ok"))
    return outcomes + [Outcome(name, "skipped", "the process had ended") for name in rest]


def _compile_for(uri: str) -> None:
    """Fill the cache first, so that a slow compiler is not taken for a hung device. The checks report any error."""
    from shortrt.arrays.kernels.programs import copy_program
    from shortrt.compiler import build, resolve_target

    with suppress(Error):
        target = resolve_target(uri)
        build(PROGRAM, target)
        if target.backend != "cpu":
            copy_program(target)


def _fault(status: int, messages: str) -> str | None:
    if status >= 0:
        return f"the process ended with status {status}: {messages.strip().rpartition(chr(10))[2]}" if status else None
    place = re.search(r'Current thread.*\n\s*File "(?:.*[/\\])?(.*)", (line .*)', messages)
    return f"the process died ({signal.strsignal(-status)})" + (f" at {place[1]}, {place[2]}" if place else "")
