"""Checking a build against the framework that its program came from, which runs in this process."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.arrays.values import as_ndarray
from shortrt.compiler.driver.jobs import Job
from shortrt.compiler.frontends.frameworks import feeds
from shortrt.compiler.frontends.onnx.reference.comparing import Difference, difference
from shortrt.compiler.frontends.sources import Exported
from shortrt.compiler.verdicts import OutputCheck, Verdict
from shortrt.dtypes import Array, describe, kind
from shortrt.errors import ArgumentError
from shortrt.execution import checking_runs
from shortrt.execution.isolation import Crashed
from shortrt.execution.structure import Structure
from shortrt.hal.device import Device

_NOISE = 2e-5  # relative, on the inputs: above what another order of summation brings
_MARGIN = 8  # times what the noise does
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}


def flat_samples(source: Exported, samples: Any) -> list[Array]:
    """The arrays of arguments that are given as an example is."""
    given = ((), samples) if isinstance(samples, dict) else (samples, {})
    return [as_ndarray(each) for each in Structure(source.structure, "check").flatten(*given)]


def judge(source: Exported, device: Device | str, samples: list[Array] | None, job: Job, program: bytes) -> Verdict:
    if reason := checking_runs.loses_precision(job):
        return Verdict("unchecked", reason)
    trials, problem = [], None
    for feed in feeds.of(source.ports(job.shapes)) if samples is None else [samples]:
        try:
            trials.append((feed, source.run(feed)))
        except Exception as error:  # the user's code, on sizes or values that it may not take
            problem = problem or f"{source.framework} rejects the inputs ({error})".partition("\n")[0][:300]
        if len(trials) == 2:
            break
    if samples is not None and problem:
        raise ArgumentError(f"check: {problem}.\nGive what a call would take.")
    try:
        with tempfile.TemporaryDirectory(prefix="shortrt-check-") as folder:
            (path := Path(folder, "program.vmfb")).write_bytes(program)
            outcomes = checking_runs.outcomes(device, path, [dict(enumerate(feed)) for feed, _ in trials])
    except Crashed as error:
        return Verdict("unchecked", f"the check {error}", by_chance=error.killed)
    verdict = Verdict("unchecked", problem or "")
    for (feed, expected), outcome in zip(trials, outcomes, strict=True):
        inputs = f"for {', '.join(describe(x.dtype, x.shape) for x in feed[:4]) or 'no inputs'}"
        if outcome.crashed:
            return Verdict("differs", f"the program {outcome.problem}, {inputs}")
        if outcome.problem:  # as it should, if these sizes are not among those that it was exported for
            if verdict.state != "match":
                verdict = Verdict("unchecked", f"the program refuses inputs of the check: {outcome.problem}")
            continue
        tolerance = max((_TOLERANCES.get(x.dtype.name, 1e-3) for x in (*feed, *expected)), default=1e-3)
        found = list(_differences(outcome.results, expected, tolerance))
        pairs = zip(outcome.names, found, strict=True)
        outputs = tuple(OutputCheck(name, each.error, not each.count) for name, each in pairs)
        if first := next((each for each in outputs if not each.match), None):
            fault = Verdict("differs", f"{first.name!r} differs by up to {first.error:.3g}, {inputs}", outputs)
            return _doubted(source, feed, expected, found, tolerance, fault) or _traced(
                source, device, feed, job, program, fault
            )
        verdict = Verdict("match", outputs=outputs)
    return verdict


def _differences(got: Sequence[Array], expected: Sequence[Array], tolerance: float) -> Iterator[Difference]:
    def plain(array: Array) -> Array:
        if kind(array.dtype) == "c":
            return np.stack([array.real, array.imag])
        return array.astype(np.float32) if kind(array.dtype) == "f" and array.itemsize < 4 else array

    return (difference(plain(a), plain(b), tolerance) for a, b in zip(got, expected, strict=True))


def _doubted(
    source: Exported,
    feed: list[Array],
    expected: list[Array],
    found: list[Difference],
    tolerance: float,
    fault: Verdict,
) -> Verdict | None:
    """Whether the framework's own results move as much, from one run to the next or with noise on the inputs."""
    if any(each.count for each in _differences(source.run(feed), expected, tolerance)):
        return fault._replace(state="unchecked", reason="the model draws random numbers")
    random, noisy = np.random.default_rng(0), []
    for _ in range(4):
        factors = [1 + random.uniform(-1, 1, x.shape) * _NOISE * (tolerance / 1e-3) ** 2 for x in feed]
        moved = [np.asarray(x * f, x.dtype) if kind(x.dtype) in "fc" else x for x, f in zip(feed, factors, strict=True)]
        noisy.append(list(_differences(source.run(moved), expected, tolerance / _MARGIN)))
    for ours, *others in zip(found, *noisy, strict=True):
        count, error = map(max, zip(*others, strict=True))
        if ours.count and (ours.count > _MARGIN * count or ours.error > _MARGIN * error):
            return None
    return fault._replace(state="unchecked", reason="the model amplifies rounding, and differs by no more than that")


def _traced(
    source: Exported, device: Device | str, feed: list[Array], job: Job, program: bytes, fault: Verdict
) -> Verdict:
    """The check of the graph against ONNX Runtime knows more reasons for doubt, and can find the node."""
    if job.source.form != "onnx" or any(source.mutated):
        return fault
    other = checking_runs.judge(device, feed, job, program)
    return other if other.state == "unchecked" and other.outputs else fault._replace(feed=other.feed)
