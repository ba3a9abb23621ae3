"""A .gguf file alone, against NumPy on the weights that the `gguf` package dequantises."""

import dataclasses

import gguf
import ml_dtypes
import numpy as np
import pytest

import shortrt as srt

from support import random_blocks

pytestmark = pytest.mark.slow
KINDS = ["q6_k", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "bf16", "f16", "f32", "q2_k", "q3_k"]
KINDS += ["iq4_nl", "iq4_xs", "mxfp4"]
PIECES = ["▁", "a", "b", "▁a", "ab", "▁ab"]
TOKENS = ["<unk>", "<s>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]


@pytest.fixture(scope="module")
def llama(make_llama):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": len(TOKENS), "head_dim": 64}
    return make_llama(**sizes, attention_bias=False, mlp_bias=False)


def write(llama, path, family="llama", kinds=KINDS, **splitting):
    """Gives the model with the numbers that the file holds."""
    out, s, random, weights = gguf.GGUFWriter(path, family, **splitting), llama.settings, np.random.default_rng(0), {}
    for key, value in {
        "embedding_length": 256,
        "feed_forward_length": 256,
        "block_count": 2,
        "context_length": 640,
    }.items():
        out.add_uint32(f"{family}.{key}", value)
    out.add_head_count(4)
    out.add_head_count_kv(2)
    out.add_layer_norm_rms_eps(s["rms_norm_eps"])
    out.add_rope_freq_base(s["rope_theta"])
    out.add_tensor("rope_freqs.weight", np.full(32, s["rope_scaling"]["factor"], np.float32))
    out.add_tokenizer_model("llama")
    out.add_token_list(TOKENS)
    out.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(PIECES)])
    out.add_token_scores([0.0] * 259 + [-9.0, -8.0, -7.0, -2.0, -1.0, -3.0])
    out.add_bos_token_id(1)
    out.add_chat_template("{{ bos_token }}{{ messages[0].content }}<|im_end|>")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 2)
    matrices = [key for key, array in llama.weights.items() if array.ndim == 2]
    for key, array in llama.weights.items():
        kind = kinds[matrices.index(key) % len(kinds)] if key in matrices else "f32"
        if kind.startswith(("q", "i", "mx")):
            stored, weights[key] = random_blocks(random, kind, *array.shape)
        else:
            weights[key] = array.astype({"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}[kind])
            stored = weights[key].view(np.uint16) if kind == "bf16" else weights[key]
        if "q_proj" in key or "k_proj" in key:
            stored = stored.reshape(-1, 2, 32, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        out.add_tensor(names.get_name(key, (".weight",)), stored, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return dataclasses.replace(llama, weights=weights)


def test_every_type_in_one_file(llama, device, tmp_path):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    reference, ids = write(llama, path := tmp_path / "tiny.GGUF"), list(range(3, 200, 5))
    model, expected = srt.LanguageModel(path, device), reference.logits(ids)
    # A CPU may round the rows of a product to 8 bits.
    assert np.linalg.norm(model.logits(ids) - expected) / np.linalg.norm(expected) < (
        0.03 if "local" in device.uri else 1e-4
    )
    tokens = model.generate(ids, max_tokens=4).token_ids
    scores = reference.logits(ids + tokens)[len(ids) - 1 : -1]
    assert (scores.max(1) - scores[range(len(tokens)), tokens] < 0.1).all()
    assert [TOKENS[at] for at in model.tokenize("ab aé")] == ["<s>", "▁ab", "▁a", "<0xC3>", "<0xA9>"]
    assert [TOKENS[at] for at in model.tokenize([{"role": "user", "content": "bab"}])] == [
        "<s>",
        "▁",
        "b",
        "ab",
        "<|im_end|>",
    ]
    assert (model.detokenize(model.tokenize("ab aé")), model._text.endings.tokens) == ("ab aé", [2])


def test_a_split_file(llama, tmp_path):
    write(llama, tmp_path / "whole.gguf")
    write(llama, tmp_path / "part.gguf", split_max_tensors=9)
    first, second, third = sorted(tmp_path.glob("part-*"))
    expected = srt.LanguageModel(tmp_path / "whole.gguf").logits([5, 6, 7])
    np.testing.assert_array_equal(srt.LanguageModel(second).logits([5, 6, 7]), expected)
    third.unlink()
    with pytest.raises(srt.LoadError, match=f"Cannot read .*{third.name}"):
        srt.LanguageModel(first)
    with pytest.raises(srt.LoadError, match="is one of 3 parts"):
        srt.LanguageModel(first.rename(tmp_path / "renamed.gguf"))


def test_what_cannot_run_is_named(llama, tmp_path):
    for name, options, message in (
        ("a", {"family": "mamba"}, "family 'mamba'"),
        ("b", {"kinds": ["iq3_s"]}, "is IQ3_S"),
    ):
        write(llama, path := tmp_path / f"{name}.gguf", **options)
        with pytest.raises(srt.LoadError, match=message):
            srt.LanguageModel(path)
    for contents, message in (
        (path.read_bytes()[:-999], "is truncated"),
        (b"version https://git-lfs", "Git LFS pointer"),
    ):
        path.write_bytes(contents)
        with pytest.raises(srt.LoadError, match=message):
            srt.LanguageModel(path)
