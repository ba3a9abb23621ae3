"""ResNet-18, from its export to the script's output, against the same weights in PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shortrt as srt

from onnx_support import made

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "scripts"


def script(name, *arguments):
    return subprocess.run([sys.executable, SCRIPTS / name, *arguments], capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def reference():
    """Hugging Face's implementation of the architecture, which shares no code with the export."""
    import torch
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config).eval()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    parts = {"resnet.embedder.embedder.convolution": "conv1", "resnet.embedder.embedder.normalization": "bn1"}
    parts["classifier.1"] = "fc"
    for stage, block in np.ndindex(4, 2):
        theirs, timms = f"resnet.encoder.stages.{stage}.layers.{block}", f"layer{stage + 1}.{block}"
        for i, (kind, short) in enumerate((("convolution", "conv"), ("normalization", "bn"))):
            parts |= {f"{theirs}.layer.{n}.{kind}": f"{timms}.{short}{n + 1}" for n in range(2)}
            parts[f"{theirs}.shortcut.{kind}"] = f"{timms}.downsample.{i}"
    names = {key: key.rpartition(".") for key in model.state_dict()}
    model.load_state_dict({key: weights[f"{parts[part]}.{leaf}"] for key, (part, _, leaf) in names.items()})
    return lambda images: model(torch.from_numpy(images)).logits.detach().numpy()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "resnet18.onnx"
    assert script("export_resnet.py", path).returncode == 0
    return path


def test_any_batch(reference, exported):
    images = np.random.default_rng(0).standard_normal((3, 3, 224, 224), np.float32)
    np.testing.assert_allclose(srt.load(exported)(image=images).numpy(), reference(images), rtol=0, atol=1e-4)
    recipe, kernels, verdict, _ = made(srt.compile(exported))
    assert (recipe, verdict) == ("kernels", "match")
    # Winograd's method takes the larger images, and how many depends on the width of the CPU's vectors.
    assert sum(kernels.get(name, 0) for name in ("convolution", "winograd", "from_tiles")) == 20
    assert kernels["max_pool"] == 1


def test_the_script(reference, device, tmp_path):
    """The picture's shorter side needs no resizing, so what the model must see is its middle."""
    y, x = np.mgrid[:235, :300]
    pixels = np.stack([(x // 20 + y // 20) % 2 * 255, x * 255 // 300, y], axis=-1).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "board.png")
    middle = (pixels[6:230, 38:262] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    odds = np.exp(reference(middle.transpose(2, 0, 1)[None].astype(np.float32))[0])
    result = script("classify.py", tmp_path / "board.png", "--device", device.uri)
    assert result.returncode == 0, result.stderr
    percentages, classes = zip(*(line.split()[:2] for line in result.stdout.splitlines()), strict=True)
    top = np.argsort(-odds)[:5]
    assert list(map(int, classes)) == top.tolist()
    np.testing.assert_allclose([float(p[:-1]) for p in percentages], 100 * odds[top] / odds.sum(), atol=0.01)


def test_a_file_that_is_no_image():
    result = script("classify.py", __file__)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "cannot identify image file" in result.stderr
