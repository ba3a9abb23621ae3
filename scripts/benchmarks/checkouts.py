"""Running a model in a new process, with this checkout of shortrt or with another."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peers import THREADS, Feed

_SCRIPTS = Path(__file__).resolve().parents[1]
HERE = _SCRIPTS.parent


class Work(NamedTuple):
    """A model and its inputs."""

    model: Path
    feed: Feed
    fixed: bool = False  # whether the axes are fixed at the feed's sizes

    @contextmanager
    def command(self, checkout: Path, cache: Path, *flags: str, engine: str = "shortrt") -> Iterator[list[str]]:
        """For `side.py`."""
        with tempfile.TemporaryDirectory() as folder:
            np.savez(feed := Path(folder, "feed.npz"), **self.feed)
            # Without -P, a package in the current folder would come before the checkout's.
            start = [
                "env",
                f"PYTHONPATH={checkout}{os.pathsep}{_SCRIPTS}",
                f"SHORTRT_CACHE={cache}",
                sys.executable,
                "-P",
            ]
            options = [f"--threads={THREADS}", *["--fixed"] * self.fixed, *flags]
            yield [*start, "-m", "benchmarks.side", engine, str(self.model), str(feed), *options]


class Side:
    """A process that has loaded a model."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.load_seconds: float = self._answer()

    def turn(self) -> list[float]:
        return list(self._ask("turn"))

    def page_faults(self) -> float:
        return float(self._ask("faults"))

    def _ask(self, question: str) -> Any:
        print(question, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise subprocess.CalledProcessError(self._process.wait(), self._process.args)
        return json.loads(line)


@contextmanager
def loaded(work: Work, checkout: Path, cache: Path, check: bool = True) -> Iterator[Side]:
    with (
        work.command(checkout, cache, "--serve", *["--unchecked"] * (not check)) as command,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
    ):
        yield Side(process)


@contextmanager
def empty_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
