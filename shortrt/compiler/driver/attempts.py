"""Trying recipes in order, until one compiles and passes its check."""

import logging
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from shortrt.compiler.driver import provenance
from shortrt.compiler.driver.flags import merge_flags
from shortrt.compiler.driver.jobs import Built, Job, Killed
from shortrt.compiler.driver.process import run
from shortrt.compiler.driver.recipes import Recipe
from shortrt.compiler.driver.targets import Target, with_host_features
from shortrt.compiler.failures import RecipeFailed
from shortrt.compiler.frontends.sources import MODELS, Source
from shortrt.compiler.verdicts import Check, Place, Verdict
from shortrt.errors import CompileError

# IREE narrows f64 unless told otherwise.
_EXACT = ("--iree-input-demote-f64-to-f32=false", "--iree-input-demote-i64-to-i32=false")
_FENCED = "--iree-execution-model=async-external"

log = logging.getLogger("shortrt")


def first_sound_build(
    source: Source,
    target: Target | None,
    flags: tuple[str, ...],
    shapes: dict[str, tuple[int, ...]],
    recipes: Sequence[Recipe],
    check: Check,
    earlier: Path | None,
    draft: Path | None = None,
) -> tuple[Path | bytes, bool]:
    """A .vmfb, which may lie in `draft`, and whether chance had a part in it.

    If it had, the build must not be what later processes get.
    `earlier` is a build of the same request under another check, which need not be compiled again.
    """
    ready: dict[str, Built] = {}
    if earlier and (made := provenance.read(program := earlier.read_bytes())):
        ready[made.recipe] = Built(program, made.kernels)

    ours = _own_flags(source, target)
    jobs = [
        Job(source, target, with_host_features(merge_flags(ours, recipe.flags, flags)), shapes, recipe, draft)
        for recipe in recipes
    ]
    started = time.monotonic()
    failures: dict[str, RecipeFailed] = {}
    differences: dict[str, Verdict] = {}
    with check.open(jobs[0]) as checker:
        for job in jobs:
            name = job.recipe.name
            try:
                built = ready.get(name) or _compile(job, started)
            except RecipeFailed as error:
                failures[name] = error
                log.debug("With the recipe %r: %s", name, error)
                continue
            if (verdict := checker.judge(job, built.program)).state == "differs":
                differences[name] = verdict
                continue
            _report(source, check, name, failures, differences)
            if target is None:
                return built.program, False
            record = provenance.Provenance(name, built.kernels, verdict.state, verdict.reason)
            killed = any(isinstance(error, Killed) for error in failures.values())
            return provenance.stamp(built.program, record), killed or verdict.by_chance
        if not differences:
            raise CompileError(*failures[recipes[-1].name].args)
        first = next(job for job in jobs if job.recipe.name in differences)
        verdict = differences[first.recipe.name]
        raise _refusal(source, check, verdict, checker.locate(first, verdict))


def _own_flags(source: Source, target: Target | None) -> tuple[str, ...]:
    if target is None:
        return ()
    if source.form in MODELS:
        return target.flags
    return (*target.flags, *_EXACT, *[_FENCED] * target.fenced)


def _compile(job: Job, started: float) -> Built:
    """What kills a compiler from outside, such as a shortage of memory, has often passed a moment later."""
    try:
        return run(job, started)
    except Killed:
        return run(job, started)


def _report(source: Source, check: Check, used: str, failed: Collection[str], differences: dict[str, Verdict]) -> None:
    """A source that no recipe serves gets its error alone, so this waits until one does."""
    if failed:
        names = " or ".join(map(repr, failed))
        log.warning("%s does not compile with the recipe %s, so it uses %r.", source.name, names, used)
    for name, verdict in differences.items():
        message = "With the recipe %r, %s differs from %s (%s), so it uses %r."
        log.warning(message, name, source.name, check.reference, verdict.reason, used)
    log.info("Compiled %s with the recipe %r.", source.name, used)


def _refusal(source: Source, check: Check, verdict: Verdict, place: Place | None) -> CompileError:
    remedy = "Export the model without that operator, or try other shapes or another device."
    if place is None:
        remedy = "Try other shapes or another device."
        remedy = "Its export may not compute what it does itself." if check.framework else remedy
    elif place.is_exact:
        remedy = f"The first node that differs is {place.node!r}. {remedy}"
    else:
        remedy = f"The first node that differs is {place.node!r} or shortly before it; shortrt.check finds it. {remedy}"
    return CompileError(
        f"{source.name} does not give what {check.reference} gives, with any recipe: {verdict.reason}.\n"
        f"{remedy} To load it as it is, pass check=False or --no-check."
    )
