"""Each family through llama.cpp's own converter, against transformers. SHORTRT_LLAMA_CPP names its source folder."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from random_models import FAMILIES, IDS, random_model, scores_of

import shortrt as srt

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
