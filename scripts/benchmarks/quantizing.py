"""Models of 8 and of 4 bits, which ONNX Runtime's quantisers make from the zoo and from published ones."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import export_resnet
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.models import tokens
from benchmarks.peers import Feed
from benchmarks.subjects import subject


class Quantized(NamedTuple):
    model: Path
    feed: Feed
    exact: Path | None  # the model whose results it approximates, if it rounds its activations


Maker = Callable[[Path], Quantized]  # it may write into this folder


def _minilm(_: Path) -> Quantized:
    exact, small = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")) for name in ("model", "model_quantized")
    )
    return Quantized(small, tokens(1), exact)


def _calibrated(exact: Path, feed: Feed, folder: Path, **options: Any) -> Quantized:
    reader, path = SimpleNamespace(get_next=iter([feed, None]).__next__), folder / "model.onnx"
    # Given a path, the quantisers would write a file beside it.
    quantization.quantize_static(
        onnx.load(exact), path, reader, activation_type=quantization.QuantType.QUInt8, **options
    )
    return Quantized(path, feed, exact)


def _resnet(form: str, folder: Path) -> Quantized:
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    quantization.quant_pre_process(export_resnet.exported(), folded := folder / "folded.onnx", skip_symbolic_shape=True)
    return _calibrated(folded, image, folder, quant_format=quantization.QuantFormat[form])


def _mobilenet(folder: Path) -> Quantized:
    _, _, exact, feed = subject("mobilenet")
    return _calibrated(exact, {name: images[:1] for name, images in feed.items()}, folder, per_channel=True)


def _dynamically(name: str, folder: Path) -> Quantized:
    _, _, exact, feed = subject(name)
    quantization.quantize_dynamic(onnx.load(exact), path := folder / "model.onnx")
    return Quantized(path, feed, exact)


def _four_bits(name: str, accuracy: int | None, folder: Path) -> Quantized:
    """At the accuracy level 4 a product may round its activations to 8 bits, and by default it may not."""
    _, _, original, feed = subject(name)
    quantizer = MatMulNBitsQuantizer(onnx.load(original), block_size=32, is_symmetric=True, accuracy_level=accuracy)
    quantizer.process()
    onnx.save(quantizer.model.model, path := folder / f"level{accuracy}.onnx")
    return Quantized(path, feed, _four_bits(name, None, folder).model if accuracy else None)


EIGHT_BITS: dict[str, Maker] = {
    "MiniLM 1×128, dynamic quantisation": _minilm,
    "distilbert, dynamic quantisation": partial(_dynamically, "distilbert"),
    "mobilenet, QDQ": _mobilenet,
    "ResNet-18, QDQ": partial(_resnet, "QDQ"),
    "ResNet-18, QOperator": partial(_resnet, "QOperator"),
}
_TOKENS = {"decoder_step, one token": "decoder_step", "distilbert, 256 tokens": "distilbert"}
FOUR_BITS: dict[str, Maker] = {
    f"{label}, MatMulNBits": partial(_four_bits, name, None) for label, name in _TOKENS.items()
}
FOUR_BITS_IN_INTEGERS: dict[str, Maker] = {
    f"{label}, MatMulNBits at level 4": partial(_four_bits, name, 4) for label, name in _TOKENS.items()
}


def quantized(maker: Maker, folder: Path) -> Quantized:
    logging.disable(logging.WARNING)  # the quantisers' advice
    return maker(folder)
