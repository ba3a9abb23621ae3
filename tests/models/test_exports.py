"""Models as PyTorch's default exporter writes them with dynamic axes, against eager PyTorch at other sizes."""

import numpy as np
import pytest

import shortrt as srt

from onnx_support import floats, made

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def group_norm(torch):
    return torch.nn.Sequential(torch.nn.Conv1d(2, 8, 3), torch.nn.GroupNorm(2, 8)), floats(2, 2, 20), floats(3, 2, 31)


def encoder_layer(torch):
    return torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), floats(2, 5, 32), floats(3, 7, 32)


def gpt2(torch):
    import transformers

    class Hidden(transformers.GPT2Model):
        def forward(self, x):
            return super().forward(x, use_cache=False).last_hidden_state

    sizes = {"vocab_size": 50, "n_positions": 32, "n_embd": 64, "n_head": 4, "n_layer": 1}
    ids = np.random.default_rng(0).integers(0, 50, (3, 7))
    return Hidden(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)), ids[:2, :5].copy(), ids


@pytest.mark.parametrize(
    ("build", "kernels"),
    [
        (group_norm, {"convolution": 1, "moments": 1, "group_statistics": 1, "elementwise": 1}),
        (encoder_layer, {"dense": 4, "attention": 1, "normalization": 2}),
        (gpt2, {"dense": 4, "attention": 1, "normalization": 3}),
    ],
)
def test_it_runs_right_on_the_kernels(build, kernels, tmp_path):
    import torch

    torch.manual_seed(0)
    module, example, x = build(torch)
    axes = {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(x.shape) if size != example.shape[axis]}
    path = tmp_path / "model.onnx"
    torch.onnx.export(module.eval(), (torch.from_numpy(example),), path, dynamo=True, dynamic_shapes=[axes])
    assert made(srt.compile(path)) == ("kernels", kernels, "match", "")
    np.testing.assert_allclose(srt.load(path)(x).numpy(), module(torch.from_numpy(x)).detach(), rtol=0, atol=1e-4)


def test_efficientnet_whose_pool_is_far_larger_than_its_image(tmp_path):
    import torch
    import transformers

    stages = {"in_channels": [32, 16], "out_channels": [16, 24], "kernel_sizes": [3, 5], "strides": [1, 2]}
    stages |= {"num_block_repeats": [1, 1], "expand_ratios": [1, 6]}
    config = transformers.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, **stages)
    torch.manual_seed(0)
    net, x = transformers.EfficientNetForImageClassification(config).eval(), floats(2, 3, 33, 40)
    for layer in net.modules():  # As it is initialised, every result is all but zero.
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    torch.onnx.export(net, (torch.from_numpy(x),), path := tmp_path / "model.onnx", dynamo=True)
    recipe, _, verdict, _ = made(srt.compile(path))
    assert (recipe, verdict) == ("kernels", "match")
    np.testing.assert_allclose(srt.load(path)(x).numpy(), net(torch.from_numpy(x)).logits.detach(), 1e-4, 1e-6)
