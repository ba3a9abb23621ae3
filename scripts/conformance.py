"""Run the ONNX node test cases through shortrt, and count those passed, refused, wrong and crashed.

A case that does not pass is also given to IREE's own tools (iree-import-onnx, iree-compile, iree-run-module). The exit
status is 1 if they pass one that shortrt does not, or if shortrt fails one with an exception that is not its own.

    python scripts/conformance.py --sample 25              # quick
    python scripts/conformance.py --results all.jsonl      # everything; run it again to resume
"""

import argparse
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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case import node
from tqdm import tqdm

import shortrt as srt
from shortrt.dtypes import BITS, TO_HAL, Array, pack_nibbles
from shortrt.hal.profiling import tool
from shortrt.tools.literals import TensorType, element_name, from_bytes

OUTCOMES = ("passed", "refused", "wrong", "crashed")
SECONDS = 300  # for one case
# Its expected values count a window's overhang as padding. ONNX Runtime does not, and shortrt agrees with that.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
Outcome = tuple[str, str]  # one of OUTCOMES, and why


class Case(NamedTuple):
    name: str
    model: bytes
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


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
    return sorted(cases.values(), key=lambda case: case.name)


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


def with_shortrt(case: Case, device: str) -> Outcome:
    try:
        with srt.loads(case.model, device) as program:
            results = program(*case.inputs)
            return judge(case, results if isinstance(results, tuple) else [results])
    except srt.Error as error:
        return "refused", str(error)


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


def is_ours(record: dict[str, str]) -> bool:
    return (record.get("iree") == "passed" and record["name"] not in DISPUTED) or record["why"].startswith("uncaught")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match this expression")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, the same ones every time")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--results", type=Path, metavar="FILE", help="record outcomes here, and skip recorded cases")
    parser.add_argument("--again", nargs="+", default=[], choices=[*OUTCOMES, "ours"], help="but run these again")
    options = parser.parse_args()

    cases = [case for case in collect() if re.search(options.pattern, case.name)]
    random.Random(0).shuffle(cases)  # so that a sample, or a run cut short, covers every kind of operator
    cases = cases[: options.sample]
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    records = {record["name"]: record for record in map(json.loads, lines)}

    def is_due(case: Case) -> bool:
        old = records.get(case.name)
        return old is None or old["outcome"] in options.again or ("ours" in options.again and is_ours(old))

    worker = Worker()
    for case in tqdm(list(filter(is_due, cases)), unit="case", disable=None):
        outcome, why = worker.run(with_shortrt, case, options.device)
        record = {"name": case.name, "outcome": outcome, "why": why}
        if outcome != "passed":
            record["iree"] = records.get(case.name, {}).get("iree") or worker.run(with_iree, case, options.device)[0]
        records[case.name] = record
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)

    done = [records[case.name] for case in cases]
    for record in done:
        if is_ours(record) or record["outcome"] in ("wrong", "crashed"):
            reason = " ".join(record["why"].split())[:160]
            print(f"{record['name']}: {record['outcome']} (IREE's tools: {record['iree']}): {reason}")
    counts, ours = Counter(record["outcome"] for record in done), sum(map(is_ours, done))
    print(f"{len(done)} cases of onnx {onnx.__version__}: " + ", ".join(f"{counts[o]} {o}" for o in OUTCOMES))
    print(f"{ours} of the failures are shortrt's own")
    return 1 if ours or not done else 0


if __name__ == "__main__":
    sys.exit(main())
