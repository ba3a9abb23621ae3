"""Timing several builds of a program on this machine, and remembering the fastest that computes the same."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shortrt.checking.samples import as_samples
from shortrt.compiler import build, request_key, resolve_target
from shortrt.compiler.driver import cache
from shortrt.compiler.driver.fingerprints import Digest, digest, original_digest
from shortrt.compiler.driver.recipes import Kind, Recipe, candidates
from shortrt.compiler.driver.targets import host_cpu
from shortrt.compiler.frontends.sources import open_source
from shortrt.compiler.verdicts import OFF, Check
from shortrt.errors import ArgumentError, CompileError, Error
from shortrt.execution.isolation import Crashed, apart
from shortrt.execution.parameters import Parameters
from shortrt.files import atomic_write
from shortrt.hal.device import Device
from shortrt.tuning import trial
from shortrt.tuning.inputs import Samples, describe_samples

BUDGET = 120.0  # seconds for the candidates, after the default build is made
_VERSION = 1  # of a record
_WORTHWHILE = 0.98  # of the default's time; a smaller gain may be noise

log = logging.getLogger("shortrt")


def tuned(
    source: Path | str | bytes,
    device: Device,
    *,
    flags: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    parameters: Parameters | None = None,
    samples: Any = None,
    recipes: Sequence[Recipe] | None = None,
    budget: float = BUDGET,
    check: Check = OFF,
) -> Path:
    """The fastest build in the cache, among the default and `recipes` (by default the target's candidates).

    `samples` are the arguments to time it on, as a sequence or by name. Without them, inputs are made up.
    """
    target, opened = resolve_target(device), open_source(source)
    samples = None if samples is None else as_samples(samples, "tune")
    kind: Kind = "onnx" if opened.form == "onnx" else "mlir"
    flags = flags if isinstance(flags, str) else tuple(flags)
    recipes = candidates(target, kind, flags) if recipes is None else recipes
    setup = trial.Setup(opened.content, device, flags, shapes and dict(shapes), parameters)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

    def record_by(digest: Digest) -> Path:
        request = request_key(opened.content, target, flags=flags, shapes=shapes, digest=digest)
        facts = request, host_cpu(), cores, str(device), describe_samples(samples)
        return cache.folder() / "tuning" / f"{digest(repr(facts).encode())}.json"

    record = record_by(digest)
    if (name := _recall(record)) is None:
        with cache.claim(record.stem):  # two searches at once would spoil each other's times
            if (name := _recall(record)) is None:
                name = _recall(record_by(original_digest)) or _search(setup, opened.name, recipes, samples, budget)
                with suppress(OSError):  # without a record the next load tunes again, no more
                    record.parent.mkdir(parents=True, exist_ok=True)
                    with atomic_write(record) as file:
                        file.write(json.dumps({"version": _VERSION, "recipe": name}).encode())
    # An earlier release may have chosen a recipe that no longer exists. The default has taken its place.
    chosen = next((recipe for recipe in recipes if recipe.name == name), None)
    log.info("Tuning chose the recipe %r for %s.", name if chosen else "default", opened.name)

    def checked(recipe: Recipe | None) -> Path:
        return build(opened.content, target, flags=flags, shapes=shapes, recipe=recipe, check=check)

    try:
        return checked(chosen)
    except CompileError as error:
        if chosen is None:
            raise
        log.warning("The recipe %r that tuning chose cannot be used: %s", name, str(error).splitlines()[0])
        return checked(None)


def _recall(record: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        facts = json.loads(record.read_bytes())
        if facts["version"] == _VERSION:
            return str(facts["recipe"])
    return None


def _search(setup: trial.Setup, name: str, recipes: Sequence[Recipe], samples: Samples, budget: float) -> str:
    """The name of the recipe to use, or "default"."""
    from tqdm import tqdm

    default = setup.build(None)
    try:
        calls = apart(None, 10 * BUDGET, trial.default_calls, setup, default, samples)
    except Crashed as error:
        advice = "Give sample inputs, as tune=[...]." if samples is None else "Check the sample inputs."
        raise ArgumentError(f"{name} cannot be tuned, since its default build {error}.\n{advice}") from None

    def race(recipe: Recipe, cache_folder: str | None, seconds: float) -> float:
        """A candidate's time as a multiple of the default's, which is infinite if it is dropped."""
        try:
            ratio = apart(cache_folder, seconds, trial.race, setup, calls, default, recipe)
        except Error as error:
            log.info("Dropped the recipe %r: %s", recipe.name, str(error).splitlines()[0])
            return float("inf")
        log.info("The recipe %r takes %.2f of the default's time.", recipe.name, ratio)
        return ratio

    ratios: dict[Recipe, float] = {}
    deadline = time.monotonic() + budget
    # Builds that lose go to a cache of their own, since each is as large as the model.
    with tempfile.TemporaryDirectory(prefix="shortrt-tuning-") as scratch:
        for recipe in tqdm(recipes, f"Tuning {Path(name).name}", disable=None, leave=False):
            if (left := deadline - time.monotonic()) > 0:
                ratios[recipe] = race(recipe, scratch, min(left, budget / 2))  # One that hangs leaves time for others.
    # The best of several times is partly luck, so the winner has to win again, as the build that will be kept.
    for recipe in sorted(ratios, key=ratios.__getitem__)[:2]:
        if ratios[recipe] < _WORTHWHILE and race(recipe, None, budget) < _WORTHWHILE:
            return recipe.name
    return "default"
