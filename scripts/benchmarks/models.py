"""Real ONNX models beside ONNX Runtime and IREE's own benchmark tool, NumPy in to NumPy out, on the same threads.

The first run compiles and tunes, which takes minutes.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from export_resnet import exported
from huggingface_hub import hf_hub_download

import shortrt as srt

from benchmarks.harness import Row, interleave, peak_mib
from benchmarks.peers import ONNX_RUNTIME, THREADS, session

PEER = ONNX_RUNTIME
Feed = dict[str, Any]


def tokens(batch: int) -> Feed:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def load(path: Path, feed: Feed, tune: bool = False) -> srt.Program:
    shapes = {name: array.shape for name, array in feed.items()}
    return srt.load(path, srt.device(workers=THREADS), shapes=shapes, tune=tune and feed)


def against_peer(
    name: str,
    path: Path,
    feed: Feed,
    builds: dict[str, tuple[srt.Program, float | None]],
    inner: int,
) -> Iterator[Row]:
    """A row for each of `builds`, which maps a label to a program and its target."""
    peer = session(path)
    expected = peer.run(None, feed)[0]
    for program, _ in builds.values():
        np.testing.assert_allclose(program(**feed).numpy(), expected, rtol=0, atol=1e-4)
    *ours, theirs, _ = interleave(
        *(lambda program=program: program(**feed).numpy() for program, _ in builds.values()),
        lambda: peer.run(None, feed),
        lambda: time.sleep(0.1 / inner),  # the peer's threads spin for a while after a run, and would slow the next
        rounds=11,
        inner=inner,
    )
    for (label, (_, target)), seconds in zip(builds.items(), ours, strict=True):
        yield Row(f"{name}, {label}", seconds, PEER, theirs, target=target, setting=f"float32, {THREADS} threads each")


def against_tool(name: str, path: Path, feed: Feed) -> Row:
    """The same .vmfb under iree-benchmark-module, which starts afresh for each of its turns."""
    vmfb = srt.compile(path, shapes={key: array.shape for key, array in feed.items()})
    program, calls = srt.load(vmfb, srt.device(workers=THREADS)), 15
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("iree-benchmark-module")), f"--module={vmfb}", "--function=main"]
        command += ["--device=local-task", f"--task_topology_group_count={THREADS}", "--benchmark_format=json"]
        command += [f"--benchmark_min_time={calls}x", "--benchmark_min_warmup_time=0.1"]
        for key, array in feed.items():
            np.save(Path(folder, key), array)
            command.append(f"--input=@{Path(folder, key)}.npy")
        for _ in range(9):
            ours += interleave(lambda: program(**feed).numpy(), rounds=1, inner=calls)
            (report,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["benchmarks"]
            theirs.append(report["real_time"] * {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}[report["time_unit"]])
    return Row(name, statistics.median(ours), "iree-benchmark-module", statistics.median(theirs), target=1.03)


def memory(name: str, path: Path, feed: Feed) -> Row:
    """The peak of a process that loads the model, from a warm cache, and calls it once."""
    ours = "import shortrt; shortrt.load(path, shapes={key: x.shape for key, x in feed.items()})(**feed).numpy()"
    theirs = "import onnxruntime; onnxruntime.InferenceSession(path).run(None, feed)"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "feed.npz"), **feed)
        start = "import sys, numpy; path, feed = sys.argv[1], dict(numpy.load(sys.argv[2])); "
        peaks = [peak_mib([sys.executable, "-c", start + code, str(path), str(inputs)]) for code in (ours, theirs)]
    return Row(f"{name}, peak memory", peaks[0], PEER, peaks[1], unit="MiB", target=1.0)


def run() -> Iterator[Row]:
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    for name, path, feed, inner, targets in (
        ("MiniLM 1×128", minilm, tokens(1), 8, (1.25, 1.0)),
        ("MiniLM 8×128", minilm, tokens(8), 2, (1.25, 1.0)),
        ("ResNet-18 1×3×224×224", exported(), image, 8, (1.5, 1.2)),
    ):
        builds: dict[str, tuple[srt.Program, float | None]] = {
            "default": (load(path, feed), targets[0]),
            "tuned": (load(path, feed, tune=True), targets[1]),
        }
        if name == "MiniLM 1×128":
            builds["dynamic shapes"] = srt.load(path, srt.device(workers=THREADS)), 2.3
        yield from against_peer(name, path, feed, builds, inner)
        yield memory(name, path, feed)

    feed = tokens(1)
    yield against_tool("MiniLM 1×128, the same .vmfb", minilm, feed)
    ours, theirs = interleave(lambda: load(minilm, feed), lambda: session(minilm), rounds=7)
    yield Row("MiniLM, second load", ours, f"{PEER} session", theirs, target=1.0)
