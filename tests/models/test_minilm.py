"""all-MiniLM-L6-v2 against ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import shortrt as srt

from onnx_support import made

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "embed.py"
KERNELS = {"dense": 36, "attention": 6, "normalization": 13}
SENTENCES = ["A cat sits on the mat.", "A kitten is lying on a rug.", "Stock markets fell sharply on Monday — again."]


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def assert_built_well(name, device, kernels, **options):
    """A fallback would give the right values too, but slowly."""
    on_cpu = device.uri.startswith("local")
    build = made(srt.compile(download(name), device, **options))
    assert build[:2] == (("kernels", kernels) if on_cpu else ("kernels", {}))
    return build


def encode(sentences, length):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length)
    encodings = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encodings]) for name, field in fields.items()}


@pytest.fixture(scope="module")
def peer():
    return onnxruntime.InferenceSession(download("onnx/model.onnx"))


def similarities(hidden, mask):
    vectors = (hidden * mask[..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]


def test_fixed_shapes(peer, device):
    feed, shapes = encode(SENTENCES[:1], 32), {"input_ids": (1, 32)}
    model = srt.load(download("onnx/model.onnx"), device, shapes=shapes)
    np.testing.assert_allclose(model(**feed).numpy(), peer.run(None, feed)[0], rtol=0, atol=1e-4)
    assert assert_built_well("onnx/model.onnx", device, KERNELS, shapes=shapes).verdict == "match"


def test_quantisation_costs_about_as_much_as_in_onnx_runtime(peer):
    """One value that rounds the other way moves by a whole step, so the two are compared by what each loses."""
    name, feed = "onnx/model_quantized.onnx", encode([" ".join(SENTENCES)], 32)
    ours = srt.load(download(name), shapes={"input_ids": (1, 32)})(**feed).numpy()
    theirs, exact = (each.run(None, feed)[0] for each in (onnxruntime.InferenceSession(download(name)), peer))
    assert np.linalg.norm(ours - exact) < 1.2 * np.linalg.norm(theirs - exact)
    assert_built_well(name, srt.device(), KERNELS | {"quantization_range": 24}, shapes={"input_ids": (1, 32)})


def test_dynamic_shapes(peer):
    model = srt.load(download("onnx/model.onnx"))
    assert assert_built_well("onnx/model.onnx", model.device, KERNELS).verdict == "match"
    for sentences, length in ((SENTENCES, 13), (SENTENCES[:1], 2), ([" ".join(SENTENCES * 30), "a"], 512)):
        feed = encode(sentences, length)
        errors = abs(model(**feed).numpy() - peer.run(None, feed)[0])
        # Far into the padding the model is ill-conditioned: ONNX Runtime itself is 1e-4 away from float64 there.
        assert errors[feed["attention_mask"] == 1].max() < 1e-4 and errors.max() < 1e-3
    with pytest.raises(srt.Error):
        model(**encode(SENTENCES, 513)).numpy()
    with pytest.raises(srt.Error):
        model(**encode(SENTENCES, 13) | {"attention_mask": np.ones((3, 12), np.int64)}).numpy()
    feed = encode(SENTENCES, 13)
    feed["input_ids"][1, 4] = 10**9
    with pytest.raises(srt.ArgumentError, match="out of range in Gather /embeddings/word_embeddings/Gather"):
        model(**feed).numpy()


def test_more_tokens_than_positions():
    with pytest.raises(srt.ArgumentError, match="cannot take"):
        srt.load(download("onnx/model.onnx"), shapes={"input_ids": (1, 513)})


@pytest.mark.parametrize(("options", "atol"), [((), 1e-4), (("--quantized",), 0.03)])
def test_the_script(peer, device, options, atol):
    command = [sys.executable, SCRIPT, "--device", device.uri, *options, *SENTENCES]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=900).stdout.splitlines()
    feed = encode(SENTENCES, 32)
    expected = similarities(peer.run(None, feed)[0], feed["attention_mask"])
    np.testing.assert_allclose([float(line.split()[0]) for line in lines], expected, rtol=0, atol=atol)
