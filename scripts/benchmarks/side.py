"""One side of a comparison, in a process of its own: `python -m benchmarks.side ENGINE MODEL FEED.npz [OPTION ...]`.

It loads the model, calls it once and prints the seconds of the load. With `--serve` it then answers each line of its
input with a line of JSON. It uses only shortrt's public names, so PYTHONPATH may pick any checkout.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.turns import turn, wait_until_idle

_TURN = 0.1  # seconds


def _shortrt(options: argparse.Namespace, feed: dict[str, Any]) -> Callable[[], object]:
    import shortrt as srt

    shapes = {name: array.shape for name, array in feed.items()} if options.fixed else None
    program = srt.load(options.model, srt.device(workers=options.threads), shapes=shapes, check=not options.unchecked)

    def call() -> object:
        results = program(**feed)
        return [each.numpy() for each in results] if isinstance(results, tuple) else results.numpy()

    return call


def _onnx_runtime(options: argparse.Namespace, feed: dict[str, Any]) -> Callable[[], object]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session = onnxruntime.InferenceSession(options.model, settings, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def _page_faults(call: Callable[[], object]) -> float:
    """Those of a typical call, once the first few have warmed it."""
    counts = []
    for _ in range(7):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call()
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median(counts[2:])


def main() -> None:
    engines = {"shortrt": _shortrt, "onnxruntime": _onnx_runtime}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("model")
    parser.add_argument("feed")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--fixed", action="store_true", help="fix the axes at the feed's sizes")
    parser.add_argument("--unchecked", action="store_true")
    parser.add_argument("--serve", action="store_true", help="answer `turn` and `faults`")
    options = parser.parse_args()

    feed, start = dict(np.load(options.feed)), time.perf_counter()
    call = engines[options.engine](options, feed)
    seconds = time.perf_counter() - start
    call()
    wait_until_idle()
    print(json.dumps(seconds), flush=True)
    for line in sys.stdin if options.serve else ():
        answer = _page_faults(call) if line.strip() == "faults" else turn(call, _TURN)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
