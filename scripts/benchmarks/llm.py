"""Language models beside each `--llama-bench`, on the same GGUF files and threads. `--model 135M-Q4_0` picks one."""

import itertools
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import shortrt as srt

from benchmarks.harness import Row, interleave, peak_mib, settings, take_turns
from benchmarks.limits import bandwidth_probe
from benchmarks.llama_cpp_peer import SMOL, Peer, share_read
from benchmarks.peers import THREADS

FILES = [f"{name}-{kind}" for name in ("135M", "1B", "MoE") for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")]
ADDED, MIB = 64, 2**20
TEXT = " ".join(Path(os.__file__).with_name("LICENSE.txt").read_text().split())  # which every installation has
_SETTING = f"{THREADS} threads each"


class Ours:
    def __init__(self, path: Path, is_bf16: bool) -> None:
        self.device = srt.device(workers=THREADS)
        self.model = srt.LanguageModel(path, self.device, precision="bf16" if is_bf16 else None)
        self._ids, self._firsts = self.model.tokenize(TEXT) * 2, itertools.count(100)

    def prompt(self, length: int) -> list[int]:
        """Its first token is new, so nothing of it is in the cache."""
        return [next(self._firsts), *self._ids[1:length]]

    def seconds(self, prompt: int, added: int) -> list[float]:
        """For the same work as `llama-bench`, through `generate`."""
        times = []
        for _ in range(1 if prompt > 1000 else 2):
            start = time.perf_counter()
            count = len(self.model.generate(self.prompt(prompt or 1), max_tokens=added or 1).token_ids)
            times.append((time.perf_counter() - start) * (added or 1) / count)
        return times


def race(ours: Ours, peers: Sequence[Peer], path: Path, prompt: int, added: int) -> list[float]:
    """Our time, and each peer's with flash attention on or off, whichever was faster in a first, short run."""
    turns: list[Callable[[], list[float]]] = [partial(ours.seconds, prompt, added)]
    for peer in peers:
        flash = min((0, 1), key=lambda each: min(peer.seconds(path, min(prompt, 1024), added // 4, each)))
        turns.append(partial(peer.seconds, path, prompt, added, flash))
    return take_turns(*turns, rounds=1 if prompt > 1000 else 3)


def prefill(name: str, ours: Ours, peers: Sequence[Peer], path: Path, length: int) -> Iterator[Row]:
    mine, *others = race(ours, peers, path, length, 0)
    for peer, seconds in zip(peers, others, strict=True):
        target = None if peer.is_fork else 0.6 if "BF16" in name else 0.35
        yield Row(f"{name}, prefill of {length}", mine, peer.name, seconds, target=target, setting=_SETTING)


def decoding(name: str, ours: Ours, peers: Sequence[Peer], path: Path) -> Iterator[Row]:
    mine, *others = (seconds / ADDED for seconds in race(ours, peers, path, 0, ADDED))
    size = path.stat().st_size
    (floor,) = interleave(bandwidth_probe(ours.device, size), rounds=5, inner=2)
    for peer, seconds in zip(peers, others, strict=True):
        target, least = 0.7 if peer.is_fork else 0.5, floor * share_read(name.partition("-")[0])
        yield Row(f"{name}, decoding", mine, peer.name, seconds, target=target, setting=_SETTING, floor=least)


def threads(name: str, ours: Ours) -> Iterator[Row]:
    def prompts() -> list[list[int]]:
        return [ours.prompt(16) for _ in range(4)]

    with ThreadPoolExecutor(4) as pool:
        apart, together = interleave(
            lambda: list(pool.map(partial(ours.model.generate, max_tokens=32), prompts())),
            lambda: ours.model.generate_batch(prompts(), max_tokens=32),
            rounds=3,
        )
    yield Row(f"{name}, four threads", apart, "one generate_batch", together, target=1.2)


def perplexity(name: str, ours: Ours, peer: Peer, path: Path) -> Iterator[Row]:
    losses = []
    for ids in np.reshape(ours.model.tokenize(TEXT)[:2048], (4, 512)):
        scores = ours.model.logits(ids)[256:-1].astype(np.float64)
        losses += list(np.log(np.exp(scores).sum(1)) - scores[np.arange(len(scores)), ids[257:]])
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(TEXT)
        theirs = peer.perplexity(path, text, chunks=4)
    yield Row(f"{name}, perplexity", math.exp(statistics.fmean(losses)), peer.name, theirs, unit="", target=1.01)


def from_the_command(name: str, path: Path) -> Iterator[Row]:
    command = [sys.executable, "-m", "shortrt", "generate", "--model", str(path), "--prompt"]
    (seconds,) = interleave(lambda: subprocess.check_output([*command, "Once upon a time", "--tokens=1"]), rounds=3)
    yield Row(f"{name}, from the command to the first token", seconds, target=1.5)
    peak, budget = peak_mib([*command, "Once upon a time, " * 50, "--tokens=8"]), path.stat().st_size / MIB + 200
    yield Row(f"{name}, peak memory with its cache", peak, "file + 200 MiB", budget, unit="MiB", target=1)


def first_load(quantize: str | None) -> Row:
    def load() -> None:
        with tempfile.TemporaryDirectory() as cache:
            code = f"import shortrt; shortrt.LanguageModel({SMOL!r}, quantize={quantize!r})"
            subprocess.run([sys.executable, "-c", code], env=os.environ | {"SHORTRT_CACHE": cache}, check=True)

    return Row(f"First load of SmolLM2 as {quantize or 'it is'}", interleave(load, rounds=3)[0], target=4)


def measure(name: str, peers: Sequence[Peer]) -> Iterator[Row]:
    ours = Ours(path := peers[0].model_file(*name.split("-")), is_bf16="BF16" in name)
    parts = {
        "short": partial(prefill, name, ours, peers, path, 256),
        "long": partial(prefill, name, ours, peers, path, 4000),
        "decoding": partial(decoding, name, ours, peers, path),
        "threads": partial(threads, name, ours),
        "command": partial(from_the_command, name, path),
    }
    if name.startswith("135M"):
        parts["perplexity"] = partial(perplexity, name, ours, peers[0], path)
    ours.seconds(256, 0)
    for part, rows in parts.items():
        yield from rows() if re.search(settings.pattern, part) else ()


def run() -> Iterator[Row]:
    if not (paths := settings.llama_benches or [Path(found) for found in [shutil.which("llama-bench")] if found]):
        raise ImportError("llama-bench is not on the PATH; name one with --llama-bench")
    for name in settings.models or FILES:
        yield from measure(name, list(map(Peer, paths)))
    yield from map(first_load, (None, "q8_0")) if re.search(settings.pattern, "load") else ()
