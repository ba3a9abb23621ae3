"""The Whisper and DETR scripts, against transformers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from onnx_support import reference

pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]
SCRIPTS = Path(__file__).parents[2] / "scripts"


def run(script, *arguments):
    return subprocess.run([sys.executable, SCRIPTS / script, *arguments], capture_output=True, text=True, timeout=900)


def speech():
    """A sentence in Piper's voice, at 22,050 samples a second."""
    voice = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    table = json.loads(Path(hf_hub_download(voice[0], f"{voice[1]}.json")).read_bytes())["phoneme_id_map"]
    ids = np.array([[table[each][0] for each in "_".join("^ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ.$")]])
    feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1.1, 0])}
    return reference(hf_hub_download(*voice)).run(None, feed)[0].ravel()


def test_transcribe(tmp_path):
    import soundfile
    import transformers
    from transcribe import read_sound

    soundfile.write(path := tmp_path / "stereo é.WAV", np.stack([speech()] * 2, 1), 22050, "PCM_24")
    done = run("transcribe.py", path)
    assert "weather is very nice" in done.stdout, done.stderr
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    features = processor(read_sound(path), sampling_rate=16000, return_tensors="pt").input_features
    tokens = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").generate(features)
    assert done.stdout.strip() == processor.decode(tokens[0], skip_special_tokens=True).strip()
    path.write_text("no sound")
    assert (done := run("transcribe.py", path)).returncode == 2 and "as sound" in done.stderr


def detr_without_timm(folder):
    """The published weights, with their backbone under the names of transformers' own ResNet."""
    import transformers
    from safetensors.numpy import load_file, save_file

    def renamed(key):
        key = re.sub(r"model\.(conv|bn)1", r"model.embedder.embedder.\1", key)
        key = re.sub(r"layer(\d)\.(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.{m[2]}", key)
        key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")

    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    save_file({renamed(key): value for key, value in weights.items()}, folder / "model.safetensors")
    names = json.loads(Path(hf_hub_download("facebook/detr-resnet-50", "config.json")).read_bytes())["id2label"]
    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, id2label=names)
    model, report = transformers.DetrForObjectDetection.from_pretrained(folder, config=config, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def test_detect(tmp_path):
    import torch
    import transformers
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photo = get_sample_data("grace_hopper.jpg", asfileobj=False)
    done = run("detect.py", photo, "-o", tmp_path / "boxes.png")
    assert done.returncode == 0, done.stderr
    found = [re.fullmatch(r" *([\d.]+)%  (\D+?) +(-?\d.*)", line).groups() for line in done.stdout.splitlines()[:-1]]
    image, processor = Image.open(photo), transformers.DetrImageProcessorPil.from_pretrained("facebook/detr-resnet-50")
    model = detr_without_timm(tmp_path)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.9, [image.size[::-1]])
    order = expected["scores"].argsort(descending=True)
    assert [name for _, name, _ in found] == [model.config.id2label[int(each)] for each in expected["labels"][order]]
    assert "person" in done.stdout
    np.testing.assert_allclose([float(score) / 100 for score, *_ in found], expected["scores"][order], atol=1e-3)
    np.testing.assert_allclose([list(map(float, box.split())) for *_, box in found], expected["boxes"][order], atol=0.2)
    assert (np.asarray(Image.open(tmp_path / "boxes.png")) != np.asarray(image)).any()
