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

from shortrt.arrays.creation import asarray
from shortrt.compiler.driver.jobs import Job
from shortrt.compiler.driver.process import run
from shortrt.compiler.frontends.sources import Source
from shortrt.compiler.verdicts import Outcome, Verdict
from shortrt.errors import Error
from shortrt.execution.code import Code
from shortrt.execution.function import caller_of, flat_call
from shortrt.execution.isolation import Crashed, apart
from shortrt.execution.program import Program, main_functions
from shortrt.hal.device import Device, as_device
from shortrt.hal.modules import Module

SECONDS = 600  # for the calls of a program
_LOSSY = re.compile(r"(demote|promote)-[\w-]+(=true|=1)?$|fast-?math|precision")


def loses_precision(job: Job) -> str | None:
    return next((f"the flag {flag} changes the precision" for flag in filter(_LOSSY.search, job.flags)), None)


def judge(device: Device | str, samples: Any, job: Job, program: bytes) -> Verdict:
    if reason := loses_precision(job):
        return Verdict("unchecked", reason)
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
        return None if verdict.feed is None else apart(None, None, _locate, device, job, verdict.feed)
    return None


def _judge(device: Device | str, samples: Any, job: Job, path: Path) -> Verdict:
    from shortrt.compiler.frontends.onnx.reference import judging

    return judging.judge(judging.load(job.source.content, job.shapes), samples, partial(outcomes, device, path))


def _locate(device: Device | str, job: Job, feed: dict[str, Any]) -> str:
    from shortrt.compiler.frontends.onnx.reference import judging, session

    def run_part(model: Any, feed: dict[str, Any]) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder:
            source, path = Path(folder, "part.onnx"), Path(folder, "part.vmfb")
            model.ClearField("metadata_props")  # a contract is for the whole model
            session.save(model, source)
            try:
                path.write_bytes(run(job._replace(source=Source(job.source.name, "onnx", source), shapes={})).program)
            except Error as error:
                return Outcome(problem=str(error))
            return outcomes(device, path, [feed])[0]

    return judging.first_difference(judging.load(job.source.content, job.shapes), feed, run_part)


def outcomes(device: Device | str, path: Path, feeds: list[dict[Any, Any]]) -> list[Outcome]:
    """What a program gives for each feed, in a process of its own: its results, then the inputs that it wrote."""
    try:
        return apart(None, SECONDS, _call, device, path, feeds)
    except Crashed as error:
        if not error.faulted:  # A slow device, say, shows nothing about the values.
            raise
        if len(feeds) > 1:  # to tell which
            first = outcomes(device, path, feeds[:1])
            return first * len(feeds) if first[0].crashed else first + outcomes(device, path, feeds[1:])
        return [Outcome(problem=str(error), crashed=True)]


def _call(device: Device | str, path: Path, feeds: list[Mapping[str, Any]]) -> list[Outcome]:
    def call(feed: Mapping[str, Any]) -> Outcome:
        try:
            (function,) = main_functions(Program(Code(as_device(device), [Module.open(path)], {})))
            inputs, outputs = function.signature.inputs, function.signature.outputs
            for _ in range(1 + caller_of(function).signature.stateful):  # the second call sees what the first left
                pairs = list(zip(inputs, feed.values(), strict=True))
                pairs = [(port, asarray(x, device=device) if port.written else x) for port, x in pairs]
                results = flat_call(function)(*(x for _, x in pairs))
            found = [*zip(outputs, results if isinstance(results, tuple) else [results], strict=False)]
            found += [(port, x) for port, x in pairs if port.written]
            return Outcome([x.numpy().copy() for _, x in found], names=[str(port.name) for port, _ in found])
        except Error as error:
            return Outcome(problem=" ".join(str(error).split()))

    return list(map(call, feeds))
