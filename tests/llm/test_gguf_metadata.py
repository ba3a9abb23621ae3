"""A .gguf file's keys mean what they mean to llama.cpp."""

import math

import numpy as np
import pytest

import shortrt as srt
from shortrt.dtypes import BY_NAME
from shortrt.formats.entry import Entry
from shortrt.llm.families import describe_gguf
from shortrt.llm.gguf_tokenizer import store_gguf_text
from shortrt.llm.text import stored_text

SIZES = {"embedding_length": 32, "feed_forward_length": 8, "block_count": 2, "context_length": 256}
PLAIN = 1e4 ** -np.linspace(0, 1, 8, endpoint=False)
TWOS = Entry("", "twos", BY_NAME["float32"], (8,), 0, 32, pattern=np.float32(2).tobytes())


def model(family, keys, *tensors):
    own = SIZES | {"attention.head_count": 2} | keys
    metadata = {"general.architecture": family} | {f"{family}.{key}": value for key, value in own.items()}
    entries = {"token_embd.weight": Entry("", "", BY_NAME["float32"], (4, 32), 0, 512)}
    return describe_gguf(metadata, entries | {f"{name}.weight": TWOS for name in tensors}, "a.gguf")


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "slowing", "gain"),
    [
        ("llama", {"rope.scale_linear": 4.0}, [], 4, 1),
        ("llama", {"rope.scale_linear": 4.0, "rope.scaling.factor": 3.0}, ["rope_freqs"], 6, 1),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 3.0}, [], 1, 1),
        ("qwen2", {"rope.scaling.factor": 0.0, "rope.scaling.attn_factor": 1.5}, [], 1, 1.5),
        ("qwen3", {"attention.head_count_kv": [2, 2], "expert_count": 0}, [], 1, 1),
        ("phi3", {"rope.scaling.original_context_length": 16}, ["rope_factors_long", "rope_factors_short"], 2, 1),
        ("gemma3", {}, [], 1, 1),
    ],
    ids=str,
)
def test_rotary_keys(family, keys, tensors, slowing, gain):
    rotary = model(family, keys, *tensors).layers[0].rotary
    np.testing.assert_allclose(rotary.frequencies[0], PLAIN / slowing, rtol=1e-6)
    assert rotary.gain == gain


def test_yarn_applies_beside_the_divisors_and_the_gain():
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    alone = model("llama", yarn).layers[0].rotary
    both = model("llama", yarn | {"rope.scaling.attn_factor": 3.0}, "rope_freqs").layers[0].rotary
    np.testing.assert_allclose(np.multiply(both.frequencies, 2), alone.frequencies)
    assert both.gain == pytest.approx(3 + 0.3 * math.log(4))


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_which_layers_slide(family):
    for pattern, windows in ((0, [5, 5]), (1, [None, None]), (2, [5, None]), ([False, True], [None, 5])):
        layers = model(family, {"attention.sliding_window": 5, "attention.sliding_window_pattern": pattern}).layers
        assert [layer.window for layer in layers] == windows


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("llama", "attention.causal", False, "is_causal False"),
        ("llama", "nextn_predict_layers", 1, "llama.nextn_predict_layers"),
        ("llama", "attention.head_count_kv", [1, 2], "head_count_kv must be"),
        ("qwen2", "attention.value_length", 8, "attention.value_length"),
        ("qwen3", "rope.scaling.yarn_log_multiplier", 0.1, "yarn_log_multiplier"),
        ("qwen3", "rope.dimension_count", 8, "partial"),
        ("gemma2", "rope.freq_base_swa", 5.0, "freq_base_swa"),
        ("gemma3", "block_count", 2**30, "block_count must be at most"),
    ],
)
def test_a_key_that_is_not_followed_is_refused(family, key, value, message):
    with pytest.raises(srt.LoadError, match=message):
        model(family, {key: value})


TOKENS = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "\n", "<|user|>", "<end_of_turn>", "<|file_sep|>", "<|endoftext|>"]
USER = [{"role": "user", "content": "a"}]


def text_of(folder, name="", template=None, **keys):
    own = {"model": "llama", "tokens": TOKENS, "token_type": [2, 3, 3, 1, 1, 1, 1, 3, 1, 4, 3]} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    store_gguf_text(metadata | {"general.name": name, "tokenizer.chat_template": template}, "a.gguf", folder)
    return stored_text(folder, "a.gguf")


def test_end_tokens_are_known_by_their_spelling_and_are_no_text(tmp_path):
    text = text_of(tmp_path)
    assert (text.endings.tokens, text.decode([4, 8, 9])) == ([2, 8, 9, 10], "a")
    assert text_of(tmp_path, fim_sep_token_id=7, eot_token_id=6, eom_token_id=99).endings.tokens == [2, 6, 7, 8, 10]


@pytest.mark.parametrize(
    ("options", "prompt", "expected"),
    [
        ({}, "<|user|>\na", "<s> <|user|> ▁ \n a"),
        ({"name": "Phi-3-mini"}, "<|user|>\na<|endoftext|>\n", "<s> <|user|> ▁a <|endoftext|> ▁ \n"),
        ({"add_bos_token": False, "add_eos_token": True}, "a", "▁a </s>"),
        ({"template": "{{ messages[0].content }}{{ unk_token }}"}, USER, "<s> ▁a <unk>"),
        ({"template": "{{ bos_token }}{{ messages[0].content }}"}, USER, "<s> ▁a"),
    ],
    ids=["plain", "phi-3", "last token", "chat", "chat that begins itself"],
)
def test_tokens_of_a_prompt(tmp_path, options, prompt, expected):
    assert [TOKENS[at] for at in text_of(tmp_path, **options).encode(prompt)] == expected.split(" ")
