"""Run PyTorch's operators through shortrt with its own check off, and compare the results with eager PyTorch's.

Each operator is called as in a few of PyTorch's OpInfo samples, with their values and with edge values. Many calls are
compiled as one model. The exit status is 1 if any differs for a reason that torch_samples/known.py does not give.

    python scripts/torch_operators.py                          # every operator
    python scripts/torch_operators.py 'div.*' clamp --calls 20 --dtypes float64 uint8 --dynamic
"""

import argparse
import collections
import dataclasses
import functools
import gc
import itertools
import re
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch_samples.calls import EXTRAS, OPERATORS, Call, calls_of
from torch_samples.eager import gives_tensors, runs_of
from torch_samples.known import reason_for
from trials import child
from trials.comparing import Run
from trials.running import Trial, Verdict, exit_status, totals

import shortrt as srt
from shortrt.compiler.frontends.frameworks.pytorch.programs import from_module
from shortrt.compiler.frontends.onnx.importing import import_onnx
from shortrt.compiler.graph.core import Options
from shortrt.compiler.graph.kinds import RANDOM

OUTCOMES = ("wrong", "known", "right", "random", "refused")  # an operator has the first that any of its calls has


@dataclasses.dataclass
class Case:
    call: Call

    @functools.cached_property
    def runs(self) -> list[tuple[str, Run]]:
        """Each with its kind of values. Only for what is accepted, since NaN crashes some of the other operators."""
        return runs_of(self.call)


class Part(NamedTuple):
    """One operator's calls, which share an export because each costs a tenth of a second."""

    cases: Sequence[Case]
    model: onnx.ModelProto


class Together(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.calls = torch.nn.ModuleList(calls)

    def forward(self, tensors: list[list[Any]]) -> list[Any]:
        # An operator that writes an argument would give the model a result more.
        return [call(*map(torch.clone, own)) for call, own in zip(self.calls, tensors, strict=True)]


def converted(calls: Sequence[Call], dynamic: bool) -> onnx.ModelProto:
    """Refusals are found here if they can be, since one in a pack costs several compilations."""
    tensors = [call.tensors for call in calls]
    axes = [[dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in own] for own in tensors]
    program = from_module(Together(calls).eval(), (tensors,), {}, (axes,) if dynamic and any(axes) else None)
    model = onnx.load(str(program.convert({}).content))
    import_onnx(model.SerializeToString(), None, Options())
    return model


def packed(parts: Sequence[Part]) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=parts[0].model.ir_version)
    for at, part in enumerate(parts):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(part.model.graph, f"part{at}_"))
    opsets = {each.domain: each for part in parts for each in part.model.opset_import}
    model.opset_import.extend(opsets.values())
    return model


def judged(case: Case, verdicts: Sequence[Verdict]) -> Verdict:
    """From the verdicts of its runs."""
    pairs = zip(case.runs, verdicts, strict=False)
    wrong = {kind: verdict.why for (kind, _), verdict in pairs if verdict.outcome == "wrong"}
    reasons = {kind: reason_for(case.call.name, wrong[kind]) for kind in wrong}
    if unknown := [wrong[kind] for kind in wrong if not reasons[kind]]:
        return Verdict("wrong", "\n    ".join(unknown))
    return Verdict("known", "; ".join(sorted(set(map(str, reasons.values()))))) if wrong else Verdict("right")


def run_together(parts: Sequence[Part], uri: str) -> list[tuple[Call, Verdict]]:
    cases, device = [case for part in parts for case in part.cases], srt.device(uri)
    runs = [[run for _, run in case.runs] for case in cases]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(packed(parts), path := Path(folder, "operators.onnx"))
        with srt.load(child.compiled(Trial(path, runs, uri), device), device) as program:
            turns = range(max(map(len, runs)))
            found = [child.call(program, [each[turn % len(each)] for each in runs]) for turn in turns]
    return [(case.call, judged(case, own)) for case, own in zip(cases, zip(*found, strict=True), strict=True)]


class Sweep:
    """Gives each call a verdict. Whatever fails as a whole is divided until the failure has an owner."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.outcomes = collections.defaultdict[str, list[str]](list)  # by operator

    def run(self, groups: Iterable[Iterable[Call]]) -> None:
        waiting: list[Part] = []
        for calls in groups:
            cases = [Case(call) for call in calls if gives_tensors(call)]
            waiting += self._convert(cases) if cases else []
            if sum(len(part.cases) for part in waiting) >= self.options.pack:
                self._settle(waiting)
                waiting = []
        self._settle(waiting)

    def _convert(self, cases: Sequence[Case]) -> list[Part]:
        try:
            model = converted([case.call for case in cases], self.options.dynamic)
            if not any(node.op_type in (*RANDOM, "Dropout") for node in model.graph.node):
                return [Part(cases, model)]
            verdict = Verdict("random")
        except srt.Error as error:
            verdict = Verdict("refused", str(error))
        if len(cases) > 1:
            return self._convert_apart(cases)
        for case in cases:
            self._report(case.call, verdict)
        return []

    def _convert_apart(self, cases: Sequence[Case]) -> list[Part]:
        return [part for case in cases for part in self._convert([case])]

    def _settle(self, parts: Sequence[Part]) -> None:
        try:
            for call, verdict in run_together(parts, self.options.device) if parts else []:
                self._report(call, verdict)
            return
        except srt.Error as error:
            why = str(error)
        if len(parts) > 1:
            named = re.search(r"part(\d+)_", why)
            start, stop = (int(named[1]), int(named[1]) + 1) if named else (0, len(parts) // 2)
            self._settle(parts[start:stop])
            self._settle([*parts[:start], *parts[stop:]])
        elif len(cases := parts[0].cases) > 1:
            self._settle(self._convert_apart(cases))
        else:
            self._report(cases[0].call, Verdict("refused", why))

    def _report(self, call: Call, verdict: Verdict) -> None:
        self.outcomes[call.name].append(verdict.outcome)
        if self.options.all or verdict.outcome == "wrong":
            why = verdict.summary if verdict.outcome == "refused" else verdict.why
            print(f"{verdict.outcome}: {call}" + f"\n    {why}" * bool(why), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", help="patterns for the names that OpInfo gives them")
    parser.add_argument("--extras", action="store_true", help="the calls in torch_samples/extras.py")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64"], metavar="NAME")
    parser.add_argument("--calls", type=int, default=3, metavar="N", help="for the first type; the others get one")
    parser.add_argument("--dynamic", action="store_true", help="leave every axis open")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--pack", type=int, default=40, metavar="N", help="the most calls in one model")
    parser.add_argument("--all", action="store_true", help="print every call, and not only the wrong ones")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Making these tables again would take most of the time of each export.
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
    gc.freeze()

    patterns = options.operators or ([] if options.extras else [".*"])
    names = [name for name in OPERATORS | EXTRAS if any(re.fullmatch(pattern, name) for pattern in patterns)]
    names += EXTRAS if options.extras else []
    counts = {getattr(torch, name): 1 if at else options.calls for at, name in enumerate(options.dtypes)}
    sweep = Sweep(options)
    sweep.run(calls_of(name, counts) for name in names)
    of_calls = list(itertools.chain.from_iterable(sweep.outcomes.values()))
    of_operators = [min(each, key=OUTCOMES.index) for each in sweep.outcomes.values()]
    print(f"{len(of_calls)} calls: {totals(of_calls, OUTCOMES)}")
    print(f"{len(of_operators)} operators: {totals(of_operators, OUTCOMES)}")
    return exit_status(of_calls)


if __name__ == "__main__":
    sys.exit(main())
