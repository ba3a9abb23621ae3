"""A batch run of MiniLM beside a bare loop over one resident batch, and its peak memory at ten times the rows.

The run is timed whole: hashing, loading, reading, writing and syncing. The loop has its program loaded already.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import shortrt as srt

from benchmarks.harness import Row

ROWS, TOKENS, BATCH, ROUNDS = 2240, 32, 32, 3

# The peak that getrusage() gives a child starts from its parent's.
MEASURED = """
import sys, shortrt.cli
status = shortrt.cli.main(sys.argv[1:])
print(open("/proc/self/status").read())
sys.exit(status)
"""


def dataset(path: Path, rows: int) -> Path:
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, TOKENS))
    np.savez(path, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    return path


def rate(model: Path, folder: Path) -> Row:
    rows = dataset(folder / "rate.npz", ROWS)
    first = {name: srt.asarray(array[:BATCH]) for name, array in np.load(rows).items()}
    program = srt.load(model, shapes={name: array.shape for name, array in first.items()})
    expected = program(**first).numpy()

    def loop(batches: int) -> float:
        started = time.perf_counter()
        for _ in range(batches):
            program(**first).wait()
        return time.perf_counter() - started

    # A turn takes seconds, so half of the loop comes before the run and half after, to cancel any drift.
    ours, bare = [], []
    for turn in range(ROUNDS):
        before, started = loop(ROWS // BATCH // 2), time.perf_counter()
        (result,) = srt.batch(model, rows, folder / f"rate{turn}", batch_size=BATCH, progress=False).values()
        ours.append(time.perf_counter() - started)
        bare.append(before + loop(ROWS // BATCH // 2))
        np.testing.assert_array_equal(result[:BATCH], expected)
    name = f"MiniLM, {ROWS:,} rows of {TOKENS} tokens in batches of {BATCH}, a row"
    return Row(name, statistics.median(ours) / ROWS, "bare loop", statistics.median(bare) / ROWS, target=1 / 0.95)


def peak_mebibytes(model: Path, folder: Path, rows: int) -> float:
    words = ["batch", model, f"--input=@{dataset(folder / f'{rows}.npz', rows)}", f"--batch-size={BATCH}"]
    command = [sys.executable, "-c", MEASURED, *map(str, words), f"--out={folder / str(rows)}"]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def run() -> Iterator[Row]:
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        yield rate(model, Path(folder))
        if sys.platform == "linux":
            few, many = (peak_mebibytes(model, Path(folder), rows) for rows in (ROWS // 10, ROWS))
            yield Row(f"MiniLM, peak memory at {ROWS:,} rows", many, f"at {ROWS // 10} rows", few, "MiB", target=1.1)
