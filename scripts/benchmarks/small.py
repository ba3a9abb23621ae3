"""Models whose calls take microseconds, NumPy in to NumPy out, on the default device."""

from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.peers import THREADS
from benchmarks.subjects import subject
from benchmarks.zoo import measure

# A policy and two forests on one row, and one chunk of speech.
_MODELS = {"policy": "tiny", "random_forest": "tiny", "boosted_trees": "tiny", "voice_activity": "usual"}


def run() -> Iterator[Row]:
    for name, size in _MODELS.items():
        yield from (row for _, row in measure(subject(name, size), THREADS, ("fixed", "dynamic")))
