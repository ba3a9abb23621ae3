"""SmolLM2-135M beside transformers in float32: decode, prefill, memory bandwidth and peak memory."""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import shortrt as srt
from shortrt.kernels.host import Host
from shortrt.kernels.kernel import Kernel
from shortrt.kernels.machine import Machine
from shortrt.llm.checkpoint import Checkpoint
from shortrt.llm.text import Tokenizer

from benchmarks.harness import Row, interleave

ROOT = Path(__file__).resolve().parents[2]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_UNEQUAL = "bf16 weights against eager float32, on the same threads"
MIB = 2**20

# A child's peak starts at its parent's size, so a small process stands between this one and the script.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def peak_memory(model: Checkpoint, weight_bytes: int, prompt: str, tokens: int) -> Row:
    script = [str(ROOT / "scripts/generate.py"), "--model", MODEL, "--prompt", prompt, "--tokens", str(tokens)]
    peak = int(subprocess.check_output([sys.executable, "-c", LAUNCHER, sys.executable, *script]))
    count = len(Tokenizer(model).encode(prompt))
    budget = 1.5 * weight_bytes + 4 * math.prod(model.config.cache_shape(count + tokens - 1)) + 150 * MIB
    name = f"Peak memory of generate.py, {count:,} + {tokens} tokens"
    return Row(name, peak / MIB, "1.5 × weights + cache + 150 MiB", budget / MIB, unit="MiB", target=1)


def bandwidth_probe(device: srt.Device, nbytes: int) -> Callable[[], object]:
    """One dispatch that only adds up about `nbytes`. Eight streams a thread read faster than one, or torch.sum."""
    machine, parts, streams = Machine(lanes=16, registers=32), 64, 8
    host, k, length = Host(machine), Kernel("read", machine), nbytes // (parts * streams * 64) * 16
    data, sums = k.input(given := host.tensor((streams, parts, length))).pointer, k.output((parts, 16))
    part, total = k.distribute(parts, work=length), [k.lift(0)]
    for i in k.range(0, length, 16, carry=total):
        for place in (data + ((stream * parts + part) * length + i) for stream in range(streams)):
            (place + 256).prefetch()
            total[0] += place.load()
    (sums + part * 16).store(total[0])
    host.begin("public @read", [given], k.results)
    host.end(*host.call(k))
    read, ones = srt.loads(host.text(), device), srt.full((streams, parts, length), 1, np.float32, device=device)
    return lambda: read(ones).numpy()


def run() -> Iterator[Row]:
    model, device = Checkpoint(MODEL), srt.device("local-task")
    program = srt.loads(model.source(device), device, parameters=model.parameters)
    weight_bytes = sum(path.stat().st_size for path in model.parameters)
    yield peak_memory(model, weight_bytes, "Once upon a time", 32)
    yield peak_memory(model, weight_bytes, "Once upon a time, " * 200, 32)

    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = np.random.default_rng(0).integers(0, model.config.vocabulary, 1001, dtype=np.int32)
    peer_ids = torch.tensor(ids)[None]
    cache = srt.empty(model.config.cache_shape(len(ids)), np.float32, device=device)

    def prefill(count: int) -> int:
        return int(program.prefill(ids[:count], 0, cache)[0].numpy().argmax())

    def decode(position: int, cache: srt.DeviceArray = cache) -> int:
        return int(program.decode(ids[position : position + 1], position, cache)[0].numpy().argmax())

    def peer_prefill(count: int) -> int:
        return int(peer(peer_ids[:, :count], logits_to_keep=1).logits.argmax())

    def peer_decode() -> int:
        token = int(peer(peer_ids[:, 10:11], cache=past).logits.argmax())
        past.crop(-1)
        return token

    with torch.inference_mode():
        past = peer(peer_ids[:, :10]).cache
        if (prefill(1000), decode(10)) != (peer_prefill(1000), peer_decode()):
            raise RuntimeError("shortrt and transformers choose different tokens")

        ours, theirs = interleave(partial(decode, 10), peer_decode, rounds=11, inner=8)
        yield Row("SmolLM2-135M, decode step", ours, "transformers", theirs, target=0.5, setting=_UNEQUAL)

        probe = bandwidth_probe(device, weight_bytes)
        # A step that copied its cache would take twice as long in the larger one.
        large = srt.zeros(model.config.cache_shape(model.config.context), np.float32, device=device)
        steps = partial(decode, 10), partial(decode, 1000), partial(decode, 10, large)
        early, late, roomy, read = interleave(*steps, probe, rounds=15, inner=4)
        yield Row("SmolLM2-135M, decode step at position 1,000", late, "position 10", early, target=1.5)
        yield Row("SmolLM2-135M, decode step in a full-size cache", roomy, "one of 1,001 positions", early)
        speeds = weight_bytes / early / 1e9, weight_bytes / read / 1e9
        yield Row("SmolLM2-135M, weights read while decoding", speeds[0], "memory bandwidth", speeds[1], unit="GB/s")

        for count, rounds in ((16, 9), (128, 7), (1000, 3)):
            ours, theirs = interleave(partial(prefill, count), partial(peer_prefill, count), rounds=rounds)
            yield Row(f"SmolLM2-135M, prefill of {count:,} tokens", ours, "transformers", theirs, setting=_UNEQUAL)
