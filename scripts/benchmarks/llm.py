"""Language models beside llama.cpp, on the same GGUF files and threads. `--model 135M-Q4_0` picks one."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shortrt as srt
from shortrt.dtypes import Array
from shortrt.llm.model import SLOTS, text_of

from benchmarks.harness import Row, interleave, peak_mib, settings
from benchmarks.limits import bandwidth_probe
from benchmarks.llama_cpp_peer import Peer, model_file
from benchmarks.peers import THREADS

FILES = [f"{name}-{kind}" for name in ("135M", "1B") for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")]
PAST, MIB = 256, 2**20


def perplexity(scores: Array, ids: list[int]) -> float:
    shifted = scores[:-1].astype(np.float64) - scores[:-1].max(1, keepdims=True)
    return math.exp(np.mean(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(shifted)), ids[1:]]))


def race(
    name: str, ours: Callable[[], object], peer: Peer, theirs: Callable[..., object], target: float, inner: int
) -> Row:
    def rest() -> None:  # the threads of each side spin for a while after a run
        time.sleep(0.03 / inner)

    calls: list[Any] = [
        call for run in (ours, *(partial(theirs, each) for each in peer.contexts)) for call in (run, rest)
    ]
    mine, *others = interleave(*calls, rounds=7 if inner > 1 else 3, inner=inner)[::2]
    return Row(name, mine, "llama.cpp", min(others), target=target, setting=f"{THREADS} threads each")


def from_the_command(name: str, path: Path, cache_bytes: int) -> Iterator[Row]:
    command = [sys.executable, "-m", "shortrt", "generate", "--model", str(path), "--prompt"]
    (seconds,) = interleave(lambda: subprocess.check_output([*command, "Once upon a time", "--tokens=1"]), rounds=3)
    yield Row(f"{name}, from the command to the first token", seconds, target=1.5)
    peak = peak_mib([*command, "Once upon a time, " * 50, "--tokens=8"])
    budget = (path.stat().st_size + cache_bytes) / MIB + 200
    yield Row(f"{name}, peak memory", peak, "file + cache + 200 MiB", budget, unit="MiB", target=1)


def measure(name: str) -> Iterator[Row]:
    path, device = model_file(*name.split("-")), srt.device(workers=THREADS)
    model, peer = srt.LanguageModel(path, device), Peer(path, 1)
    # Python's licence is a text that every installation has.
    text = text_of(model).encode(" ".join(Path(os.__file__).with_name("LICENSE.txt").read_text().split()))
    ids = text[: PAST + 1]
    with model._cache(1) as cache:

        def prefill() -> None:
            *_, rows = cache.hidden(0, ids[:PAST], reuse=False)
            model._program.scores(rows[-1:]).numpy()

        yield race(f"{name}, prefill of {PAST}", prefill, peer, lambda c: peer.scores(c, {0: ids[:PAST]}, 0), 0.65, 1)
        step = partial(cache.scores, {0: ids})
        yield race(f"{name}, decoding at {PAST}", step, peer, lambda c: peer.scores(c, {0: ids}, PAST), 0.85, 4)
        size = path.stat().st_size
        speeds = [
            size / seconds / 1e9 for seconds in interleave(step, bandwidth_probe(device, size), rounds=5, inner=2)
        ]
        yield Row(f"{name}, weights read while decoding", speeds[0], "memory bandwidth", speeds[1], unit="GB/s")
    if name.startswith("135M"):
        parts = [text[start : start + 512] for start in range(0, 2048, 512)]
        runs = model.logits, lambda part: peer.scores(peer.contexts[0], {0: part}, 0, every=True)
        ours, theirs = (math.prod(perplexity(run(part), part) for part in parts) ** (1 / len(parts)) for run in runs)
        yield Row(f"{name}, perplexity", ours, "llama.cpp", theirs, unit="", target=1.01)
    peer.close()

    peer, sequences = Peer(path, SLOTS), {slot: text[slot : slot + 33] for slot in range(SLOTS)}
    for context in peer.contexts:
        peer.scores(context, dict(sequences), 0)
    with model._cache(SLOTS) as cache:
        step = partial(cache.scores, sequences)
        yield race(f"{name}, {SLOTS} sequences at 32", step, peer, lambda c: peer.scores(c, dict(sequences), 32), 1, 2)
    peer.close()
    yield from from_the_command(name, path, math.prod(model._model.cache_shape(2 * PAST)) * model._dtype.itemsize)


def run() -> Iterator[Row]:
    for name in settings.models or FILES:
        yield from measure(name)
