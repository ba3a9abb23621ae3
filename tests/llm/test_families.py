"""Each family against transformers, on a small random model."""

import json

import gguf
import numpy as np
import pytest
from random_models import FAMILIES, IDS, config_of, random_model, randomized, scores_of
from safetensors.numpy import load_file, save_file

import shortrt as srt
from shortrt.kernels.weights.affine import in_bytes
from shortrt.kernels.weights.blocks import mxfp4

from support import random_blocks

pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]


def close(scores, expected):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=5e-4)


def steps_of(model, prompt, count):
    """The tokens that are added, and the log-probabilities of all at each step."""
    result = model.generate(prompt, max_tokens=count, logprobs=131)
    return result.token_ids, np.array([[step[at] for at in range(131)] for step in result.logprobs])


def as_log_probabilities(scores):
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_and_single_steps(family, device, tmp_path):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    (reference := random_model(family)).save_pretrained(tmp_path)
    model, prompt = srt.LanguageModel(tmp_path, device), IDS[: 253 if device.uri == "local-task" else 125]
    close(model.logits(IDS[:30]), scores_of(reference, IDS[:30]))
    added, steps = steps_of(model, prompt, 6)  # into the next page
    expected = [scores_of(reference, prompt + added[:at])[-1] for at in range(6)]
    close(steps, as_log_probabilities(np.array(expected)))


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("family", ["Qwen2", "GptOss", "Lfm2", "Qwen4Text"])
def test_no_bit_depends_on_the_cache_or_on_the_batch(family, quantize, device, tmp_path):
    if device.uri == "local-sync" or (quantize and device.uri != "local-task"):
        pytest.skip("it has the programs of local-task")
    random_model(family).save_pretrained(tmp_path)
    model, options = srt.LanguageModel(tmp_path, device, quantize=quantize), {"max_tokens": 4, "logprobs": 3}
    long = IDS if device.uri == "local-task" else IDS[:150]
    prompts = [long, [*long[:135], 1, 2], IDS[:5], IDS[7:40]]
    alone = [srt.LanguageModel(tmp_path, device, quantize=quantize).generate(each, **options) for each in prompts]
    assert model.generate_batch(prompts, **options) == alone
    assert [model.generate(each, **options) for each in prompts[::-1]] == alone[::-1]
    # Tokens that were decoded one by one are now part of a prompt.
    later = srt.LanguageModel(tmp_path, device, quantize=quantize).generate(long + alone[0].token_ids[:3], **options)
    assert later.logprobs[0] == alone[0].logprobs[3]


@pytest.mark.parametrize(
    ("outer", "family"), [("Qwen3_5", "Qwen3_5Text"), ("Mistral3", "Ministral3"), ("Gemma4", "Gemma4Text")]
)
def test_the_text_model_of_a_multimodal_checkpoint(outer, family, tmp_path):
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1, "num_heads": 2}
    vision |= {"num_attention_heads": 2, "out_hidden_size": 64}
    config = getattr(transformers, f"{outer}Config")(
        text_config=config_of(family, pad_token_id=0), vision_config=vision
    )
    reference = randomized(getattr(transformers, f"{outer}ForConditionalGeneration")(config))
    reference.save_pretrained(tmp_path)
    close(srt.LanguageModel(tmp_path).logits(IDS[:30]), scores_of(reference, IDS[:30]))


def test_gpt_oss_as_it_is_published_in_mxfp4(tmp_path):
    import torch

    (reference := random_model("GptOss")).save_pretrained(tmp_path)
    weights, random = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, length, columns = weights.pop(name).shape
        blocks, values = random_blocks(random, "mxfp4", experts * columns, length)
        fields = mxfp4(blocks.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.MXFP4][1]))
        weights[f"{name}_blocks"] = in_bytes(fields.levels, 4).reshape(experts, columns, -1, 16)
        weights[f"{name}_scales"] = np.ascontiguousarray(fields.head).reshape(experts, columns, -1)
        given = (torch.tensor(weights[f"{name}_{part}"]) for part in ("blocks", "scales"))
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        reference.state_dict()[name].copy_(convert_moe_packed_tensors(*given, dtype=torch.float32))
        np.testing.assert_array_equal(reference.state_dict()[name].mT.reshape(values.shape), values)
    save_file(weights, tmp_path / "model.safetensors")
    settings = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    scores, expected = srt.LanguageModel(tmp_path).logits(IDS[:30]), scores_of(reference, IDS[:30])
    assert np.median(np.linalg.norm(scores - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.03


def test_a_token_reads_only_its_own_experts(tmp_path):
    reference = random_model("GptOss")
    for layer in reference.model.layers:
        layer.mlp.router.bias[1] = -1e4
    expected = scores_of(reference, IDS[:30])
    for layer in reference.model.layers:
        layer.mlp.experts.down_proj[1] = layer.mlp.experts.gate_up_proj[1] = np.nan
    reference.save_pretrained(tmp_path)
    close(srt.LanguageModel(tmp_path).logits(IDS[:30]), expected)
