"""A model beside the faster of ONNX Runtime and OpenVINO, NumPy in to NumPy out, on the same threads."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import shortrt as srt

from benchmarks.harness import Row, interleave

THREADS = min(os.cpu_count() or 1, 8)
ONNX_RUNTIME = "ONNX Runtime"
Feed = Mapping[str, Any]
Run = Callable[[Feed], Any]  # gives the first result


def session(path: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime(path: Path) -> Run:
    peer = session(path)
    return lambda feed: peer.run(None, dict(feed))[0]


def openvino(path: Path, shapes: Mapping[str, Any] | None, precision: str = "f32") -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it would report home
    import openvino as ov

    model = (core := ov.Core()).read_model(path)
    model.reshape({name: list(shape) for name, shape in (shapes or {}).items()})
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": THREADS, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda feed: request.infer(dict(feed), share_inputs=True, share_outputs=True)[0]


def first_load(path: Path, **options: Any) -> tuple[Run, float]:
    """The model, and the seconds that it takes to compile, check and load with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        before, os.environ["SHORTRT_CACHE"], start = dict(os.environ), folder, time.perf_counter()
        try:
            program = srt.load(path, srt.device(workers=THREADS), **options)
        finally:
            os.environ.clear()
            os.environ.update(before)
        seconds = time.perf_counter() - start

    def run(feed: Feed) -> Any:
        results = program(**feed)
        return next(iter([each.numpy() for each in (results if isinstance(results, tuple) else [results])]))

    return run, seconds


def distance(got: Any, expected: Any) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def race(name: str, ours: Run, peers: Mapping[str, Run], feed: Feed, numbers: str, target: float | None) -> Row:
    """Against whichever peer is fastest."""
    start = time.perf_counter()
    ours(feed)
    inner = max(1, round(0.1 / (time.perf_counter() - start)))

    def rest() -> None:  # a peer's threads spin for a while after a run, and would slow the next
        time.sleep(0.05 / inner)

    calls = [call for run in (ours, *peers.values()) for call in (lambda run=run: run(feed), rest)]
    mine, *others = interleave(*calls, rounds=7, inner=inner)[::2]
    theirs, peer = min(zip(others, peers, strict=True))
    return Row(name, mine, peer, theirs, target=target, setting=f"{numbers}, {THREADS} threads each")
