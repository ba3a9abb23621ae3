"""Run the ONNX node test cases through shortrt, and compare each outcome with the baseline beside this script.

The exit status is 1 if a case is wrong or crashes, or if one that passes in the baseline does not. A case whose values
differ is not wrong if it draws random numbers. Nor is one disputed, where ONNX Runtime or ONNX's own implementation
also misses the expected values, and gives what shortrt gives.

    python scripts/conformance.py --sample 25 --seed 7     # quick
    python scripts/conformance.py --results all.jsonl      # everything; run it again to resume
    python scripts/conformance.py --results all.jsonl --update    # and make that the baseline
"""

import argparse
import itertools
import json
import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case import node
from tqdm import tqdm

import shortrt as srt
from shortrt.dtypes import BITS, TO_HAL, Array, pack_nibbles
from shortrt.hal.profiling import tool
from shortrt.tools.literals import TensorType, element_name, from_bytes

OUTCOMES = ("passed", "disputed", "random", "refused", "wrong", "crashed")
SECONDS = 300  # for one case
BASELINE = Path(__file__).with_name("conformance_baseline.json")
Outcome = tuple[str, str]  # one of OUTCOMES, and why


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float
    whole: bytes | None = None  # the operator that this model spells out, which has the same expected values


def collect() -> list[Case]:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return np.asarray(value) if isinstance(value, np.generic | int | float) else value

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases divide by zero on purpose
        found = node.collect_testcases(None)
    cases = {}
    for case in found:
        if case.model is not None and case.data_sets:
            inputs, outputs = (list(map(plain, side)) for side in case.data_sets[0])
            cases[case.name] = Case(case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol)
    for name, spelled in cases.items():
        if "_expanded" in name and (whole := cases.get(name.partition("_expanded")[0])):
            cases[name] = spelled._replace(whole=whole.model)
    return sorted(cases.values(), key=lambda case: case.name)


def with_dynamic_axes(case: Case) -> Case:
    """The same case with no fixed size but 1 in the inputs of floats that have two axes or more."""
    model = onnx.load_from_string(case.model)
    for value, example in zip(model.graph.input, case.inputs, strict=False):
        if is_tensor(example) and example.dtype.kind == "f" and example.ndim > 1:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value > 1:
                    dim.dim_param = f"n{dim.dim_value}"
    return case._replace(model=model.SerializeToString())


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in TO_HAL


def judge(case: Case, results: Sequence[Any]) -> Outcome:
    if len(results) != len(case.outputs):
        return "wrong", f"{len(results)} results instead of {len(case.outputs)}"
    for result, expected in zip(results, case.outputs, strict=True):
        if not is_tensor(expected) or getattr(result, "dtype", None) != expected.dtype:
            return "wrong", f"got {getattr(result, 'dtype', type(result))}, expected {getattr(expected, 'dtype', '?')}"
        exact = expected.dtype.kind in "biu"
        rtol = 0 if exact else max(case.rtol, 2**-6 if expected.dtype.name == "bfloat16" else 0)  # as ONNX's runner
        if not (report := srt.compare(result, expected, rtol=rtol, atol=0 if exact else case.atol)):
            return "wrong", str(report)
    return "passed", ""


def with_shortrt(case: Case, device: str, check: bool = False) -> Outcome:
    try:
        with srt.loads(case.model, device, check=check) as program:
            results = program(*case.inputs)
            results = results if isinstance(results, tuple) else [results]
            outcome, why = judge(case, results)
            return (excuse(case, results) if outcome == "wrong" else None) or outcome, why
    except srt.Error as error:
        return "refused", str(error)


def excuse(case: Case, results: Sequence[Any]) -> str | None:
    import onnxruntime
    from onnx.reference import ReferenceEvaluator

    model = onnx.load_from_string(case.model)
    if (
        any(node.op_type.startswith(("Bernoulli", "Random")) for node in model.graph.node)
        or "training_dropout" in case.name
    ):
        return "random"
    onnxruntime.set_default_logger_severity(4)
    feed = {value.name: x for value, x in zip(model.graph.input, case.inputs, strict=True)}
    # Some expected values hold more of float32's rounding than their tolerance allows.
    wide = {name: x.astype(np.float64) if is_tensor(x) and x.dtype == np.float32 else x for name, x in feed.items()}
    judges = [(onnxruntime.InferenceSession, feed), (ReferenceEvaluator, feed), (ReferenceEvaluator, wide)]
    for source, (runtime, given) in itertools.product(filter(None, (case.model, case.whole)), judges):
        with suppress(Exception):  # either may lack an operator, and their errors have no common base
            theirs = list(runtime(source).run(None, given))
            if given is wide:
                theirs = [np.asarray(y, like.dtype) for y, like in zip(theirs, case.outputs, strict=True)]
            if judge(case, theirs)[0] == "wrong" and judge(case._replace(outputs=theirs), results)[0] == "passed":
                return "disputed"
    return None


def is_in_scope(case: Case) -> bool:
    """Whether its inputs and outputs are tensors of numbers, and ONNX Runtime passes it."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    names = [value.name for value in onnx.load_from_string(case.model).graph.input]
    with suppress(Exception):  # it may lack an operator, and its errors have no common base
        if all(map(is_tensor, case.inputs + case.outputs)):
            feed = dict(zip(names, case.inputs, strict=True))
            return judge(case, onnxruntime.InferenceSession(case.model).run(None, feed))[0] == "passed"
    return False


def with_iree(case: Case, device: str) -> Outcome:
    """The same case on the CPU, with nothing of shortrt's between the model and the result."""
    from iree.compiler.tools.binaries import find_tool
    from iree.compiler.tools.import_onnx import __main__ as importer

    if not all(map(is_tensor, case.inputs + case.outputs)):
        return "refused", "iree-run-module takes only tensors"
    with tempfile.TemporaryDirectory() as folder:
        model, source, module = (Path(folder, name) for name in ("case.onnx", "case.mlir", "case.vmfb"))
        model.write_bytes(case.model)
        try:
            importer.main(importer.parse_arguments([str(model), "-o", str(source)]))
        except Exception as error:
            return "refused", f"iree-import-onnx: {error}"
        compile_ = [find_tool("iree-compile"), source, "-o", module, "--iree-input-demote-f64-to-f32=false"]
        compile_ += ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
        compile_ += ["--iree-llvmcpu-target-cpu=host"]
        run = [str(tool("iree-run-module")), f"--module={module}", "--device=local-sync"]
        run += [f"--function={onnx.load_from_string(case.model).graph.name}"]
        for index, value in enumerate(case.inputs):
            path = Path(folder, f"in{index}.bin")
            path.write_bytes((pack_nibbles(value) if BITS[value.dtype] == 4 else value).tobytes())
            run.append(f"--input={'x'.join([*map(str, value.shape), element_name(value.dtype)])}=@{path}")
        saved = [Path(folder, f"out{index}.bin") for index in range(len(case.outputs))]
        for command in (compile_, [*run, *(f"--output=@{path}" for path in saved)]):
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                return "refused" if done.returncode > 0 else "crashed", done.stderr
        # Raw outputs are the only form that takes every type, and they have no shape: a second run prints those.
        printed = subprocess.run([*run, "--output_max_element_count=0"], capture_output=True, text=True).stdout
        shapes = [tuple(map(int, dims.split("x")[:-1])) for dims in re.findall(r"^((?:\d+x)*)\w+=", printed, re.M)]
        if len(shapes) == len(saved) and shapes != [expected.shape for expected in case.outputs]:
            return "wrong", f"the shapes are {shapes}"
        try:
            return judge(case, list(map(read_raw, saved, case.outputs)))
        except ValueError:
            return "wrong", "an output has another size"


def read_raw(path: Path, like: Array) -> Array:
    return from_bytes(TensorType(like.shape, like.dtype, ""), np.fromfile(path, np.uint8))


def serve(pipe: Connection) -> None:
    while True:
        try:
            runner, case, device = pipe.recv()
        except EOFError:  # no more cases
            return
        try:
            pipe.send(runner(case, device))
        except Exception as error:
            pipe.send(("crashed", f"uncaught {type(error).__name__}: {error}"))


class Worker:
    """A process that runs cases, replaced whenever one kills it or hangs."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, runner: Callable[[Case, str], Outcome], case: Case, device: str) -> Outcome:
        self._pipe.send((runner, case, device))
        try:
            if self._pipe.poll(SECONDS):
                outcome, why = self._pipe.recv()
                return outcome, why[:600]
            why = f"no result after {SECONDS} s"
        except (EOFError, ConnectionError):
            self._process.join()
            why = f"the process ended with status {self._process.exitcode}"
        self._process.kill()
        self._start()
        return "crashed", why


def is_ours(record: dict[str, str], baseline: dict[str, str]) -> bool:
    """Whether an outcome fails the run: it is wrong, or a step back from the baseline or from IREE's own tools."""
    outcome, before = record["outcome"], baseline.get(record["name"], "refused")
    behind = outcome == "refused" and (before != "refused" or record.get("iree") == "passed")
    return behind or outcome in ("wrong", "crashed") or (before == "passed" and outcome != "passed")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="only the cases whose names match this expression")
    add("--sample", type=int, metavar="N", help="only N cases")
    add("--seed", default="0", help="any text, which chooses the sample")
    add("--device", default="local-task", metavar="URI")
    add("--jobs", type=int, default=1, metavar="N", help="how many cases to run at a time")
    add("--check", action="store_true", help="leave shortrt's own check on, which must refuse no case that passes")
    other = parser.add_mutually_exclusive_group().add_argument
    other("--dynamic", action="store_true", help="make the inputs' axes dynamic, and allow refusals")
    add("--iree", action="store_true", help="give each case that does not pass to IREE's own tools as well")
    add("--results", type=Path, metavar="FILE", help="record outcomes here, and skip recorded cases")
    add("--again", nargs="+", default=[], choices=[*OUTCOMES, "ours"], help="but run these again")
    other("--update", action="store_true", help="write the outcomes into the baseline")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    baseline: dict[str, str] = {} if options.dynamic else json.loads(BASELINE.read_text())
    cases = [case for case in collect() if re.search(options.pattern, case.name)]
    random.Random(options.seed).shuffle(cases)  # so that a sample, or a run cut short, covers every kind of operator
    cases = [with_dynamic_axes(case) if options.dynamic else case for case in cases[: options.sample]]
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    records = {record["name"]: record for record in map(json.loads, lines)}

    def is_due(case: Case) -> bool:
        old = records.get(case.name)
        return old is None or old["outcome"] in options.again or ("ours" in options.again and is_ours(old, baseline))

    idle: SimpleQueue[Worker] = SimpleQueue()
    for _ in range(options.jobs):
        idle.put(Worker())

    def attempt(case: Case) -> dict[str, str]:
        worker = idle.get()
        outcome, why = worker.run(partial(with_shortrt, check=options.check), case, options.device)
        record = {"name": case.name, "outcome": outcome, "why": why}
        if outcome != "passed" and options.iree:
            record["iree"] = worker.run(with_iree, case, options.device)[0]
        idle.put(worker)
        return record

    due = list(filter(is_due, cases))
    with ThreadPool(options.jobs) as pool:
        for record in tqdm(pool.imap_unordered(attempt, due), total=len(due), unit="case", disable=None):
            records[record["name"]] = record
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(record), file=file)

    done = [records[case.name] for case in cases]
    failures = [record for record in done if is_ours(record, baseline)]
    for record in failures:
        others = f"baseline: {baseline.get(record['name'], 'none')}"
        others += f", IREE's tools: {record['iree']}" if "iree" in record else ""
        print(f"{record['name']}: {record['outcome']} ({others}): {' '.join(record['why'].split())[:160]}")
    counts = Counter(record["outcome"] for record in done)
    print(f"{len(done)} cases of onnx {onnx.__version__}: " + ", ".join(f"{counts[o]} {o}" for o in OUTCOMES))
    theirs = [records[case.name]["outcome"] for case in cases if is_in_scope(case)]
    print(f"Of the cases on numbers, ONNX Runtime passes {len(theirs)}, and shortrt {theirs.count('passed')} of those")
    print(f"{len(failures)} are wrong or a step back")
    if options.update:
        updated = baseline | {record["name"]: record["outcome"] for record in done}
        BASELINE.write_text(json.dumps(updated, indent=0, sort_keys=True) + "\n")
    return 1 if failures or not done else 0


if __name__ == "__main__":
    sys.exit(main())
