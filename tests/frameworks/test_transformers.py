"""Models of transformers as they come, against eager PyTorch."""

import pytest

import shortrt as srt

from torch_support import made, same, torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.needs_compiler


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def texts(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask.long()}


def test_any_batch_and_length_from_an_example_of_one_text():
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL, vocab_size=99)).eval()
    path = srt.compile(net, example=texts(1, 7))
    assert made(path).verdict == "match" and made(path).kernels["attention"] == 1 and net.config.use_cache
    for other in (texts(1, 1), texts(1, 12), texts(5, 3)):
        same(srt.load(path)(**other).logits, net(**other).logits)


@pytest.mark.slow
def test_an_encoder_and_a_decoder_have_lengths_of_their_own():
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, vocab_size=99)
    net, start = transformers.T5Model(config).eval(), torch.zeros(1, 1, dtype=torch.long)
    program = srt.load(net, example=texts(1, 2) | {"decoder_input_ids": start})
    other = texts(3, 9) | {"decoder_input_ids": torch.randint(99, (3, 4))}
    found, expected = program(**other), net(**other, use_cache=False)
    assert len(found[:1]) == 1 and list(found) == list(expected)
    for ours, theirs in zip(found[::-1], expected[::-1], strict=True):
        same(ours, theirs)


@pytest.mark.slow
def test_images_keep_their_size_and_an_empty_dynamic_shapes_fixes_every_axis():
    net = transformers.ViTModel(transformers.ViTConfig(**SMALL, intermediate_size=32, image_size=32)).eval()
    x = torch.randn(3, 3, 32, 32)
    same(srt.load(net, example=(x[:1].numpy(),))(x).pooler_output, net(x).pooler_output)
    assert srt.load(net, example=(x,), dynamic_shapes={}).main.signature.inputs[0].shape == (3, 3, 32, 32)


@pytest.mark.slow
@pytest.mark.parametrize("step", [lambda x: x.squeeze() * 2, lambda x: x + torch.ones(1, 3).view(x.shape)])
def test_a_model_that_takes_its_example_only_with_fixed_axes_gets_those(step):
    class Odd(transformers.PreTrainedModel):
        def forward(self, x):
            return step(x)

    x = torch.randn(1, 3)
    same(srt.load(Odd(transformers.PretrainedConfig()), example=(x,))(x), step(x))
