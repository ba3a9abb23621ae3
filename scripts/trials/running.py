"""Giving a model to a child process, which may crash or hang without ending the run."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from shortrt.compiler.driver.provenance import Provenance
from trials.comparing import Run

OUTCOMES = ("right", "refused", "wrong", "crashed")
OF_THE_CHECK = ("alarm", "unchecked")  # for a model that is right on its own inputs


class Trial(NamedTuple):
    """A model of one or more disjoint parts, each with its runs. The model has their inputs and outputs in order."""

    model: Path
    parts: Sequence[Sequence[Run]]
    device: str
    check: bool = False
    graphs: Sequence[bytes] = ()  # each part as a model of its own, to have shortrt's check judge each by itself


class Verdict(NamedTuple):
    outcome: str
    why: str = ""

    @property
    def summary(self) -> str:
        """The first line, and for a refusal the second too, since the first may say only that nothing compiles."""
        lines = [line.strip() for line in self.why.splitlines() if line.strip()]
        return " ".join(lines[: 2 if self.outcome == "refused" else 1])[:260]


class Result(NamedTuple):
    """A verdict for each part, or else a failure of the whole model that cannot be laid on one part."""

    verdicts: Sequence[Verdict] = ()
    failure: Verdict | None = None
    load_seconds: float | None = None
    build: Provenance | None = None


def run_trial(trial: Trial, seconds: float) -> Result:
    """Each trial has a new process and an empty cache, so that nothing of an earlier one can decide its outcome."""
    with tempfile.TemporaryDirectory(prefix="shortrt-trial-") as folder:
        request, reply, log = (Path(folder, name) for name in ("request", "reply", "log"))
        request.write_bytes(pickle.dumps(trial))
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"SHORTRT_CACHE": str(Path(folder, "cache")), "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-m", "trials.child", str(request), str(reply)]
        with log.open("wb") as file:
            child = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return Result(failure=Verdict("crashed", f"there was no result after {seconds:g} s"))
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # the whole group, which has the compiler in it
                child.wait()
        if status or not reply.exists():
            text = log.read_text(errors="replace").strip()
            when = " at exit" if reply.exists() else ""
            last = text.rpartition("\n")[2]
            return Result(failure=Verdict("crashed", f"the process ended with status {status}{when}: {last}\n{text}"))
        result: Result = pickle.loads(reply.read_bytes())
        return result


def totals(outcomes: Iterable[str], kinds: Sequence[str] = OUTCOMES) -> str:
    counts = Counter(outcomes)
    return ", ".join(f"{counts[kind]} {kind}" for kind in kinds)


def exit_status(outcomes: Sequence[str]) -> int:
    """A run that tried nothing has shown nothing, so it fails too."""
    return int(not outcomes or not {"wrong", "crashed", "alarm"}.isdisjoint(outcomes))
