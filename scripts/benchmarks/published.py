"""Speech and detection models, and a detector's last step, beside ONNX Runtime."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import detect
import numpy as np
import onnx
import transcribe
from huggingface_hub import hf_hub_download

from benchmarks.harness import Row
from benchmarks.peers import ONNX_RUNTIME, Feed, calling, distance, first_load, onnx_runtime, race, session, setting

_SUPPRESSION = """<ir_version: 9, opset_import: ["": 20]>
    main (float[1, n, 4] boxes, float[1, 3, n] scores) => (int64[k, 3] kept)
    <int64[1] most = {1000}, float[1] overlap = {0.5}, float[1] least = {0.1}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""


def _float32(name: str, path: Path, feed: Feed, target: float = 1) -> Iterator[Row]:
    program, seconds = first_load(path)
    ours, peer = calling(program, **feed), onnx_runtime(path, feed)
    assert distance(ours, peer) < 1e-2, name
    yield race(name, ours, {ONNX_RUNTIME: peer}, target, setting())
    yield Row(f"{name}, first load", seconds)


def run() -> Iterator[Row]:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_SUPPRESSION), path := Path(folder, "boxes.onnx"))
        corners = random.random((1, 1000, 2), np.float32)
        boxes = np.concatenate([corners, corners + random.random((1, 1000, 2), np.float32) / 4], -1)
        feed = {"boxes": boxes, "scores": random.random((1, 3, 1000), np.float32)}
        yield from _float32("NonMaxSuppression, 1,000 boxes of 3 classes", path, feed, target=3)

    voice = Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    phonemes = {"input": random.integers(3, 60, (1, 100)), "input_lengths": np.array([100])}
    yield from _float32("Piper, 100 phonemes", voice, {**phonemes, "scales": np.array([0, 1, 0], np.float32)})
    encoder, decoder = transcribe.models()
    yield from _float32("Whisper, encoder", encoder, {"sound": random.standard_normal(480000, np.float32)})
    shapes = {x.name: [n if isinstance(n, int) else 30 for n in x.shape] for x in session(decoder).get_inputs()}
    state = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    yield from _float32("Whisper, a step at position 30", decoder, {**state, "token": np.array([50])}, 0.9)
    yield from _float32(
        "DETR, 800×1066", detect.model(), {"image": random.standard_normal((1, 3, 800, 1066), np.float32)}
    )
