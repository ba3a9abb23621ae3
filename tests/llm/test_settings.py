"""What is made of a model's settings and weights before anything is compiled."""

import copy
import json
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shortrt as srt
from shortrt.llm.families import describe
from shortrt.llm.preparing import prepare

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SIZES = {"vocab_size": 8, "hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 256}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
LONG = {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_scaling": YARN, ORIGINAL: 16, "beta_fast": 2, "attention_factor": 3.0, **BIASES}),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False}}),
        ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500.0, "rope_parameters": {"rope_theta": 9.0}}),
        ("llama", {"rope_type": "linear", "factor": 2.0, "num_key_value_heads": None}),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 2.0}, **BIASES}),
        ("qwen2", {"rope_scaling": YARN | {"factor": None}, "head_dim": 8, **BIASES}),
        ("qwen3", BIASES),
        ("phi3", {"rope_scaling": {"type": "yarn", **LONG}, ORIGINAL: 64}),
        ("phi3", {"rope_scaling": {"type": "su", ORIGINAL: 64, **LONG}}),
        ("gemma2", {"rope_theta": 50.0, **BIASES}),
        ("gemma3_text", {"rope_scaling": YARN, ORIGINAL: 16, "rope_local_base_freq": 70, "sliding_window_pattern": 2}),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN}, "sliding_window_pattern": 2}),
    ],
    ids=str,
)
def test_rotations_and_biases_are_those_of_transformers(family, settings):
    import transformers

    ours = describe({"model_type": family} | SIZES | settings)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings))
    theirs = transformers.AutoModel.from_config(config)
    for at, layer in enumerate(ours.layers):
        prefix = f"{config.layer_types[at]}_" if family == "gemma3_text" else ""
        expected = getattr(theirs.rotary_emb, f"{prefix}inv_freq")
        np.testing.assert_allclose(layer.rotary.frequencies[0], expected, rtol=1e-6)
        assert layer.rotary.gain == pytest.approx(getattr(theirs.rotary_emb, f"{prefix}attention_scaling"))
    assert set(ours.biased) == {key.split(".")[-2] for key, _ in theirs.named_parameters() if "bias" in key}


def test_settings_that_a_family_does_not_read_change_nothing():
    for family, stray in (
        ("gpt2", {"head_dim": 4, "num_key_value_heads": 1, "rms_norm_eps": 1, "intermediate_size": 2}),
        ("phi3", {"layer_types": ["full_attention", "sliding_attention"]}),
    ):
        plain = {"model_type": family, "sliding_window": 4} | SIZES
        assert vars(describe(plain | stray)) == vars(describe(plain))


def saved(tiny, weights, **settings):
    save_file(weights, tiny.folder / "model.safetensors")
    (tiny.folder / "config.json").write_text(json.dumps(tiny.settings | settings))
    return tiny.folder


def test_a_head_is_tied_unless_it_was_saved_with_values_of_its_own(make_llama):
    tiny = make_llama(lambda _: np.float32, shards=1)
    only_head = {key: array for key, array in tiny.weights.items() if key != EMBEDDING}
    for weights, tied in (
        (tiny.weights | {HEAD: tiny.weights[EMBEDDING]}, True),
        (only_head, True),
        (tiny.weights, False),
    ):
        assert (HEAD not in load_file(prepare(saved(tiny, weights, tie_word_embeddings=True)).weights)) == tied


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e5, 1e-3])
def test_keys_and_values_beyond_the_range_of_float16(make_llama, factor):
    tiny, ids = make_llama(lambda _: np.float32, shards=1), list(range(0, 200, 9))
    for key in tiny.weights:
        tiny.weights[key] *= factor if "v_proj" in key else 1 / min(factor, 100) if "o_proj.weight" in key else 1
    scores, expected = srt.LanguageModel(saved(tiny, tiny.weights), quantize="q8_0").logits(ids), tiny.logits(ids)
    assert np.linalg.norm(scores - expected) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"])
def test_an_absurd_size_takes_no_memory(make_llama, key):
    folder = saved(tiny := make_llama(shards=1), tiny.weights, **{key: 2**26})
    tracemalloc.start()
    try:
        with pytest.raises(srt.LoadError, match="must have the shape"):
            prepare(folder)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_an_absurd_list_in_a_gguf_file(tmp_path):
    out = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    out.add_array("list", b"\x77" * 7)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    path.write_bytes(path.read_bytes().replace(b"\7\0\0\0\0\0\0\0\x77", b"\0\0\0\0\1\0\0\0\x77"))
    with pytest.raises(srt.LoadError, match="a list of 4,294,967,296"):
        prepare(path)
