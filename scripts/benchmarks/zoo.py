"""The zoo in float32, beside the faster of ONNX Runtime and OpenVINO: each model, size, interface and thread count.

The first run exports the models, which takes a quarter of an hour.
"""

import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from architectures.catalogue import ARCHITECTURES
from trials.comparing import Array
from trials.reference import reference_session

from benchmarks import floors
from benchmarks.harness import Row, settings
from benchmarks.interfaces import INTERFACES, fixed
from benchmarks.limits import bandwidth, peak
from benchmarks.peers import (
    ONNX_RUNTIME,
    OPENVINO,
    THREADS,
    Contender,
    device,
    disagreement,
    onnx_runtime,
    openvino,
    race,
    setting,
)
from benchmarks.subjects import Subject, subject

_MEAN, _WORST = 0.75, 1.0
# At the usual and the large size.
_TARGETS = {"mobilenet": 0.75, "decoder_step": 0.9}
_TARGETS |= dict.fromkeys(("recommender", "video_3d", "yolo", "local_attention"), 0.85)
_COMPILED = 1.2  # a call through torch.compile, against one through `load`


class Field(NamedTuple):
    """What a model is measured against."""

    peers: dict[str, Contender]
    wanted: Sequence[Array]
    floor: float
    setting: str


def field_for(model: Subject, threads: int, is_fixed: bool) -> Field:
    arguments = model.model, model.feed, threads, is_fixed
    peers, notes = {ONNX_RUNTIME: onnx_runtime(*arguments)}, [setting(threads=threads)]
    wanted = peers[ONNX_RUNTIME].results()
    try:
        if not model.is_forest:
            theirs = (peer := openvino(*arguments)).results()
            peers[OPENVINO] = peer
            notes += ["the peers' values differ"] * bool(disagreement(theirs, wanted))
    except RuntimeError:
        notes.append(f"{OPENVINO} cannot run it")
    work = floors.operations(model.model, model.feed), floors.traffic(model.model, model.feed, wanted)
    return Field(peers, wanted, floors.floor(*work, threads), "; ".join(notes))


def _mistake(model: Subject, results: Sequence[Array], field: Field) -> str | None:
    """ONNX Runtime's threads lose updates where a scatter's indices repeat, so a single one has the last word."""
    if not disagreement(results, field.wanted):
        return None
    return disagreement(results, reference_session(str(model.model)).run(None, model.feed))


def measure(model: Subject, threads: int, interfaces: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """The rows of one model, each with the name of the group that it is summed up in."""
    name = model.architecture.name
    target = _WORST if model.size == "tiny" else _TARGETS.get(name, _WORST)
    fields = functools.lru_cache(1)(functools.partial(field_for, model, threads))
    for interface in sorted(interfaces, key="dynamic".__eq__):  # so that the peers are loaded at most twice
        group = f"{model.size}, {interface}, {'one thread' if threads == 1 else 'all threads'}"
        try:
            if (ours := INTERFACES[interface](model, device(threads))) is None:
                continue
            results = ours.results()
        except Exception as error:  # PyTorch wraps shortrt's errors in its own
            reason = str(error).strip().partition("\n")[0]
            yield group, Row(f"{name}, {group}", math.nan, target=target, setting=f"refused: {reason}")
            continue
        field = fields(interface != "dynamic")
        if why := _mistake(model, results, field):
            yield group, Row(f"{name}, {group}", math.nan, target=target, setting=f"wrong: {why}")
            continue
        yield group, replace(race(f"{name}, {group}", ours, field.peers, target, field.setting), floor=field.floor)
        if interface == "torch.compile":
            group, loaded = f"{group}, against load", {"load": fixed(model, device(threads))}
            yield group, race(f"{name}, {group}", ours, loaded, _COMPILED, setting(threads=threads))


def summary(group: str, rows: dict[str, Row]) -> Iterator[Row]:
    """`rows` are by the model's name."""
    scores = {name: row.score for name, row in rows.items() if row.peer is not None}
    yield Row(f"{group}: wrong or refused, of {len(rows)}", len(rows) - len(scores), unit="models", target=0)
    if not scores:
        return
    worst = max(scores, key=scores.__getitem__)
    yield Row(f"{group}: mean", statistics.mean(scores.values()), unit="×")
    yield Row(f"{group}: worst ({worst})", scores[worst], unit="×")
    if all(rows[name].floor for name in scores):
        finished = sum(row.is_at_floor for row in rows.values())
        credited = [min(score, _MEAN) if rows[name].is_at_floor else score for name, score in scores.items()]
        label = f"{group}: mean, crediting {finished} at their floor"
        yield Row(label, statistics.mean(credited), unit="×", target=_MEAN)
    yield Row(f"{group}: targets missed", sum(row.missed for row in rows.values()), unit="models")


def run() -> Iterator[Row]:
    counts = sorted({1 if each == "one" else THREADS for each in settings.threads})
    groups: dict[str, dict[str, Row]] = defaultdict(dict)
    for size, name, threads in itertools.product(settings.sizes, settings.models or ARCHITECTURES, counts):
        for group, row in measure(subject(name, size), threads, settings.interfaces):
            groups[group][name] = row
            yield row
    for threads in counts:
        yield Row(f"the peak of {threads} thread(s)", peak(threads) / 1e9, unit="GFLOP/s")
        yield Row(f"memory bandwidth of {threads} thread(s)", bandwidth(threads, 2**30) / 1e9, unit="GB/s")
    for group, rows in groups.items():
        yield from summary(group, rows)
