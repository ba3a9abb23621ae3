"""The runs of a check. The reference has a process of its own, and starts another for the program.

Either may crash, and it matters which: the reference's crash is no verdict, and the program's is a difference.
"""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from shortrt.compiler.driver.jobs import Job
from shortrt.compiler.driver.process import run
from shortrt.compiler.frontends.sources import Source
from shortrt.compiler.verdicts import Outcome, Verdict
from shortrt.errors import Error
from shortrt.execution.code import Code
from shortrt.execution.isolation import Crashed, apart
from shortrt.execution.program import Program
from shortrt.hal.device import Device, as_device
from shortrt.hal.modules import Module

SECONDS = 600  # for the calls of a program
_LOSSY = re.compile(r"(demote|promote)-[\w-]+(=true|=1)?$|fast-?math|precision")


def judge(device: Device | str, samples: Any, job: Job, program: bytes) -> Verdict:
    if flag := next(filter(_LOSSY.search, job.flags), None):
        return Verdict("unchecked", f"the flag {flag} changes the precision")
    try:
        with tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder:
            (path := Path(folder, "program.vmfb")).write_bytes(program)
            return apart(None, None, _judge, device, samples, job, path)
    except Crashed as error:
        return Verdict("unchecked", f"the check {error}", by_chance=error.killed)
    except OSError as error:
        return Verdict("unchecked", f"a temporary file cannot be written ({error.strerror})", by_chance=True)


def locate(device: Device | str, job: Job, verdict: Verdict) -> str | None:
    """The first node at which a build differs."""
    with suppress(Crashed):
        return apart(None, None, _locate, device, job, verdict.feed)
    return None


def _judge(device: Device | str, samples: Any, job: Job, path: Path) -> Verdict:
    from shortrt.compiler.frontends.onnx.reference import judging

    return judging.judge(judging.load(job.source.content, job.shapes), samples, partial(_outcomes, device, path))


def _locate(device: Device | str, job: Job, feed: dict[str, Any]) -> str:
    from shortrt.compiler.frontends.onnx.reference import judging, session

    def run_part(model: Any, feed: dict[str, Any]) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder:
            source, path = Path(folder, "part.onnx"), Path(folder, "part.vmfb")
            session.save(model, source)
            try:
                path.write_bytes(run(job._replace(source=Source(job.source.name, "onnx", source), shapes={})).program)
            except Error as error:
                return Outcome(problem=str(error))
            return _outcomes(device, path, [feed])[0]

    return judging.first_difference(judging.load(job.source.content, job.shapes), feed, run_part)


def _outcomes(device: Device | str, path: Path, feeds: list[dict[str, Any]]) -> list[Outcome]:
    try:
        return apart(None, SECONDS, _call, device, path, feeds)
    except Crashed as error:
        if not error.faulted:  # A slow device, say, shows nothing about the values.
            raise
        if len(feeds) > 1:  # to tell which
            first = _outcomes(device, path, feeds[:1])
            return first * len(feeds) if first[0].crashed else first + _outcomes(device, path, feeds[1:])
        return [Outcome(problem=str(error), crashed=True)]


def _call(device: Device | str, path: Path, feeds: list[Mapping[str, Any]]) -> list[Outcome]:
    def call(feed: Mapping[str, Any]) -> Outcome:
        try:
            results = Program(Code(as_device(device), [Module.open(path)], {}))(*feed.values())
            return Outcome([each.numpy().copy() for each in (results if isinstance(results, tuple) else [results])])
        except Error as error:
            return Outcome(problem=" ".join(str(error).split()))

    return list(map(call, feeds))
