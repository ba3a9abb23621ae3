"""Timing on a noisy machine: contenders take turns, and medians are compared."""

import itertools
import mmap
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import shortrt as srt

# A child's peak starts at its parent's size, so a small process stands between this one and the script.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@dataclass
class Settings:
    uris: list[str] | None = None
    models: list[str] | None = None  # of the zoo
    sizes: Sequence[str] = ("usual",)  # of the zoo's models; only the suite `zoo` takes more than the first
    interfaces: Sequence[str] = ("fixed",)
    threads: Sequence[str] = ("all",)
    seconds: float = 2  # that a race of models lasts, unless three rounds take longer
    pattern: str = ""  # for the names of the cases
    baseline: Path | None = None  # another checkout of shortrt
    llama_benches: list[Path] | None = None  # of llama.cpp first, and then of any forks
    once: bool = False  # run everything, but measure nothing well


settings = Settings()


def devices() -> list[srt.Device]:
    """For the suites that measure each device."""
    return [srt.device(uri) for uri in settings.uris] if settings.uris else srt.devices()


@dataclass(frozen=True)
class Row:
    """One figure. With a peer, `target` bounds `ours / peer`; without one, it bounds `ours`.

    A time within a tenth of its floor meets any target.
    """

    name: str
    ours: float
    peer_name: str | None = None
    peer: float | None = None
    unit: str = "s"
    target: float | None = None
    setting: str = ""  # the precision and the threads of each side
    floor: float | None = None
    lacking: str = ""  # the instructions that the CPU lacks, if the row is unmeasured

    @property
    def missed(self) -> bool:
        return not (self.target is None or self.score <= self.target or self.is_at_floor or self.lacking)

    @property
    def is_at_floor(self) -> bool:
        return self.floor is not None and self.ours <= 1.1 * self.floor

    @property
    def score(self) -> float:
        return self.ours if self.peer is None else self.ours / self.peer


def resident_mib() -> float:
    """This process's memory, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def peak_mib(command: list[str]) -> float:
    """The most memory that a command holds."""
    return int(subprocess.check_output([sys.executable, "-c", _LAUNCHER, *command])) / 2**20


def interleave(*contenders: Callable[[], object], rounds: int = 15, inner: int = 1) -> list[float]:
    """The median seconds a call of each contender, over `rounds` turns of `inner` calls, after one warm-up turn."""
    if settings.once:
        rounds = inner = 1
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, times in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            for _ in range(inner):
                contender()
            times.append((time.perf_counter() - start) / inner)
    return [statistics.median(times[1:]) for times in samples]


def take_turns(*turns: Callable[[], list[float]], rounds: int, seconds: float = 0) -> list[float]:
    """The median seconds a call of each contender, whose turn gives the times of some calls.

    There are at least `rounds` rounds, and more until `seconds` have passed.
    """
    samples: list[list[float]] = [[] for _ in turns]
    end = time.perf_counter() + seconds
    for done in itertools.count(1):
        for turn, times in zip(turns, samples, strict=True):
            times += turn()
        if settings.once or (done >= rounds and time.perf_counter() >= end):
            break
    return [statistics.median(times) for times in samples]
