"""The share of this CPU's measured float32 peak that a product or a convolution reaches, as a whole call."""

import math
from collections.abc import Iterator

import numpy as np
import onnx

import shortrt as srt

from benchmarks.harness import Row, interleave
from benchmarks.limits import peak_probe
from benchmarks.peers import THREADS

# The operator, and the shapes of its input, its weights and its result. Strides of 2 keep Winograd's method away,
# which does fewer multiplications than are counted here.
_LAYERS = {
    "product, 128×768×3072": ("MatMul", (128, 768), (768, 3072), (128, 3072)),
    "product, 1024×1024×1024": ("MatMul", (1024, 1024), (1024, 1024), (1024, 1024)),
    "1×1 convolution, 256 channels": ("Conv", (1, 256, 56, 56), (256, 256, 1, 1), (1, 256, 56, 56)),
    "3×3 convolution, 128 channels, stride 2": (
        "Conv<strides = [2, 2], pads = [1, 1, 1, 1]>",
        (1, 128, 112, 112),
        (128, 128, 3, 3),
        (1, 128, 56, 56),
    ),
}


def run() -> Iterator[Row]:
    device, random = srt.device(workers=THREADS), np.random.default_rng(0)
    probe, operations = peak_probe(device)
    for name, (operator, given, weights, result) in _LAYERS.items():
        graph = f"g (float{list(given)} x) => (float{list(result)} y) {{ y = {operator}(x, w) }}"
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(weights, np.float32), "w"))
        layer, x = srt.load(model, device), srt.asarray(random.standard_normal(given, np.float32), device=device)
        ours, peak = interleave(lambda layer=layer, x=x: layer(x).wait(), probe, inner=5)  # type: ignore[misc]
        work = 2 * math.prod(result) * math.prod(weights) // result[1]
        yield Row(name, work / ours / 1e9, "the peak", operations / peak / 1e9, unit="GFLOP/s")
