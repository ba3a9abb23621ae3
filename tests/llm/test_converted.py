"""Each family through llama.cpp's own converter, against transformers. SHORTRT_LLAMA_CPP names its source folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from random_models import FAMILIES, IDS, random_model, scores_of

import shortrt as srt
from shortrt.formats.arrays import read_metadata
from shortrt.llm.gguf_tokenizer import store_gguf_text
from shortrt.llm.text import stored_text

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("SHORTRT_LLAMA_CPP" not in os.environ, reason="SHORTRT_LLAMA_CPP is not set"),
]
# A random model has no tokenizer.
CONVERT = """import runpy, sys
folder = sys.argv.pop(1)
sys.path[:0] = [folder, f"{folder}/gguf-py"]
import conversion
conversion.TextModel.__init_subclass__ = classmethod(lambda cls: setattr(cls, "set_vocab", cls._set_vocab_none))
runpy.run_path(f"{folder}/convert_hf_to_gguf.py", run_name="__main__")"""
# What a .gguf file cannot say is left as the published models have it.
CHANGES = {
    "Mistral": {"sliding_window": None},
    "Qwen2": {"use_sliding_window": False},
    "GPT2": {"n_ctx": 512},
    "Gemma3Text": {"query_pre_attn_scalar": 8, "sliding_window_pattern": 6, "num_hidden_layers": 6},
}
UNCONVERTED = "Qwen4Text", "Qwen3Moe with dense layers", "Lfm2 with biases"


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in UNCONVERTED])
def test_a_converted_model(family, tmp_path):
    (reference := random_model(family, **CHANGES.get(family, {}))).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [*range(131)]}, "added_tokens": []}))
    options = [tmp_path, "--outtype=f32", "--outfile", path := tmp_path / "model.gguf"]
    options += ["--no-mtp"] * (family == "Qwen3_5Text")
    done = subprocess.run(
        [sys.executable, "-c", CONVERT, os.environ["SHORTRT_LLAMA_CPP"], *options], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-500:]
    np.testing.assert_allclose(srt.LanguageModel(path).logits(IDS[:150]), scores_of(reference, IDS[:150]), atol=1e-3)


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2", "refact"])
def test_a_tokenizer_on_the_examples_of_llama_cpp(name, tmp_path):
    path = Path(os.environ["SHORTRT_LLAMA_CPP"], "models", f"ggml-vocab-{name}.gguf")
    store_gguf_text(read_metadata(path)[0], name, tmp_path)
    tokenizer = stored_text(tmp_path, name).vocabulary.tokenizer
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
