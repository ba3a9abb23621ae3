"""The same answers as Hugging Face transformers in float32."""

import json

import numpy as np
import pytest

import shortrt as srt
from programs.llama import Checkpoint

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "".join(f"On day {day} the lighthouse keeper counted {day * 7 % 31} ships. " for day in range(1, 46))


def float32_model(name):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def reference():
    import transformers

    model, tokenizer = float32_model(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)

    def run(prompt, count, chat=False):
        if chat:
            turns = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True)

    return run


@pytest.mark.parametrize(
    ("prompt", "count", "flags"),
    [
        ("The capital of France is", 48, []),
        (STORY, 12, []),
        ("What is 2 + 2? Answer briefly.", 64, ["--chat"]),
        ("Rain", 1, []),
        ("Rain", 4, ["--device", "vulkan"]),
    ],
    ids=["plain", "long", "chat", "one", "vulkan"],
)
def test_greedy_tokens(generate, reference, prompt, count, flags):
    result = generate("--model", MODEL, "--prompt", prompt, "--tokens", count, "--json", *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["token_ids"], report["text"]) == reference(prompt, count, chat="--chat" in flags)


def test_streamed_text(generate, reference):
    prompt = "Café 日本語, Café 日本語, Café"
    result = generate("--prompt", prompt, "--tokens", 10)
    assert (result.stdout, result.stderr) == (reference(prompt, 10)[1] + "\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "google-t5/t5-small", "--prompt", "Hi"], "of the family 't5', which is not supported"),
        (["--prompt", "word " * 9000], "but the model's context holds 8192"),
        (["--prompt", ""], "The prompt is empty"),
        (["--prompt", "Hi", "--tokens", 0], "--tokens must be at least 1"),
        (["--prompt", "Hi", "--device", "abacus"], "abacus"),
    ],
    ids=["family", "long", "empty", "no tokens", "device"],
)
def test_errors(generate, arguments, message):
    result = generate(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    "rope", [{"rope_type": "linear"}, {"rope_type": "dynamic"}, {"rope_type": "llama3", **LLAMA3}], ids=str
)
def test_options_mean_what_they_do_in_transformers(make_llama, rope):
    import torch

    tiny = make_llama(rope_scaling={"factor": 2.0, **rope})
    model, ids = Checkpoint(tiny.folder), np.arange(640, dtype=np.int32) * 37 % 259
    program = srt.loads(model.source(srt.device()), parameters=model.parameters)
    logits, _ = program.prefill(ids, 0, srt.empty(model.config.cache_shape(640), np.float32))
    expected = float32_model(tiny.folder)(torch.tensor(ids)[None]).logits[0, -1]
    np.testing.assert_allclose(logits.numpy(), expected, rtol=0, atol=5e-5)


def test_trained_gpt2_and_its_quantised_forms():
    import torch

    name, ids = "openai-community/gpt2", [464, 3139, 286, 4881, 318, 6342, 13, 383, 3139, 286, 4486, 318]
    expected = float32_model(name)(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
    for quantize, most in ((None, 1e-5), ("q8_0", 0.05), ("q4_0", 0.3)):
        ours = torch.tensor(srt.LanguageModel(name, quantize=quantize).logits(ids)).log_softmax(-1).numpy()
        assert abs((np.exp(expected) * (expected - ours)).sum(1).mean()) < most, quantize
