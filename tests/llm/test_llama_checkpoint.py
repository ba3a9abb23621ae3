"""A model that would be computed wrongly is refused before anything is compiled."""

import json

import numpy as np
import pytest

import shortrt as srt
from programs.llama import Checkpoint
from shortrt.llm.families import describe


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2', but only the Llama family"),
        ({"model_type": None}, "model_type None"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"hidden_size": None}, "hidden_size must be a positive multiple of 2, but is None"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a positive integer, but is '2'"),
        ({"num_key_value_heads": 3}, "num_attention_heads must be a positive multiple of 3, but is 4"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number, but is nan"),
        ({"rope_theta": "500"}, "rope_theta must be a positive number, but is '500'"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings must be true or false"),
        ({"head_dim": 6}, "head_dim must be a positive multiple of 4"),
        ({"partial_rotary_factor": 0.5}, "partial or interleaved"),
        ({"rope_interleaved": True}, "partial or interleaved"),
        ({"rope_scaling": {"type": "su", "short_factor": [1] * 8, "long_factor": [2] * 8}}, "rope type 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "without its 'low_freq_factor'"),
        ({"rope_scaling": {"full_attention": {"rope_theta": 5}}}, "has full_attention .* not supported"),
        ({"rope_scaling": {"type": "yarn", "beta_fast": "x"}}, "beta_fast must be a positive number"),
        ({"is_causal": False}, "has is_causal False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "has per_layer_config"),
        ({"head_dim": 2**30}, "head_dim must be at most 1,024"),
        ({"transformers_weights": "other.safetensors"}, "Cannot read .*other.safetensors"),
        ({"num_hidden_layers": 3}, "calls for the weight 'layers.2.input_layernorm.weight'"),
        ({"vocab_size": 300}, r"'model.embed_tokens.weight' must have the shape \[300, 32\] .* has \[259, 32\]"),
    ],
)
def test_config_is_refused(make_llama, changes, message):
    tiny = make_llama()
    (tiny.folder / "config.json").write_text(json.dumps(tiny.settings | changes))
    with pytest.raises(srt.LoadError, match=message):
        Checkpoint(tiny.folder)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", None, "Cannot read .*config.json: No such file"),
        ("config.json", b"{", "Cannot read .*config.json: Expecting"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("model.safetensors.index.json", None, "has neither model.safetensors nor"),
        ("adapter_config.json", b"{}", "adapters are not supported"),
        ("model-1.safetensors", None, "Cannot read .*model-1.safetensors: No such file"),
        ("model-1.safetensors", b"\0" * 100, "model-1.safetensors is not a"),
    ],
)
def test_missing_or_damaged_file_is_named(make_llama, name, contents, message):
    path = make_llama().folder / name
    path.unlink(missing_ok=True)
    if contents:
        path.write_bytes(contents)
    with pytest.raises(srt.LoadError, match=message):
        Checkpoint(path.parent)


def test_integer_weights_are_refused(make_llama):
    with pytest.raises(srt.LoadError, match="is I8, which is not supported"):
        Checkpoint(make_llama(lambda key: np.int8).folder)


def test_a_path_that_is_neither_folder_nor_model_name(tmp_path):
    with pytest.raises(srt.LoadError, match="is not a folder, and cannot be a name on the Hub"):
        Checkpoint(tmp_path / "absent")


def test_both_spellings_of_the_rotary_settings_agree(tiny):
    newer = {"rope_theta": None, "rope_scaling": None}
    newer["rope_parameters"] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    assert describe(tiny.settings | newer).layers == describe(tiny.settings).layers
