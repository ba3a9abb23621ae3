"""Libraries that were written for ONNX Runtime, unchanged, with each module as `onnxruntime`."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

pytestmark = pytest.mark.slow
# Each sets `texts` and `numbers`.
CLIENTS = {
    "silero_vad": """import torch
model, time = silero_vad.load_silero_vad(onnx=True), torch.arange(16 * 512) / 16000
sound = torch.sin(900 * time * (1 + time)) * torch.sin(20 * time) + 0.2 * torch.sin(4000 * time)
texts, numbers = [], [model(chunk, 16000).item() for chunk in sound.split(512)]""",
    "rapidocr": """import numpy, PIL.Image, PIL.ImageDraw
image = PIL.Image.new("RGB", (420, 130), "white")
PIL.ImageDraw.Draw(image).text((15, 15), "Invoice 2048\\nTotal due", "black", font_size=40)
found = rapidocr.RapidOCR()(numpy.array(image))
texts, numbers = found.txts, found.scores""",
    "fastembed": """from fastembed.common.model_description import ModelSource, PoolingType
name = "Xenova/all-MiniLM-L6-v2"
fastembed.TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
from huggingface_hub import snapshot_download
folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
model = fastembed.TextEmbedding(name, specific_model_path=folder)
texts, numbers = [], [each.tolist() for each in model.embed(["A short text.", "One that is a little longer."])]""",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_gives_the_same_answers(client, run_python):
    if not find_spec(client):
        pytest.skip(f"{client} is not installed")

    def answers(module):
        swap = f"import json, sys, {module}; sys.modules['onnxruntime'] = {module}; import {client}"
        done = run_python(f"{swap}\n{CLIENTS[client]}\nprint(json.dumps([texts, numbers]))", timeout=900)
        assert done.returncode == 0, done.stderr[-1500:]
        return json.loads(done.stdout.splitlines()[-1])

    (texts, numbers), (expected_texts, expected) = answers("shortrt.onnxruntime"), answers("onnxruntime")
    assert texts == expected_texts
    np.testing.assert_allclose(numbers, expected, atol=1e-4)
