"""The zoo at realistic sizes, with fixed and with dynamic axes. The first run exports it, which takes half an hour."""

import statistics
from collections.abc import Iterator

from architectures.catalogue import ARCHITECTURES, Export
from zoo import export_missing

from shortrt.formats.vmfb.cpu import has_feature

from benchmarks.harness import Row, settings
from benchmarks.peers import ONNX_RUNTIME, distance, first_load, onnx_runtime, openvino, race

# The most for the geometric mean, for any one model, and for the median first load in seconds.
_TARGETS = {"fixed": (0.9, 1.15, 6), "dynamic": (1.0, 1.25, 8)}


def exported(name: str) -> Export:
    for exporter in ARCHITECTURES[name].exporters:
        export_missing([export := Export(name, exporter, "dynamic", settings.size)])
        if not export.problem():
            return export
    raise RuntimeError(f"{name} cannot be exported: {export.problem()}")


def run() -> Iterator[Row]:
    exports = [exported(name) for name in settings.models or ARCHITECTURES]
    for axes, (mean, worst, patience) in _TARGETS.items():
        scores, loads = [], []
        for export in exports:
            (feed, outputs), path = export.runs()[0], export.model
            shapes = {name: array.shape for name, array in feed.items()} if axes == "fixed" else None
            ours, seconds = first_load(path, shapes=shapes)
            assert distance(ours(feed), outputs[0].value) < 1e-3, export.name
            peers = {ONNX_RUNTIME: onnx_runtime(path), "OpenVINO": openvino(path, shapes)}
            yield (row := race(f"{export.name}, {axes}", ours, peers, feed, "float32", worst))
            yield Row(f"{export.name}, {axes}, first load", seconds)
            scores.append(row.score)
            loads.append(seconds)
            if axes == "fixed" and has_feature("avx512bf16"):
                ours = first_load(path, shapes=shapes, precision="bf16")[0]
                yield race(f"{export.name}, bf16", ours, {"OpenVINO": openvino(path, shapes, "bf16")}, feed, "bf16", 1)
                yield Row(
                    f"{export.name}, bf16, error", 100 * distance(ours(feed), outputs[0].value), unit="%", target=2
                )
        label = f"{len(scores)} models, {axes}"
        yield Row(f"{label}, geometric mean", statistics.geometric_mean(scores), unit="×", target=mean)
        yield Row(f"{label}, worst", max(scores), unit="×", target=worst)
        yield Row(f"{label}, median first load", statistics.median(loads), target=patience)
