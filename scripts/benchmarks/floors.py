"""A model's floor: the larger of its arithmetic over the peak, and its bytes over the bandwidth.

Both are counted from the ONNX file as it is written, and not from what shortrt makes of it. So a program that uses
Winograd's method, or skips what a mask rules out, can be faster than its floor.
"""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnxruntime
from architectures.catalogue import cache_folder
from trials.comparing import Array

from benchmarks.limits import bandwidth, peak
from benchmarks.peers import Feed, shapes_of

Shapes = list[list[int]]


def _recurrent(inputs: Shapes, _: list[int]) -> int:
    return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


# The multiplications of a node, from the shapes of its inputs and of its first result. Other nodes count as free.
_PRODUCTS: dict[str, Callable[[Shapes, list[int]], int]] = {
    "Conv": lambda inputs, result: math.prod(result) * math.prod(inputs[1][1:]),
    "ConvTranspose": lambda inputs, _: math.prod(inputs[0]) * math.prod(inputs[1][1:]),
    **dict.fromkeys(("MatMul", "MatMulNBits"), lambda inputs, result: math.prod(result) * inputs[0][-1]),
    "Gemm": lambda inputs, result: math.prod(inputs[0]) * result[1],
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
}


def count_operations(model: Path, feed: Feed) -> int:
    """Two for each multiplication. A profile of ONNX Runtime gives the shapes, and leaves out what is constant."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        options.log_severity_level = 3
        options.add_session_config_entry("session.disable_prepacking", "1")  # packed weights have no shape there
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.run(None, dict(feed))
        events = json.loads(Path(session.end_profiling()).read_text())
    total = 0
    for node in (event["args"] for event in events if event["args"].get("op_name") in _PRODUCTS):
        inputs, results = (
            [shape for typed in node[f"{side}_type_shape"] for shape in typed.values()] for side in ("input", "output")
        )
        total += 2 * _PRODUCTS[node["op_name"]](inputs, results[0])
    return total


def operations(model: Path, feed: Feed) -> int:
    """The same from a cache, since counting costs a load and a call."""
    question = repr((model, model.stat().st_mtime_ns, shapes_of(feed))).encode() + Path(__file__).read_bytes()
    answer = cache_folder() / "operations" / hashlib.sha256(question).hexdigest()
    if not answer.exists():
        answer.parent.mkdir(parents=True, exist_ok=True)
        answer.write_text(str(count_operations(model, feed)))
    return int(answer.read_text())


def traffic(model: Path, feed: Feed, results: Sequence[Array]) -> int:
    """The bytes of the weights, inputs and results. A table that is only looked up in is left out."""
    graph = onnx.load(model, load_external_data=False).graph
    read_whole = {name for node in graph.node for name in node.input[node.op_type == "Gather" :]}
    weights = sum(
        math.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize
        for each in graph.initializer
        if each.name in read_whole
    )
    return weights + sum(array.nbytes for array in (*feed.values(), *results))


def floor(arithmetic: int, nbytes: int, threads: int) -> float:
    return max(arithmetic / peak(threads), nbytes / bandwidth(threads, nbytes))
