"""Trying recipes in order, until one compiles and passes its check."""

import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from shortrt.compiler.driver import provenance
from shortrt.compiler.driver.jobs import Built, Job, Killed
from shortrt.compiler.driver.process import run
from shortrt.compiler.driver.recipes import Recipe, default_recipes, merge_flags
from shortrt.compiler.driver.targets import Target
from shortrt.compiler.failures import RecipeFailed
from shortrt.compiler.frontends.sources import Source
from shortrt.compiler.verdicts import Check, Verdict
from shortrt.errors import CompileError

# IREE narrows f64 unless told otherwise.
_EXACT = ("--iree-input-demote-f64-to-f32=false", "--iree-input-demote-i64-to-i32=false")

log = logging.getLogger("shortrt")


def first_sound_conversion(
    sources: Iterable[Source],
    target: Target,
    flags: tuple[str, ...],
    shapes: dict[str, tuple[int, ...]],
    check: Check,
    earlier: Path | None,
) -> tuple[bytes, bool]:
    """The same for the forms of a framework's program, each with its default recipes."""
    errors = []
    for source in sources:
        recipes = default_recipes(target, "onnx" if source.form == "onnx" else "mlir", flags)
        try:
            return first_sound_build(source, target, flags, shapes, recipes, check, earlier)
        except CompileError as error:
            log.debug("In the form %r: %s", source.form, error)
            errors.append(error)
    raise errors[0]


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

    started = time.monotonic()
    failures: dict[str, RecipeFailed] = {}
    differences: list[tuple[Job, Verdict]] = []
    for recipe in recipes:
        job = Job(source, target, merge_flags(ours, recipe.flags, flags), shapes, recipe)
        try:
            built = ready.get(recipe.name) or _compile(job, started)
        except RecipeFailed as error:
            failures[recipe.name] = error
            log.debug("With the recipe %r: %s", recipe.name, error)
            continue
        if (verdict := check.judge(job, built.program)).state == "differs":
            differences.append((job, verdict))
            continue
        # A source that no recipe serves gets its error alone.
        if failures:
            failed = " or ".join(map(repr, failures))
            log.warning("%s does not compile with the recipe %s, so it uses %r.", source.name, failed, recipe.name)
        for other, found in differences:
            message = "With the recipe %r, %s differs from %s (%s), so it uses %r."
            log.warning(message, other.recipe.name, source.name, check.reference, found.reason, recipe.name)
        log.info("Compiled %s with the recipe %r.", source.name, recipe.name)
        if target is None:
            return built.program, False
        record = provenance.Provenance(recipe.name, built.kernels, verdict.state, verdict.reason)
        killed = any(isinstance(error, Killed) for error in failures.values())
        return provenance.stamp(built.program, record), killed or verdict.by_chance
    if not differences:
        raise CompileError(*failures[recipes[-1].name].args)
    job, verdict = differences[-1]  # the plainest build, whose difference has the fewest possible causes
    node = check.locate(job, verdict)
    raise CompileError(
        f"{source.name} does not give what {check.reference} gives, with any recipe: {verdict.reason}.\n"
        + (f"The first node that differs is {node!r}. " if node else "")
        + "Export the model without that operator, or try other shapes or another device. "
        "To load it as it is, pass check=False or --no-check."
    )


def _compile(job: Job, started: float) -> Built:
    """What kills a compiler from outside, such as a shortage of memory, has often passed a moment later."""
    try:
        return run(job, started)
    except Killed:
        return run(job, started)
