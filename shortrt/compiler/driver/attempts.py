"""Trying recipes in order, until one compiles and passes its check."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event

from shortrt.compiler.driver import provenance
from shortrt.compiler.driver.jobs import Built, Job, Killed
from shortrt.compiler.driver.process import run
from shortrt.compiler.driver.recipes import Recipe, merge_flags
from shortrt.compiler.driver.targets import Target
from shortrt.compiler.failures import RecipeFailed
from shortrt.compiler.frontends.sources import Source
from shortrt.compiler.verdicts import Check, Place, Verdict
from shortrt.errors import CompileError

# IREE narrows f64 unless told otherwise.
_EXACT = ("--iree-input-demote-f64-to-f32=false", "--iree-input-demote-i64-to-i32=false")
_SMALL = 1 << 29  # bytes of a program of which several may be compiled at once

log = logging.getLogger("shortrt")


def first_sound_build(
    source: Source,
    target: Target | None,
    flags: tuple[str, ...],
    shapes: dict[str, tuple[int, ...]],
    recipes: Sequence[Recipe],
    check: Check,
    earlier: Path | None,
) -> tuple[bytes, bool]:
    """A .vmfb, and whether chance had a part in it, so that it must not be what later processes get.

    `earlier` is a build of the same request under another check, which need not be compiled again.
    """
    ours = [*target.flags, *_EXACT] if target else []
    if target and target.fenced:
        ours.append("--iree-execution-model=async-external")
    ready: dict[str, Built] = {}
    if earlier and (made := provenance.read(program := earlier.read_bytes())):
        ready[made.recipe] = Built(program, made.kernels)

    jobs = [Job(source, target, merge_flags(ours, recipe.flags, flags), shapes, recipe) for recipe in recipes]
    started, stop = time.monotonic(), Event()
    failures: dict[str, RecipeFailed] = {}
    differences: dict[str, Verdict] = {}
    ahead: dict[str, Future[Built]] = {}
    with check.open(jobs[0]) as checker, ExitStack() as cleanup:
        for at, job in enumerate(jobs):
            name = job.recipe.name
            try:
                built = ready.get(name) or (ahead[name].result() if name in ahead else _compile(job, started, stop))
            except RecipeFailed as error:
                failures[name] = error
                log.debug("With the recipe %r: %s", name, error)
                continue
            if (verdict := checker.judge(job, built.program)).state != "differs":
                _report(source, check, name, failures, differences)
                if target is None:
                    return built.program, False
                record = provenance.Provenance(name, built.kernels, verdict.state, verdict.reason)
                killed = any(isinstance(error, Killed) for error in failures.values())
                return provenance.stamp(built.program, record), killed or verdict.by_chance
            if not differences:
                # A refusal needs every other build, and one more to find the node. So they are made side by side.
                pool = cleanup.enter_context(ThreadPoolExecutor(len(jobs) if len(built.program) < _SMALL else 1))
                cleanup.callback(pool.shutdown, cancel_futures=True)
                cleanup.callback(stop.set)
                later = [each for each in jobs[at + 1 :] if each.recipe.name not in ready]
                ahead = {each.recipe.name: pool.submit(_compile, each, started, stop) for each in later}
                place = pool.submit(checker.locate, job, verdict, stop)
            differences[name] = verdict
        if not differences:
            raise CompileError(*failures[recipes[-1].name].args)
        raise _refusal(source, check, next(iter(differences.values())), place.result())


def _compile(job: Job, started: float, stop: Event) -> Built:
    """What kills a compiler from outside, such as a shortage of memory, has often passed a moment later."""
    try:
        return run(job, started, stop)
    except Killed:
        if stop.is_set():
            raise
        return run(job, started, stop)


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
