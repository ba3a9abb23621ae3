"""Speech and detection models, a detector's last step, and 8-bit models, beside ONNX Runtime."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import detect
import numpy as np
import onnx
import transcribe
from export_resnet import exported
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from benchmarks.harness import Row
from benchmarks.models import tokens
from benchmarks.peers import ONNX_RUNTIME, Feed, distance, first_load, onnx_runtime, race, session

_SUPPRESSION = """<ir_version: 9, opset_import: ["": 20]>
    main (float[1, n, 4] boxes, float[1, 3, n] scores) => (int64[k, 3] kept)
    <int64[1] most = {1000}, float[1] overlap = {0.5}, float[1] least = {0.1}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""


def _float32(name: str, path: Path, feed: Feed, target: float = 1) -> Iterator[Row]:
    (ours, seconds), peer = first_load(path), onnx_runtime(path)
    assert distance(ours(feed), peer(feed)) < 1e-2, name
    yield race(name, ours, {ONNX_RUNTIME: peer}, feed, "float32", target)
    yield Row(f"{name}, first load", seconds)


def _eight_bits(name: str, path: Path, exact: Path, feed: Feed) -> Iterator[Row]:
    ours, peer = first_load(path, shapes={key: array.shape for key, array in feed.items()})[0], onnx_runtime(path)
    yield race(name, ours, {ONNX_RUNTIME: peer}, feed, "8 bits", 1)
    # A value that rounds the other way moves by a whole step, so compare what each loses to quantisation.
    errors = [100 * distance(run(feed), onnx_runtime(exact)(feed)) for run in (ours, peer)]
    yield Row(f"{name}, error", errors[0], ONNX_RUNTIME, errors[1], unit="%", target=1.2)


def quantized_models(folder: Path) -> Iterator[tuple[str, Path, Path, Feed]]:
    """A name, a model of 8 bits, its float32 original and its inputs. Some are written to `folder`."""
    logging.disable(logging.WARNING)  # the quantiser's advice
    exact, small = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")) for name in ("model", "model_quantized")
    )
    yield "MiniLM 1×128, dynamic quantisation", small, exact, tokens(1)
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    quantization.quant_pre_process(exported(), folded := folder / "folded.onnx", skip_symbolic_shape=True)
    for form in quantization.QuantFormat:
        reader, path = SimpleNamespace(get_next=iter([image, None]).__next__), folder / f"{form}.onnx"
        quantization.quantize_static(folded, path, reader, form, activation_type=quantization.QuantType.QUInt8)
        yield f"ResNet-18, {form}", path, exported(), image


def run() -> Iterator[Row]:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_SUPPRESSION), path := Path(folder, "boxes.onnx"))
        corners = random.random((1, 1000, 2), np.float32)
        boxes = np.concatenate([corners, corners + random.random((1, 1000, 2), np.float32) / 4], -1)
        feed = {"boxes": boxes, "scores": random.random((1, 3, 1000), np.float32)}
        yield from _float32("NonMaxSuppression, 1,000 boxes of 3 classes", path, feed, target=3)
        for model in quantized_models(Path(folder)):
            yield from _eight_bits(*model)

    voice = Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    phonemes = {"input": random.integers(3, 60, (1, 100)), "input_lengths": np.array([100])}
    yield from _float32("Piper, 100 phonemes", voice, {**phonemes, "scales": np.array([0, 1, 0], np.float32)})
    encoder, decoder = transcribe.models()
    yield from _float32("Whisper, encoder", encoder, {"sound": random.standard_normal(480000, np.float32)})
    shapes = {x.name: [n if isinstance(n, int) else 30 for n in x.shape] for x in session(decoder).get_inputs()}
    state = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    yield from _float32("Whisper, a step at position 30", decoder, {**state, "token": np.array([50])})
    yield from _float32(
        "DETR, 800×1066", detect.model(), {"image": random.standard_normal((1, 3, 800, 1066), np.float32)}
    )
