"""The command line's start-up and memory, and the cost of looking at a program or a large array."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import shortrt as srt
from shortrt.formats.mapping import map_file
from shortrt.formats.vmfb.module import read_info

from benchmarks.harness import Row, interleave

ADD = Path(__file__).resolve().parents[2] / "programs" / "add.mlir"
GIB = 1 << 30
FIRST = """
func.func @first(%x: tensor<?x?xf32>) -> tensor<1x4xf32> {
  %0 = tensor.extract_slice %x[0, 0] [1, 4] [1, 1] : tensor<?x?xf32> to tensor<1x4xf32>
  %1 = arith.negf %0 : tensor<1x4xf32>
  return %1 : tensor<1x4xf32>
}
"""


def command(*words: object) -> list[str]:
    return [sys.executable, "-m", "shortrt", *map(str, words)]


def quietly(words: list[str]) -> None:
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def peak_memory(*words: object) -> int:
    """A command's largest resident size, mapped files included. Its own parent is small, since a child inherits."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command(*words)]))
    return peak * (1 if sys.platform == "darwin" else 1024)


def start_up() -> Iterator[Row]:
    module, inputs = srt.compile(ADD), ("--input=8xf32=1", "--input=8xf32=2")
    contenders = command("run", ADD, *inputs), command("run", module, *inputs), command("--help")
    source, compiled, help_ = interleave(*(partial(quietly, words) for words in contenders), rounds=21)
    yield Row("shortrt run, a cached source", source, "its .vmfb", compiled, target=1.10)
    yield Row("shortrt --help", help_)


def large_files(folder: Path) -> Iterator[Row]:
    (program := folder / "first.mlir").write_text(FIRST)
    module, small, large = srt.compile(program), folder / "small.npy", folder / "large.npy"
    np.save(small, np.ones((4, 4), np.float32))
    np.save(large, np.broadcast_to(np.float32(1), (GIB // 4 // 16384, 16384)))
    run_small, run_large = (peak_memory("run", module, f"--input=@{path}") for path in (small, large))
    # The target allows one copy, and a hundredth for what varies from run to run.
    copies = (run_large - run_small - os.path.getsize(large)) / GIB
    yield Row("shortrt run, memory beyond the mapping of a 1 GiB .npy", copies, unit="GiB", target=1.01)
    growth = peak_memory("inspect", large) - peak_memory("inspect", small)
    yield Row("shortrt inspect, memory for 1 GiB beyond that for 64 bytes", growth / 2**20, unit="MiB", target=32)


def looking(folder: Path) -> Iterator[Row]:
    count = 25_000_000
    data = np.arange(count, dtype=np.float32).tobytes().hex()
    (program := folder / "weights.mlir").write_text(
        f"func.func @weights() -> tensor<{count}xf32> {{\n"
        f'  %0 = arith.constant dense<"0x{data}"> : tensor<{count}xf32>\n'
        f"  return %0 : tensor<{count}xf32>\n}}"
    )
    contents = map_file(srt.compile(program))
    yield Row("Checking a 100 MB .vmfb", interleave(lambda: read_info(contents, "weights"))[0], target=1e-3)
    for device in srt.devices():
        if device.uri != "local-sync":
            large, small = (srt.zeros((n, n), np.float32, device=device) for n in (16384, 64))
            ours, theirs = interleave(partial(repr, large), partial(repr, small))
            yield Row(f"repr of 1 GiB on {device.uri}", ours, "of 16 KiB", theirs, target=2)


def run() -> Iterator[Row]:
    yield from start_up()
    with tempfile.TemporaryDirectory() as folder:
        yield from large_files(Path(folder))
        yield from looking(Path(folder))
