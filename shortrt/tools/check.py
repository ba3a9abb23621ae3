"""Whether a model gives what its reference gives, as a report."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shortrt.checking.checker import Checker, open_checker
from shortrt.checking.samples import host_samples
from shortrt.compiler import CompilerMissing, build, resolve_target
from shortrt.compiler.driver.attempts import first_sound_build
from shortrt.compiler.driver.building import checked_shapes
from shortrt.compiler.driver.flags import checked_flags
from shortrt.compiler.driver.jobs import Job
from shortrt.compiler.driver.recipes import default_recipes
from shortrt.compiler.frontends.frameworks import recognise
from shortrt.compiler.frontends.sources import Exported, open_source
from shortrt.compiler.verdicts import Check, OutputCheck, Verdict
from shortrt.errors import ArgumentError, CompileError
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
    reference: str = "ONNX Runtime"

    def __bool__(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        headlines = {
            "match": f"matches {self.reference}",
            "differs": f"differs from {self.reference}",
            "unchecked": "is unchecked",
        }
        lines = [
            f"The build by the recipe {self.recipe!r} {headlines[self.verdict]}{self.reason and ': '}{self.reason}."
        ]
        lines += [
            f"  {o.name}: largest error {o.error:.3g}{'' if o.match else ', which is no match'}" for o in self.outputs
        ]
        if self.node:
            lines.append(f"The first node that differs is {self.node!r}.")
        lines += [
            f"The recipe {name!r} is not used, since it differs{f' from {node!r} on' if node else ''}."
            for name, node in self.rejected.items()
        ]
        return "\n".join(lines)


def check(
    source: str | os.PathLike[str] | bytes | Any,
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    device: Device | str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> CheckReport:
    """Compile a model and run it beside its reference: ONNX Runtime, or the framework that exported it.

    It runs on made-up inputs, and on `inputs`, a list or a dict of arguments, if there are any.
    The check is made anew, also of a build that is in the cache.

    >>> import onnx
    >>> text = '<ir_version: 9, opset_import: ["": 18]> f (float[n] x) => (float[n] y) { y = Relu(x) }'
    >>> check(onnx.parser.parse_model(text)).verdict
    'match'
    """
    return check_with_flags(source, inputs, device, shapes, ())


def check_with_flags(
    source: str | os.PathLike[str] | bytes,
    inputs: Any,
    device: Device | str | None,
    shapes: Mapping[str, Sequence[int]] | None,
    flags: Iterable[str],
) -> CheckReport:
    given, on = recognise(Path(source) if isinstance(source, str | os.PathLike) else source), as_device(device)
    exported, opened = (given, given) if isinstance(given, Exported) else (None, open_source(given))
    if opened.form != "onnx":
        raise ArgumentError(f"{opened.name} is not an ONNX model or a framework's export, so it has no reference.")
    samples = None if inputs is None else host_samples(inputs, "inputs", exported)
    recorder = _Recorder()

    @contextmanager
    def open_recorder(job: Job) -> Iterator[_Recorder]:
        with open_checker(exported, on, samples, job) as recorder.checker:
            yield recorder

    target, flags, fixed = resolve_target(on), checked_flags(flags), checked_shapes(shapes)
    how, earlier = Check("", open_recorder, exported.framework if exported else ""), None
    with suppress(CompilerMissing):
        content = opened if isinstance(opened, Exported) else opened.content
        earlier = build(content, target, flags=flags, shapes=shapes, cached_only=True)
    try:
        graph = opened.convert(fixed) if isinstance(opened, Exported) else opened
        first_sound_build(graph, target, flags, fixed, default_recipes(target, "onnx", flags), how, earlier)
    except CompileError:
        if not recorder.verdicts:  # nothing compiles, as opposed to nothing matching
            raise
    recipe, verdict = recorder.verdicts.popitem()
    node = recorder.nodes.pop(recipe, None)
    return CheckReport(verdict.state, verdict.reason, recipe, verdict.outputs, node, recorder.nodes, how.reference)


class _Recorder:
    """A checker that keeps each verdict by recipe, and searches each build that differs for the very node."""

    checker: Checker

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.nodes: dict[str, str | None] = {}

    def judge(self, job: Job, program: Path | bytes) -> Verdict:
        self.verdicts[job.recipe.name] = verdict = self.checker.judge(job, program)
        if verdict.state == "differs":
            place = self.checker.locate(job, verdict, exactly=True)
            self.nodes[job.recipe.name] = place.node if place else None
        return verdict

    def locate(self, job: Job, verdict: Verdict) -> None:
        return None
