"""Run mixed operations on shared arrays from several threads, then load and close a program many times.

With the extra `onnx` it also calls a stacked LSTM from all threads. Last, it starts processes that exit just after they
have caught a failure of the device. Every value is checked against NumPy or ONNX Runtime. The exit status is 1 for a
wrong one, for a process that does not exit cleanly, or for 10 MiB of growth after warm-up.
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

import shortrt as srt

from benchmarks.harness import resident_mib

PROGRAMS = Path(__file__).resolve().parent.parent / "programs"
MOST_GROWTH = 10  # MiB
WARM_UP = 0.1  # of the work
ROWS = 24
FAILING = '''
import sys, shortrt as srt
source = """func.func @repeat(%x: tensor<f32>, %n: index) -> tensor<?xf32> {
  %empty = tensor.empty(%n) : tensor<?xf32>
  %y = linalg.broadcast ins(%x : tensor<f32>) outs(%empty : tensor<?xf32>) dimensions = [0]
  return %y : tensor<?xf32>
}"""
repeat = srt.loads(source, sys.argv[1])
queued = [repeat(1.0, 1 << 16) for _ in range(int(sys.argv[2]) % 8)]
try:
    repeat(1.0, 1 << 44)[:1].numpy()
except srt.DeviceError:
    print("caught")
'''


class Shared:
    """What all threads use: three programs, and one cache of which each thread owns a slot."""

    def __init__(self, device: srt.Device, threads: int) -> None:
        self.add, self.update, self.counter = (
            srt.load(PROGRAMS / f"{name}.mlir", device) for name in ("add", "cache_update", "counter")
        )
        self.cache = srt.zeros((threads, ROWS, 4), np.float32, device=device)
        self.triple = srt.record(lambda x: self.add(self.add(x, x), x), self.cache[0, :8, 0])


class Worker:
    """One thread's slot, and what NumPy says it holds."""

    def __init__(self, shared: Shared, number: int) -> None:
        self.shared, self.random = shared, np.random.default_rng(number)
        self.slot, self.model = shared.cache[number], np.zeros((ROWS, 4), np.float32)
        self.steps = 0

    def run(self, operations: int) -> None:
        for action in self.random.integers(9, size=operations, dtype=np.uint8):
            self._operate(int(action))
        assert_array_equal(self.slot.numpy(), self.model)

    def _eight(self) -> tuple[srt.DeviceArray, Any]:
        """Eight elements: a run, a column or a reversed column."""
        kind, start = self.random.integers(3), int(self.random.integers(8, ROWS - 8))
        if kind == 0:
            return self.slot[start : start + 2].reshape(8), self.model[start : start + 2].reshape(8)
        key = np.s_[start : start + 8, start % 4] if kind == 1 else np.s_[start : start - 8 : -1, start % 4]
        return self.slot[key], self.model[key]

    def _operate(self, action: int) -> None:
        shared, (x, a), (y, b) = self.shared, self._eight(), self._eight()
        values = self.random.integers(100, size=8).astype(np.float32)
        if action == 0:
            x[...], a[...] = shared.add(y, values), b + values
        elif action == 1:
            assert_array_equal(shared.add(x, y).numpy(), a + b)
        elif action == 2:
            position = int(values[0]) % ROWS
            shared.update(self.slot, y[:4], position)
            self.model[position] = b[:4].copy()
        elif action == 3:
            x.fill(values[0])
            a.fill(values[0])
        elif action == 4:
            x[...], a[...] = y, b.copy()
        elif action == 5:
            x[...] = a[...] = values
        elif action == 6:
            assert_array_equal(x.numpy(), a)
        elif action == 7:
            assert_array_equal(shared.triple(x).numpy(), 3 * a)
        else:
            shared.counter.step(1)
            self.steps += 1


def mixed(device: srt.Device, threads: int, operations: int) -> float:
    """Gives the growth after warm-up."""
    shared = Shared(device, threads)
    workers = [Worker(shared, number) for number in range(threads)]
    sizes = []
    with ThreadPoolExecutor(threads) as pool:
        for share in (WARM_UP, 1 - WARM_UP):
            list(pool.map(Worker.run, workers, [round(share * operations / threads)] * threads))
            sizes.append(resident_mib())
    assert_array_equal(shared.counter.step(0).numpy(), sum(worker.steps for worker in workers))
    return sizes[1] - sizes[0]


def load_and_close(device: srt.Device, rounds: int) -> float:
    shapes = {"w1": (16, 32), "b1": (32,), "w2": (32, 4), "b2": (4,)}
    vmfb, before = srt.compile(PROGRAMS / "mlp.mlir", device), resident_mib()
    for number in range(rounds):
        if number == int(WARM_UP * rounds):
            before = resident_mib()
        weights = {name: np.full(shape, value := number % 7, np.float32) for name, shape in shapes.items()}
        with srt.load(vmfb, device, parameters=weights) as program:
            result = program(np.ones((2, 16), np.float32))
        assert_array_equal(result.numpy(), 32 * 17 * value * value + value)
    return resident_mib() - before


def stacked_lstm(device: srt.Device, threads: int, calls: int) -> None:
    import onnx
    import onnxruntime

    random, layers = np.random.default_rng(0), range(3)
    nodes = " ".join(f"y{n} = LSTM<hidden_size = 8>(x{n}, w{n}, r{n}) x{n + 1} = Squeeze(y{n}, one)" for n in layers)
    graph = f"g (float[6, 2, 8] x0) => (float[6, 2, 8] x3) <int64[1] one = {{1}}> {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    for name in (f"{kind}{n}" for kind in "wr" for n in layers):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal((1, 32, 8), "f4"), name))
    source = model.SerializeToString()
    program, peer = srt.loads(source, device), onnxruntime.InferenceSession(source)

    def call(seed: int) -> None:
        x = np.random.default_rng(seed).standard_normal((6, 2, 8), np.float32)
        np.testing.assert_allclose(program(x).numpy(), peer.run(None, {"x0": x})[0], rtol=0, atol=1e-4)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(call, range(calls)))


def exit_after_failures(device: srt.Device, rounds: int) -> None:
    for number in range(rounds):
        command = [sys.executable, "-c", FAILING, device.uri, str(number)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if (done.returncode, done.stdout) != (0, "caught\n"):
            sys.exit(f"A process ended with status {done.returncode} after a failure: {done.stdout}{done.stderr}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--threads", type=int, default=8, metavar="N")
    parser.add_argument("--operations", type=int, default=1_000_000, metavar="N")
    parser.add_argument("--loads", type=int, default=1000, metavar="N")
    options = parser.parse_args()
    device, started = srt.device(options.device), time.monotonic()
    growths = {
        f"{options.operations:,} operations on {options.threads} threads": mixed(
            device, options.threads, options.operations
        ),
        f"{options.loads:,} loads and closes": load_and_close(device, options.loads),
    }
    for name, growth in growths.items():
        print(f"{device}: {name}: no wrong value, {growth:.1f} MiB of growth")
    if find_spec("onnxscript"):
        stacked_lstm(device, options.threads, 4 * options.loads)
        print(f"{device}: {4 * options.loads:,} calls of a stacked LSTM: no wrong value")
    exit_after_failures(device, rounds := -(-options.loads // 10))
    print(f"{device}: {rounds:,} exits after a failure: all clean")
    print(f"{time.monotonic() - started:.0f} s")
    return int(max(growths.values()) >= MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
