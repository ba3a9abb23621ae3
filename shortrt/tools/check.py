"""Whether a model gives what ONNX Runtime gives, as a report."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shortrt.compiler import CompilerMissing, build, resolve_target
from shortrt.compiler.driver.attempts import first_sound_build
from shortrt.compiler.driver.building import checked_flags, checked_shapes
from shortrt.compiler.driver.jobs import Job
from shortrt.compiler.driver.recipes import default_recipes
from shortrt.compiler.frontends.sources import open_source
from shortrt.compiler.verdicts import Check, OutputCheck, Verdict
from shortrt.errors import ArgumentError, CompileError
from shortrt.execution import checking_runs
from shortrt.execution.checking import host_samples
from shortrt.hal.device import Device, as_device


@dataclass(frozen=True)
class CheckReport:
    """The outcome of `check`, true on a match.

    `verdict` is "match", "differs" or "unchecked", and `reason` explains the last two. Each of `outputs` has a `name`,
    its largest absolute `error` and whether it is a `match`. `node` is the first that differs. All that is of the build
    that `load` would use, made by `recipe`. `rejected` maps each recipe before it that differs to its first such node.
    """

    verdict: str
    reason: str
    recipe: str
    outputs: tuple[OutputCheck, ...]
    node: str | None
    rejected: Mapping[str, str | None]

    def __bool__(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        headlines = {
            "match": "matches ONNX Runtime",
            "differs": "differs from ONNX Runtime",
            "unchecked": "is unchecked",
        }
        lines = [
            f"The build by the recipe {self.recipe!r} {headlines[self.verdict]}{self.reason and ': '}{self.reason}."
        ]
        lines += [
            f"  {o.name}: largest error {o.error:.3g}{'' if o.match else ', beyond the tolerance'}"
            for o in self.outputs
        ]
        if self.node:
            lines.append(f"The first node that differs is {self.node!r}.")
        lines += [
            f"The recipe {name!r} is not used, since it differs{f' from {node!r} on' if node else ''}."
            for name, node in self.rejected.items()
        ]
        return "\n".join(lines)


def check(
    source: str | os.PathLike[str] | bytes,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    device: Device | str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> CheckReport:
    """Compile an ONNX model, given as a path or as bytes, and run it beside ONNX Runtime.

    It runs on made-up inputs of two sets of sizes, and on `inputs`, a list or a dict of arguments, if there are any.
    The check is made anew, also of a build that is in the cache.
    """
    return check_with_flags(source, inputs, device, shapes, ())


def check_with_flags(
    source: str | os.PathLike[str] | bytes,
    inputs: Any,
    device: Device | str | None,
    shapes: Mapping[str, Sequence[int]] | None,
    flags: Iterable[str],
) -> CheckReport:
    opened, on = open_source(Path(source) if isinstance(source, str) else source), as_device(device)
    if opened.form != "onnx":
        raise ArgumentError(
            f"{opened.name} is not an ONNX model, and nothing else has a reference to be checked against."
        )
    samples = None if inputs is None else host_samples(inputs, "inputs")
    found: dict[str, tuple[Job, Verdict]] = {}

    def judge(job: Job, program: bytes) -> Verdict:
        verdict = checking_runs.judge(on, samples, job, program)
        if samples is not None and verdict.state != "differs":
            other = checking_runs.judge(on, None, job, program)
            verdict = other if other.state == "differs" else verdict
        found[job.recipe.name] = job, verdict
        return verdict

    target, flags = resolve_target(on), checked_flags(flags)
    recipes = default_recipes(target, "onnx", flags)
    earlier = None
    with suppress(CompilerMissing):
        earlier = build(opened.content, target, flags=flags, shapes=shapes, cached_only=True)
    try:
        first_sound_build(opened, target, flags, checked_shapes(shapes), recipes, Check("", judge), earlier)
    except CompileError:
        if not found:  # nothing compiles, as opposed to nothing matching
            raise
    nodes = {name: checking_runs.locate(on, *pair) for name, pair in found.items() if pair[1].state == "differs"}
    recipe, (_, verdict) = found.popitem()
    return CheckReport(verdict.state, verdict.reason, recipe, verdict.outputs, nodes.pop(recipe, None), nodes)
