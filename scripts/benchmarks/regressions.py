"""Calls of the zoo and of the 8-bit models, in turns with the checkout that `--baseline` names.

Each side has a process of its own, skips the check, and keeps its compiled programs for the next run.
"""

import statistics
from collections.abc import Iterator

import platformdirs
from architectures.catalogue import ARCHITECTURES

from benchmarks.checkouts import HERE, Work, empty_folder, loaded
from benchmarks.harness import Row, settings, take_turns
from benchmarks.quantizing import EIGHT_BITS, quantized
from benchmarks.subjects import subject

QUANTIZED = "quantized"  # as a name for --model


def _works() -> Iterator[tuple[str, Work]]:
    for name in settings.models or [*ARCHITECTURES, QUANTIZED]:
        if name == QUANTIZED:
            for label, maker in EIGHT_BITS.items():
                with empty_folder() as folder:
                    model, feed, _ = quantized(maker, folder)
                    yield label, Work(model, feed, True)
            continue
        _, _, model, feed = subject(name, settings.sizes[0])
        for axes in ("fixed", "dynamic"):
            yield f"{name}, {axes}", Work(model, feed, axes == "fixed")


def run() -> Iterator[Row]:
    if not settings.baseline:
        print("This suite needs --baseline.")
        return
    caches, scores = platformdirs.user_cache_path("shortrt-regressions"), []
    for name, work in _works():
        with (
            loaded(work, HERE, caches / "here", check=False) as here,
            loaded(work, settings.baseline, caches / "baseline", check=False) as baseline,
        ):
            ours, theirs = take_turns(here.turn, baseline.turn, rounds=7)
        yield (row := Row(name, ours, "the baseline", theirs, target=1))
        scores.append(row.score)
    yield Row(f"{len(scores)} models, geometric mean", statistics.geometric_mean(scores), unit="×", target=1)
