"""Run a library that was written for ONNX Runtime, unchanged: `python scripts/clients.py CLIENT MODULE`.

MODULE stands in `sys.modules` as `onnxruntime`. The client's answers are printed as JSON.
"""

import argparse
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

Answers = tuple[list[str], Any]  # texts and numbers


def silero_vad() -> Answers:
    import silero_vad
    import torch

    model, time = silero_vad.load_silero_vad(onnx=True), torch.arange(16 * 512) / 16000
    sound = torch.sin(900 * time * (1 + time)) * torch.sin(20 * time) + 0.2 * torch.sin(4000 * time)
    return [], [model(chunk, 16000).item() for chunk in sound.split(512)]


def rapidocr() -> Answers:
    import rapidocr
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (420, 130), "white")
    ImageDraw.Draw(image).text((15, 15), "Invoice 2048\nTotal due", "black", font_size=40)
    found = rapidocr.RapidOCR()(np.array(image))
    return list(found.txts), found.scores


def piper() -> Answers:
    import piper

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = piper.PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    without_noise = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    chunks = list(voice.synthesize("The kettle is on. Would you like a cup of tea before you go?", without_noise))
    return ["".join(each.phonemes) for each in chunks], np.concatenate([each.audio_float_array for each in chunks])


def fastembed() -> Answers:
    import fastembed
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    fastembed.TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    texts = ["A short text.", "One that is a little longer.", "A paragraph says one thing in several sentences. " * 6]
    return [], list(fastembed.TextEmbedding(name, specific_model_path=folder).embed(texts))


CLIENTS: dict[str, Callable[[], Answers]] = {each.__name__: each for each in (silero_vad, rapidocr, piper, fastembed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", choices=CLIENTS)
    parser.add_argument("module", choices=("onnxruntime", "shortrt.onnxruntime"))
    options = parser.parse_args()
    sys.modules["onnxruntime"] = importlib.import_module(options.module)
    texts, numbers = CLIENTS[options.client]()
    print(json.dumps([texts, np.asarray(numbers).tolist()]))


if __name__ == "__main__":
    main()
