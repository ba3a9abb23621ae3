"""The check of one model's builds: the processes that it needs, and the search for the node at fault."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import Any

from shortrt.checking.judging import Judge
from shortrt.checking.references import FrameworkReference, GraphReference
from shortrt.checking.running import running
from shortrt.checking.samples import Samples
from shortrt.compiler.driver.flags import BF16
from shortrt.compiler.driver.jobs import Job
from shortrt.compiler.driver.process import run
from shortrt.compiler.frontends.onnx.external import source_files
from shortrt.compiler.frontends.sources import Exported, Source
from shortrt.compiler.verdicts import Place, Verdict
from shortrt.errors import ArgumentError, DeviceError, Error, LoadError
from shortrt.execution.isolation import Crashed, Remote
from shortrt.hal.device import Device

_SMALL = 1 << 32  # bytes of a model that the reference and the compiler may hold at the same time
_CUTS = 24  # places at which one build of a search shows its values


@contextmanager
def open_checker(
    exported: Exported | None, device: Device | str, samples: Samples | None, job: Job
) -> Iterator["Checker"]:
    with ExitStack() as cleanup:
        yield Checker(exported, device, samples, job, cleanup)


class Checker:
    def __init__(
        self, exported: Exported | None, device: Device | str, samples: Samples | None, job: Job, cleanup: ExitStack
    ) -> None:
        self._device, self._has_samples = device, samples is not None
        self._is_foreign = bool(job.target and job.target.backend == "cpu" and job.target.chip != "host")
        self._graph = cleanup.enter_context(_graph_of(job))
        self._judge = Judge(FrameworkReference(exported, job.shapes, self._graph) if exported else self._graph, samples)
        # The reference works while the compiler does. A framework runs the user's code, which stays on their thread.
        self._helper = Thread(target=self._read_graph if exported else self._judge.prepare, daemon=True)
        if not self._is_foreign and _size(job.source) < _SMALL:
            self._helper.start()

    def _read_graph(self) -> None:
        with suppress(Error):
            self._graph.describe()

    def judge(self, job: Job, program: Path | bytes) -> Verdict:
        try:
            with running(program, self._device) as call:
                if self._helper.ident:
                    self._helper.join()
                return self._judge.verdict(call)
        except (LoadError, DeviceError) as error:
            reason = f"it does not run here: {str(error).splitlines()[0].rpartition('.vmfb ')[2].rstrip('.')}"
            if self._is_foreign and self._has_samples:
                raise ArgumentError(f"A check runs the program, but {reason}.\nLeave check out.") from None
            return Verdict("unchecked", reason)
        except Crashed as error:
            if error.faulted:
                return Verdict("differs", f"the program {error} as it was loaded")
            return Verdict("unchecked", f"the check {error}", by_chance=error.killed)
        except OSError as error:
            return Verdict("unchecked", f"a temporary file cannot be written ({error.strerror})", by_chance=True)

    def locate(self, job: Job, verdict: Verdict, exactly: bool = False) -> Place | None:
        """Where a build first differs from the graph. Unless `exactly`, one more build only narrows it down."""
        if verdict.feed is None:
            return None
        with suppress(Error, OSError):
            nodes: list[str] = self._graph.ask("nodes")
            low, high, count, is_seen = 0, len(nodes) - 1, _CUTS, False
            while low < high or not is_seen:
                # The node at fault is one from `low` to `high`. A single cut halves those.
                places = range(low, high + 1)
                cuts = sorted({places[(len(places) * at - 1) // count] for at in range(1, count + 1)})
                cuts = cuts if count > 1 else [(low + high) // 2]
                if (found := self._first_wrong(job, verdict, cuts)) is not None:
                    low, high, is_seen = max([low, *(cut + 1 for cut in cuts if cut < found)]), found, True
                elif count > 1 and exactly:  # Showing values has undone the fusion that is at fault.
                    count = 1
                elif low == high or not exactly:
                    return None
                else:
                    low = cuts[0] + 1
                if not exactly:
                    break
            return Place(nodes[high], low >= high)
        return None

    def _first_wrong(self, job: Job, verdict: Verdict, cuts: list[int]) -> int | None:
        """Build the model up to the last cut, and give the first node that makes a wrong value that crosses one."""
        assert verdict.feed is not None
        with tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder:
            path = Path(folder, "part.onnx")
            makers: list[int] = self._graph.ask("save_part", cuts, verdict.feed, path)
            part = job._replace(source=Source(job.source.name, "onnx", path), shapes={}, draft=None)
            try:
                program = run(part).program
            except Error:
                return None
            with _graph_of(part) as graph, running(program, self._device) as call:
                found = Judge(graph, list(verdict.feed), makes_up=False).verdict(call)
        if found.state != "differs":
            return None
        return min((makers[at] for at in found.wrong), default=cuts[-1])


@contextmanager
def _graph_of(job: Job) -> Iterator[GraphReference]:
    with (
        tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder,
        Remote(_evaluator, job.source.content, job.shapes, BF16 in job.flags, Path(folder)) as evaluator,
    ):
        yield GraphReference(evaluator.call)


def _evaluator(*arguments: Any) -> object:
    from shortrt.checking.graphs.evaluator import Evaluator

    return Evaluator(*arguments)


def _size(source: Source) -> int:
    if isinstance(source.content, bytes):
        return len(source.content)
    return sum(path.stat().st_size for path in source_files(source.content) if path.exists())
