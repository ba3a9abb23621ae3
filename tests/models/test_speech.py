"""Two published text-to-speech models, as downloaded, at several lengths."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import shortrt as srt

from onnx_support import made, reference

pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]


def spoken(repository, file):
    path = hf_hub_download(repository, file)
    vmfb = srt.compile(path)
    assert made(vmfb).recipe == "kernels"
    return srt.load(vmfb), reference(path)


def test_piper():
    program, peer = spoken("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    for lengths in ([17], [40], [9, 23]):
        ids = np.random.default_rng(lengths).integers(3, 60, (len(lengths), max(lengths)))
        feed = {"input": ids, "input_lengths": np.array(lengths), "scales": np.float32([0, 1, 0])}  # no noise
        np.testing.assert_allclose(program(**feed).numpy(), peer.run(None, feed)[0], rtol=0, atol=2e-3)
    feed["scales"] = np.float32([0.667, 1, 0.8])
    first, second = (program(**feed).numpy() for _ in range(2))
    assert 0.3 < first.std() / peer.run(None, feed)[0].std() < 3
    assert not np.array_equal(first, second)


def loudness(sound):
    frames = np.lib.stride_tricks.sliding_window_view(sound, 512)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(512)))


def test_kokoro():
    """Its vocoder takes the angles of a spectrum's bins, even silent ones, so only the loudness is repeatable."""
    program, peer = spoken("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    for length in (12, 25):
        random = np.random.default_rng(length)
        ids = np.pad(random.integers(43, 69, (1, length)), [(0, 0), (1, 1)])
        feed = {"input_ids": ids, "style": random.standard_normal((1, 256), np.float32) / 10, "speed": np.float32([1])}
        ours, theirs = program(**feed).numpy(), peer.run(None, feed)[0]
        assert ours.shape == theirs.shape
        ours, theirs = loudness(ours[0]), loudness(theirs[0])
        assert np.linalg.norm(ours - theirs) < 0.1 * np.linalg.norm(theirs)
