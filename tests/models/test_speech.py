"""Two published text-to-speech models, as downloaded, at several lengths."""

import numpy as np
import onnx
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


KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"


def phrases():
    for length in (12, 25):
        random = np.random.default_rng(length)
        ids = np.pad(random.integers(43, 69, (1, length)), [(0, 0), (1, 1)])
        yield {"input_ids": ids, "style": random.standard_normal((1, 256), np.float32) / 10, "speed": np.float32([1])}


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def test_kokoro():
    """Its vocoder reads the angles of silent bins of a spectrum, which are rounding, so only the loudness is alike."""
    program, peer = spoken(*KOKORO)
    for feed in phrases():
        # A nudge of a millionth takes ONNX Runtime's own correlation down to 0.93. A single NaN fails the mean.
        nudged = [program(**feed | {"style": feed["style"] * np.float32(1 + n * 1e-6)}).numpy() for n in range(6)]
        loudness = [sound.reshape(-1, 600).std(1) for sound in (peer.run(None, feed)[0], *nudged)]
        assert np.corrcoef(loudness)[0, 1:].mean() > 0.9


def test_kokoro_on_either_side_of_those_angles():
    """The spectrum is ONNX Runtime's, and so is the sound once ONNX Runtime is given the same angles."""
    model = onnx.load(hf_hub_download(*KOKORO))
    spectrum, angles = (f"/decoder/decoder/generator/{node}_output_0" for node in ("STFT", "Where_1"))
    for name, axes in ((spectrum, 4), (angles, 3)):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * axes))
    program = srt.loads(model.SerializeToString(), check=False)
    model.graph.input.append(model.graph.output.pop())
    model.graph.node.remove(next(node for node in model.graph.node if angles in node.output))
    peer = reference(model.SerializeToString())
    for feed in phrases():
        *ours, our_angles = (each.numpy() for each in program(**feed))
        assert max(map(distance, ours, peer.run(None, feed | {angles: our_angles}))) < 0.02
