"""Run JAX's operations on edge values through shortrt with its own check off, and compare them with eager JAX.

Each case is right, refused, wrong or crashed. The exit status is 1 if any is wrong or crashed. Many are compiled as
one function, and a function that fails as a whole is divided.

    python scripts/jax_operations.py
    python scripts/jax_operations.py --match "scatter|sort" --device vulkan
"""

import argparse
import itertools
import multiprocessing
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from trials.jax_table import Case, cases
from trials.running import Verdict, exit_status, totals

import shortrt as srt
from shortrt.dtypes import Array, kind

_RELATIVE = {"float16": 2e-3, "bfloat16": 2e-2, "float64": 1e-6}


def difference(ours: Array, theirs: Array, case: Case) -> str:
    """Nothing if they agree, or else the first few elements that do not."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
    agrees = ours == theirs
    if kind(ours.dtype) in "fc":
        relative = _RELATIVE.get(ours.dtype.name, 2e-5)
        ours, theirs = (x.astype(complex if kind(x.dtype) == "c" else float) for x in (ours, theirs))
        agrees = np.isclose(ours, theirs, relative, case.absolute or 2e-38, equal_nan=True)
        if not case.absolute:
            agrees &= (theirs != 0) | (np.signbit(ours.real) == np.signbit(theirs.real))
    places = np.flatnonzero(~agrees)
    operands = [x for x in case.arguments if x.shape == ours.shape]
    shown = [
        f"{ours.flat[at]} for {theirs.flat[at]} at {at} ({', '.join(str(x.flat[at]) for x in operands)})"
        for at in places[:4]
    ]
    return f"{len(places)} of {ours.size} differ: {'; '.join(shown)}" if shown else ""


def _scope(at: int) -> str:
    return f"case{at}_"


def compare(pack: Sequence[Case], device: str) -> list[Verdict]:
    """Compile the cases as one function, in this process."""

    def together(*arguments: Any) -> list[Any]:
        functions = [jax.named_call(case.function, name=_scope(at)) for at, case in enumerate(pack)]
        return [jax.tree.leaves(function(*own)) for function, own in zip(functions, arguments, strict=True)]

    arguments = tuple(case.arguments for case in pack)
    with jax.enable_x64(pack[0].is_wide):
        results = srt.load(jax.jit(together), device, example=arguments, check=False)(*arguments)
        expected = together(*jax.tree.map(jax.numpy.asarray, arguments))
    verdicts = []
    for case, ours, theirs in zip(pack, results, expected, strict=True):
        faults = [difference(a.numpy(), np.asarray(b), case) for a, b in zip(ours, theirs, strict=True)]
        why = " | ".join(f"result {at}: {fault}" for at, fault in enumerate(faults) if fault)
        verdicts.append(Verdict("wrong" if why else "right", why))
    return verdicts


def _in_child(names: Sequence[str], device: str, pipe: Any) -> None:
    table = {case.name: case for case in cases()}
    try:
        pipe.send(compare([table[name] for name in names], device))
    except srt.CompileError as error:
        pipe.send(Verdict("refused", str(error)))


def settle(pack: Sequence[Case], device: str, seconds: float) -> list[Verdict]:
    """The same in a process of its own, which may crash or hang."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=([case.name for case in pack], device, writer))
    child.start()
    writer.close()
    try:
        answer = reader.recv() if reader.poll(seconds) else Verdict("crashed", f"no result after {seconds} s")
    except EOFError:
        answer = Verdict("crashed", "the process ended without a result")
    child.kill()
    child.join()
    if isinstance(answer, list):
        return answer
    if len(pack) == 1:
        return [answer]
    # An error often names a node, which saves the search.
    cut = next((max(at, 1) for at in range(len(pack)) if _scope(at) in answer.why), len(pack) // 2)
    return settle(pack[:cut], device, seconds) + settle(pack[cut:], device, seconds)


def packs(chosen: Sequence[Case], size: int) -> Iterator[list[Case]]:
    for _, group in itertools.groupby(sorted(chosen, key=lambda case: case.is_wide), lambda case: case.is_wide):
        alike = list(group)
        yield from (alike[at : at + size] for at in range(0, len(alike), size))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases with such a name")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--pack", type=int, default=40, metavar="N", help="the most cases in one function")
    parser.add_argument("--limit", type=float, default=300, metavar="SECONDS", help="the time allowed for a function")
    options = parser.parse_args()

    outcomes: list[str] = []
    for pack in packs([case for case in cases() if re.search(options.match, case.name)], max(options.pack, 1)):
        for case, verdict in zip(pack, settle(pack, options.device, options.limit), strict=True):
            outcomes.append(verdict.outcome)
            if verdict.outcome != "right":
                print(f"{case.name}: {verdict.outcome}: {' '.join(verdict.why.split())[:600]}", flush=True)
    print(f"{len(outcomes)} cases: {totals(outcomes)}")
    return exit_status(outcomes)


if __name__ == "__main__":
    sys.exit(main())
