"""Quantised models beside ONNX Runtime, and `precision="bf16"` beside OpenVINO's bf16, with fixed shapes.

A row whose instructions this CPU lacks is printed as unmeasured.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import shortrt as srt
from shortrt.formats.vmfb.cpu import has_feature

from benchmarks import floors
from benchmarks.checkouts import empty_folder
from benchmarks.harness import Row, settings
from benchmarks.peers import (
    ONNX_RUNTIME,
    OPENVINO,
    THREADS,
    calling,
    device,
    disagreement,
    distance,
    onnx_runtime,
    openvino,
    race,
    setting,
    shapes_of,
)
from benchmarks.quantizing import EIGHT_BITS, FOUR_BITS, FOUR_BITS_IN_INTEGERS, Quantized, quantized
from benchmarks.subjects import subject

_TRANSFORMERS, _BF16 = 0.6, 0.7
_TARGETS = {"mobilenet, QDQ": 0.75, "ResNet-18, QDQ": 1, "ResNet-18, QOperator": 1}
_IN_BF16 = ("distilbert", "vit", "depth", "resnet", "yolo", "diffusion_unet")


def _mebibytes(path: Path) -> float:
    return path.stat().st_size / 2**20


def _quantized(name: str, model: Quantized, target: float) -> Iterator[Row]:
    (path, feed, exact), bits = model, 8 if name in EIGHT_BITS else 4
    compiled = srt.compile(path, device(), shapes=shapes_of(feed), check=False)
    ours, peer = calling(srt.load(compiled, device()), **feed), onnx_runtime(path, feed, fixed=True)
    wanted = peer.results()
    if exact:
        # A value that rounds the other way moves by a whole step, so compare what each loses to quantisation.
        reference = onnx_runtime(exact, feed)
        mine, theirs = (100 * distance(each, reference) for each in (ours, peer))
        yield Row(f"{name}, error", mine, ONNX_RUNTIME, theirs, unit="%", target=1.2)
    elif why := disagreement(ours.results(), wanted):
        yield Row(name, math.nan, target=target, setting=f"wrong: {why}")
        return
    # The peak is that of float32, so it bounds only a model that may not round its activations.
    floor = floors.floor(0 if exact else floors.operations(path, feed), floors.traffic(path, feed, wanted), THREADS)
    yield replace(race(name, ours, {ONNX_RUNTIME: peer}, target, setting(f"{bits} bits")), floor=floor)
    if bits == 4:
        yield Row(f"{name}, size", _mebibytes(compiled), "its ONNX file", _mebibytes(path), unit="MiB", target=1.2)


def _bf16(name: str, label: str) -> Iterator[Row]:
    _, _, path, feed = subject(name, settings.sizes[0])
    ours = calling(srt.load(path, device(), shapes=shapes_of(feed), precision="bf16", check=False), **feed)
    peer, reference = openvino(path, feed, fixed=True, precision="bf16"), onnx_runtime(path, feed)
    mine, theirs = (100 * distance(each, reference) for each in (ours, peer))
    yield Row(f"{label}, error", mine, unit="%", target=2, setting=f"{OPENVINO}'s is {theirs:.2g} %")
    yield race(label, ours, {OPENVINO: peer}, _BF16, setting("bf16"))


def run() -> Iterator[Row]:
    has_vnni = has_feature("avx512vnni") or has_feature("avxvnni")
    for name, maker in (EIGHT_BITS | FOUR_BITS | FOUR_BITS_IN_INTEGERS).items():
        if not re.search(settings.pattern, name):
            continue
        target = _TARGETS.get(name, _TRANSFORMERS)
        if has_vnni or name in FOUR_BITS:
            with empty_folder() as folder:
                yield from _quantized(name, quantized(maker, folder), target)
        else:
            yield Row(name, math.nan, target=target, lacking="VNNI")
    for name in settings.models or _IN_BF16:
        if not re.search(settings.pattern, label := f"{name}, bf16"):
            continue
        if has_feature("avx512bf16"):
            yield from _bf16(name, label)
        else:
            yield Row(label, math.nan, target=_BF16, lacking="bf16")
