"""The ways in which a user can hand a model of the zoo to shortrt. Each gives None for a model that it cannot take.

They use only shortrt's public names, so PYTHONPATH may pick any checkout. The suite compares the values itself, so
they leave out shortrt's check where they can.
"""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from trials.comparing import Array

import shortrt as srt

from benchmarks.harness import settings
from benchmarks.peers import THREADS, Contender, calling, shapes_of
from benchmarks.subjects import Subject

_RUN_SECONDS, _RUN_BYTES = 0.5, 2**28  # what a batch run is sized for, and the most that it reads and writes


def fixed(subject: Subject, device: srt.Device) -> Contender:
    return calling(srt.load(subject.model, device, shapes=shapes_of(subject.feed), check=False), **subject.feed)


def dynamic(subject: Subject, device: srt.Device) -> Contender:
    return calling(srt.load(subject.model, device, check=False), **subject.feed)


def vmfb(subject: Subject, device: srt.Device) -> Contender:
    compiled = srt.compile(subject.model, device, shapes=shapes_of(subject.feed), check=False)
    return calling(srt.load(compiled, device), **subject.feed)


def torch_compile(subject: Subject, device: srt.Device) -> Contender | None:
    if subject.is_forest:
        return None
    import torch

    torch.compiler.reset()  # or it would run a class eagerly after a few sizes of it
    torch.set_num_threads(1 if device.uri == "local-sync" else THREADS)  # for what it leaves to PyTorch
    options = {"device": device, "check": False}
    compiled = torch.no_grad()(torch.compile(subject.network(), backend="shortrt", dynamic=False, options=options))
    tensors = [torch.from_numpy(array) for array in subject.feed.values()]
    return Contender.of(lambda: [result.numpy() for result in compiled(*tensors)])


def jax_function(subject: Subject, device: srt.Device) -> Contender | None:
    import jax
    from architectures.networks.in_jax import FUNCTIONS, translated

    if subject.architecture.name not in FUNCTIONS:
        return None
    function = jax.jit(translated(subject.architecture.name, subject.network()))
    arrays = tuple(x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in subject.feed.values())
    return calling(srt.load(function, device, example=arrays, check=False), *arrays)


def batch(subject: Subject, device: srt.Device) -> Contender | None:
    """Its time is what one more batch adds to a run, with reading and writing it, and without the run's start."""
    if any(each.axes[0] != "batch" for each in subject.architecture.inputs):
        return None
    rows, alone = len(next(iter(subject.feed.values()))), fixed(subject, device)
    results, call_seconds = alone.results(), min(alone.turn())
    if any(len(result) != rows for result in results):
        return None

    def run(batches: int) -> tuple[float, list[Array]]:
        """Its seconds, and the results of its last batch."""
        inputs = {name: np.concatenate([array] * batches) for name, array in subject.feed.items()}
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            written = srt.batch(subject.model, inputs, Path(folder), batch_size=rows, device=device, progress=False)
            return time.perf_counter() - start, [np.array(each[-rows:]) for each in written.values()]

    most = min(_RUN_BYTES // sum(array.nbytes for array in (*subject.feed.values(), *results)), 2000)
    more = 1 if settings.once else max(min(math.ceil(_RUN_SECONDS / call_seconds), most), 4)
    return Contender(lambda: run(2)[1], lambda: [(run(1 + more)[0] - run(1)[0]) / more])


INTERFACES: dict[str, Callable[[Subject, srt.Device], Contender | None]] = {
    "fixed": fixed,
    "dynamic": dynamic,
    "vmfb": vmfb,
    "torch.compile": torch_compile,
    "jax": jax_function,
    "batch": batch,
}
