"""The verdict on a build. Each output is judged by itself, on each trial."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shortrt.checking import comparing
from shortrt.checking.description import NoReference, Output, Rejected
from shortrt.checking.references import Reference
from shortrt.checking.samples import bind
from shortrt.checking.trials import Trial, Tried, explore
from shortrt.compiler.verdicts import OutputCheck, State, Verdict
from shortrt.dtypes import Array, describe, kind
from shortrt.errors import Error
from shortrt.execution.isolation import Crashed

Run = Callable[[list[Array]], Sequence[Array]]  # a call of the build

_FEWEST_RUNS, _MOST_RUNS = 4, 16  # of the reference with other rounding, before a difference stands
_SECONDS_FOR_MORE_RUNS = 1
_HUGE = 1e30  # Beyond this, extreme inputs have overflowed, or very nearly.


class Finding(NamedTuple):
    """Of one output on one trial. "unchecked" means that the trial says nothing of it."""

    state: State
    error: float = 0.0
    reason: str = ""


class _Stop(Exception):
    """No further trial is of use."""


class Judge:
    """It keeps the reference's results, for the builds of one model by several recipes."""

    def __init__(self, reference: Reference, samples: Any = None, makes_up: bool = True) -> None:
        self._reference, self._samples, self._makes_up = reference, samples, makes_up
        self._expected: dict[str, tuple[list[Array], float] | Rejected] = {}
        self._telling: list[Trial] = []  # those on which an earlier build differed

    def prepare(self) -> None:
        """Have the reference do what it can before there is a build."""

        def attempt(trial: Trial) -> Tried | None:
            with suppress(Rejected):
                return _tried(*self._expect(trial))
            return None

        with suppress(Error):  # `verdict` meets it again
            explore(self._reference.describe(), attempt)

    def verdict(self, run: Run) -> Verdict:
        try:
            description = self._reference.describe()
        except NoReference as error:
            return Verdict("unchecked", str(error), by_chance=error.by_chance)
        given = [] if self._samples is None else [Trial(bind(description.ports, self._samples))]
        tally = _Tally(description.outputs)
        try:
            with suppress(_Stop):
                for trial in (*self._telling, *given):
                    self._attempt(trial, run, tally)
                if self._makes_up:
                    explore(description, lambda trial: self._attempt(trial, run, tally))
        except NoReference as error:
            tally.give_up(str(error), error.by_chance)
        return tally.verdict()

    def _expect(self, trial: Trial) -> tuple[list[Array], float]:
        """The reference's results, and the time that they took."""
        if (key := trial.key) not in self._expected:
            start = time.monotonic()
            try:
                self._expected[key] = self._reference.run(trial), time.monotonic() - start
            except Rejected as error:
                self._expected[key] = error
        if isinstance(found := self._expected[key], Rejected):
            raise found
        return found

    def _attempt(self, trial: Trial, run: Run, tally: "_Tally") -> Tried | None:
        pairs = zip(self._reference.describe().ports, trial.feed, strict=True)
        inputs = [f"{port.name}: {describe(x.dtype, x.shape)}" for port, x in pairs]
        where = f"for {', '.join(inputs[:6]) or 'no inputs'}{', ...' * (len(inputs) > 6)}"
        try:
            expected, seconds = self._expect(trial)
        except Rejected as error:
            tally.miss(trial, str(error))
            return None
        start = time.monotonic()
        try:
            got = run(trial.feed)
        except Crashed as error:
            if error.faulted:
                tally.fault = f"the program {error}, {where}", trial
                self._telling = [trial]
            else:  # A slow device, say, shows nothing about the values.
                tally.give_up(f"the check {error}", error.killed)
            raise _Stop from None
        except Error as error:  # A refusal is not a wrong value.
            tally.miss(trial, f"the program refuses inputs that its reference takes: {' '.join(str(error).split())}")
            return None
        seconds = max(seconds, time.monotonic() - start)
        findings = self._compare(trial, got, expected)
        tally.findings.append(findings)
        if wrong := [finding.reason for finding in findings if finding.state == "differs"]:
            tally.fault = f"{wrong[0]}, {where}{_in_words(trial)}", trial
            self._telling = [trial]
            raise _Stop
        return _tried(expected, seconds)

    def _compare(self, trial: Trial, got: Sequence[Array], expected: Sequence[Array]) -> list[Finding]:
        outputs = self._reference.describe().outputs
        if len(got) != len(expected):
            return [Finding("differs", np.inf, f"there are {len(got)} results, not {len(expected)}")] * len(outputs)
        findings, doubted = [], {}
        for at, (output, ours, theirs) in enumerate(zip(outputs, got, expected, strict=True)):
            if output.is_random and (ours.dtype, ours.ndim) == (theirs.dtype, theirs.ndim):
                findings.append(Finding("unchecked", reason=f"{output.name!r} is made of random numbers"))
                continue
            found, allowed = comparing.errors(ours, theirs), comparing.allowance(theirs, output.tolerance)
            if trial.style and trial.style.is_extreme and comparing.is_alike(ours, theirs):
                found[~(np.abs(comparing.as_real(theirs).ravel().astype(np.float64)) < _HUGE)] = 0
            findings.append(_finding(output, ours, theirs, found, allowed))
            if findings[-1].state == "differs":
                doubted[at] = found, comparing.Rounding(theirs, allowed)
        for at, state, reason in self._excuses(trial, got, expected, doubted) if doubted else ():
            findings[at] = findings[at]._replace(state=state, reason=reason)
        return findings

    def _excuses(
        self,
        trial: Trial,
        got: Sequence[Array],
        expected: Sequence[Array],
        doubted: dict[int, tuple[Array, comparing.Rounding]],
    ) -> list[tuple[int, State, str]]:
        """The outputs that differ and may still be right. A reason that cannot be looked into excuses nothing."""
        reference, outputs = self._reference, self._reference.describe().outputs
        excused: list[tuple[int, State, str]] = []

        def excuse(at: int, state: State, reason: str = "") -> None:
            if doubted.pop(at, None):
                excused.append((at, state, reason))

        start = None
        for count, moved in enumerate(itertools.islice(reference.roundings(trial, expected), _MOST_RUNS), 1):
            start = start or time.monotonic()
            for at, (found, rounding) in list(doubted.items()):
                rounding.add(moved[at])
                if rounding.explains(found) and rounding.is_chaos():
                    excuse(at, "unchecked", f"rounding alone decides {outputs[at].name!r}")
                elif rounding.explains(found):
                    excuse(at, "match")
            if not doubted or (count >= _FEWEST_RUNS and time.monotonic() > start + _SECONDS_FOR_MORE_RUNS):
                break
        for at, reason in reference.open_outputs(trial, expected).items() if doubted else ():
            excuse(at, "unchecked", reason)
        for at, other in enumerate(reference.second_opinion(trial) if doubted else ()):
            if comparing.excess(got[at], other, outputs[at].tolerance) <= 1:
                excuse(at, "match")
        return excused


class _Tally:
    """What the trials of one build have shown."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self._outputs = outputs
        self.findings: list[list[Finding]] = []
        self.fault: tuple[str, Trial] | None = None
        self._why_none = self._why_not_the_samples = ""
        self._by_chance = False

    def miss(self, trial: Trial, reason: str) -> None:
        if trial.style is None:
            self._why_not_the_samples = reason
        self._why_none = self._why_none or f"no inputs could be made up that the model takes ({reason})"

    def give_up(self, reason: str, by_chance: bool) -> None:
        self._why_none, self._by_chance = reason, by_chance

    def verdict(self) -> Verdict:
        checks, doubts = [], []
        for output, *found in zip(self._outputs, *self.findings, strict=True) if self.findings else ():
            telling = [each for each in found if each.state != "unchecked"]
            is_match = {each.state for each in telling} == {"match"}
            checks.append(OutputCheck(output.name, max(each.error for each in telling or found), is_match))
            doubts += [] if telling else [found[0].reason]
        if self.fault:
            wrong = [at for found in self.findings for at, each in enumerate(found) if each.state == "differs"]
            return Verdict("differs", self.fault[0], tuple(checks), self.fault[1].feed, wrong)
        if not self.findings:
            doubts.append(self._why_none or "made-up inputs would be too large")
        if reason := self._why_not_the_samples or "; ".join(list(dict.fromkeys(doubts))[:3]):
            return Verdict("unchecked", reason, tuple(checks), by_chance=self._by_chance)
        return Verdict("match", "", tuple(checks), by_chance=self._by_chance)


def _tried(expected: Sequence[Array], seconds: float) -> Tried:
    has_nan = any(kind(x.dtype) in "fc" and np.isnan(x).any() for x in expected)
    return Tried(seconds, sum(x.size for x in expected), has_nan)


def _finding(output: Output, got: Array, expected: Array, found: Array, allowed: Array) -> Finding:
    if not comparing.is_alike(got, expected):
        wrong, right = (describe(x.dtype, x.shape) for x in (got, expected))
        return Finding("differs", np.inf, f"{output.name!r} is {wrong} instead of {right}")
    worst = float(found.max(initial=0))
    if count := np.count_nonzero(found > allowed):
        reason = f"{count:,} of the {found.size:,} elements of {output.name!r} differ, by up to {worst:.3g}"
        return Finding("differs", worst, reason)
    return Finding("match", worst)


def _in_words(trial: Trial) -> str:
    """What is unusual about the values, so that a user can try the same."""
    if trial.style is None:
        return ", the samples"
    floats = {"large": "large floats", "small": "small floats", "halves": "floats that are multiples of 0.5"}
    masks = {"right": "padded masks", "left": "masks padded on the left", "empty row": "a mask with an empty row"}
    integers = {"repeated": "repeated indices", "negative": "negative indices"}
    kinds = {kind(x.dtype) for x in trial.feed}
    words = [floats.get(trial.style.floats) if kinds & {"f", "c"} else None]
    words += [masks.get(trial.style.masks), integers.get(trial.style.integers)] if kinds - {"f", "c"} else []
    return f", with {' and '.join(filter(None, words))}" if any(words) else ""
