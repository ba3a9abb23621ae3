"""The child process of a trial, which loads the model and calls it."""

import pickle
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver import provenance
from shortrt.compiler.driver.recipes import default_recipes
from trials.comparing import Run, difference
from trials.running import Result, Trial, Verdict


def call(program: Callable[..., Any], runs: Sequence[Run]) -> list[Verdict]:
    """Call the program once, with one run of each part, and judge each part by its own outputs."""
    returned = program(*(array for run in runs for array in run.inputs.values()))
    results = [np.array(result) for result in (returned if isinstance(returned, tuple) else [returned])]
    if len(results) != (count := sum(len(run.outputs) for run in runs)):
        return [Verdict("wrong", f"there are {len(results)} results instead of {count}")] * len(runs)
    verdicts = []
    for run in runs:
        own, results = results[: len(run.outputs)], results[len(run.outputs) :]
        why = difference(own, run.outputs)
        shapes = ", ".join(str(list(array.shape)) for array in run.inputs.values())
        verdicts.append(Verdict("wrong", f"{why} (for inputs of {shapes})") if why else Verdict("right"))
    return verdicts


def judge(program: Callable[..., Any], parts: Sequence[Sequence[Run]]) -> list[Verdict]:
    """The worst verdict of each part over all its runs. A refusal of the first call is raised."""
    first = [runs[0] for runs in parts]
    found = [[verdict] for verdict in call(program, first)]
    for turn in range(1, max(map(len, parts))):
        chosen = [runs[turn % len(runs)] for runs in parts]
        try:
            for verdicts, verdict in zip(found, call(program, chosen), strict=True):
                verdicts.append(verdict)
        except srt.Error:
            # The first runs were accepted, so changing one part at a time finds the refusal without a compilation.
            for index, run in enumerate(chosen):
                try:
                    found[index].append(call(program, [*first[:index], run, *first[index + 1 :]])[index])
                except srt.Error as error:
                    found[index].append(Verdict("refused", f"in a call: {error}"))
    order = ("wrong", "refused", "right")
    return [min(verdicts, key=lambda verdict: order.index(verdict.outcome)) for verdicts in found]


def compiled(trial: Trial, device: srt.Device) -> Path:
    """Several parts get only the first recipe. If one forced a fallback, the others would not try the kernels."""
    if len(trial.parts) == 1:
        return srt.compile(trial.model, device, check=trial.check)
    target = resolve_target(device)
    return build(trial.model, target, recipe=default_recipes(target, "onnx")[0])


def attempt(trial: Trial) -> Result:
    device = srt.device(trial.device)  # outside the `try`, or a missing device would pass as refusals
    start, seconds = time.perf_counter(), None
    try:
        with srt.load(vmfb := compiled(trial, device), device) as program:
            seconds = time.perf_counter() - start
            verdicts = judge(program, trial.parts)
            if trial.graphs:
                from trials.checking import checked

                verdicts = checked(program, trial, verdicts)
            return Result(verdicts, None, seconds, provenance.read(vmfb.read_bytes()))
    except srt.Error as error:
        why = str(error).replace(str(trial.model), trial.model.name)
        failure = Verdict("refused", why if seconds is None else f"in a call: {why}")
    except Exception as error:
        failure = Verdict("crashed", f"uncaught {type(error).__name__}: {error}\n{traceback.format_exc()}")
    return Result((), failure, time.perf_counter() - start if seconds is None else seconds)


if __name__ == "__main__":
    request, reply = map(Path, sys.argv[1:])
    reply.write_bytes(pickle.dumps(attempt(pickle.loads(request.read_bytes()))))
