"""A model in shortrt, ONNX Runtime and OpenVINO, NumPy in to NumPy out, and a race between them on the same threads."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from trials.comparing import Array, Expected, difference

import shortrt as srt

from benchmarks.harness import Row, settings, take_turns
from benchmarks.turns import turn

THREADS = min(os.cpu_count() or 1, 8)
ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
Feed = Mapping[str, Any]
_TURN = 0.05  # seconds


class Contender(NamedTuple):
    results: Callable[[], Sequence[Array]]
    turn: Callable[[], list[float]]  # gives the times of some calls

    @classmethod
    def of(cls, call: Callable[[], Sequence[Array]]) -> "Contender":
        return cls(call, partial(turn, call, _TURN))


def shapes_of(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feed.items()}


def device(threads: int = THREADS) -> srt.Device:
    """What a user would choose for this many threads."""
    if threads == os.cpu_count():
        return srt.device()
    return srt.device("local-sync") if threads == 1 else srt.device(workers=threads)


def session(path: Path | bytes, threads: int = THREADS, axes: Mapping[str, int] | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, size in (axes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime(path: Path, feed: Feed, threads: int = THREADS, fixed: bool = False) -> Contender:
    inputs = onnx.load(path, load_external_data=False).graph.input if fixed else ()
    pairs = (pair for x in inputs for pair in zip(x.type.tensor_type.shape.dim, feed[x.name].shape, strict=True))
    axes = {axis.dim_param: size for axis, size in pairs if axis.dim_param}
    return Contender.of(partial(session(path, threads, axes).run, None, dict(feed)))


def openvino(path: Path, feed: Feed, threads: int = THREADS, fixed: bool = False, precision: str = "f32") -> Contender:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it would report home
    import openvino as ov

    model = (core := ov.Core()).read_model(path)
    if fixed:
        model.reshape({name: list(shape) for name, shape in shapes_of(feed).items()})
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request, inputs = core.compile_model(model, "CPU", options).create_infer_request(), dict(feed)
    return Contender.of(lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())


def calling(program: Callable[..., Any], *arrays: Any, **feed: Any) -> Contender:
    """A program of shortrt. A single result is not kept in a variable, since `numpy` would then have to copy it."""
    call = partial(program, *arrays, **feed)
    if isinstance(call(), tuple):
        return Contender.of(lambda: [each.numpy() for each in call()])
    return Contender.of(lambda: [call().numpy()])


def first_load(path: Path) -> tuple[srt.Program, float]:
    """The model, and the seconds that it takes to compile, check and load with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        before, os.environ["SHORTRT_CACHE"], start = dict(os.environ), folder, time.perf_counter()
        try:
            return srt.load(path, device()), time.perf_counter() - start
        finally:
            os.environ.clear()
            os.environ.update(before)


def distance(got: Contender, expected: Contender) -> float:
    """The largest of any result, as a share of the expected one's length."""
    pairs = zip(got.results(), expected.results(), strict=True)
    return float(np.max([np.linalg.norm(result - wanted) / np.linalg.norm(wanted) for result, wanted in pairs]))


def disagreement(results: Sequence[Array], wanted: Sequence[Array]) -> str | None:
    """Between two engines that both compute in float32."""
    return difference(results, [Expected(f"result {index}", y, 1e-3) for index, y in enumerate(wanted)])


def race(name: str, ours: Contender, peers: Mapping[str, Contender], target: float | None, setting: str) -> Row:
    """Against whichever peer is fastest. Each contender must have been called once before."""
    turns = [each.turn for each in (ours, *peers.values())]
    mine, *others = take_turns(*turns, rounds=3, seconds=settings.seconds)
    theirs, peer = min(zip(others, peers, strict=True))
    return Row(name, mine, peer, theirs, target=target, setting=setting)


def setting(numbers: str = "float32", threads: int = THREADS) -> str:
    return f"{numbers}, {threads} thread{'s' * (threads > 1)} each"
