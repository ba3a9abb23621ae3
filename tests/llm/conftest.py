"""Tiny random Llamas, saved as transformers saves them, and NumPy's account of what they compute."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, processors

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))

# Every option at once: grouped heads wider than the model, biases, its own output table, an odd vocabulary.
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 640,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": False,
}


def shapes_of(s):
    width, inner, heads = s["hidden_size"], s["intermediate_size"], s["num_attention_heads"]
    depth = s["head_dim"] or width // heads
    queries, keys = heads * depth, (s["num_key_value_heads"] or heads) * depth
    products = {"self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    products |= {"self_attn.o": (width, queries), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    shapes = {"model.embed_tokens.weight": (s["vocab_size"], width), "model.norm.weight": (width,)}
    for layer in (f"model.layers.{at}" for at in range(s["num_hidden_layers"])):
        shapes |= {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        for name, shape in (products | {"mlp.down": (width, inner)}).items():
            shapes[f"{layer}.{name}_proj.weight"] = shape
            if s["mlp_bias" if "mlp" in name else "attention_bias"]:
                shapes[f"{layer}.{name}_proj.bias"] = shape[:1]
    return shapes if s["tie_word_embeddings"] else shapes | {"lm_head.weight": (s["vocab_size"], width)}


def mixed_types(key):
    if "k_proj" in key or "lm_head" in key:
        return np.float16
    return np.float32 if "down_proj" in key or "post_attention" in key else ml_dtypes.bfloat16


@dataclass
class Tiny:
    folder: Path
    settings: dict
    weights: dict

    def logits(self, ids):
        """The scores after each of `ids`, in float64 and without a cache."""
        s, w, count = self.settings, {k: v.astype(np.float64) for k, v in self.weights.items()}, len(ids)
        head_dim = s["head_dim"] or s["hidden_size"] // s["num_attention_heads"]
        slowing = s["rope_scaling"]["factor"] if s["rope_scaling"] else 1
        turn = np.exp(
            1j * np.outer(np.arange(count) / slowing, s["rope_theta"] ** -np.linspace(0, 1, head_dim // 2, False))
        )

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + s["rms_norm_eps"]) * w[f"{name}.weight"]

        def linear(x, name):
            return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

        def heads(x):
            x = x.reshape(count, -1, head_dim).transpose(1, 0, 2)
            return x.repeat(s["num_attention_heads"] // len(x), axis=0)

        def rotate(x):
            real, imaginary = np.split(x, 2, axis=-1)
            return (real + 1j * imaginary) * turn

        x = w["model.embed_tokens.weight"][ids]
        for layer in (f"model.layers.{i}" for i in range(s["num_hidden_layers"])):
            q, k, v = (heads(linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{n}")) for n in "qkv")
            scores = np.tril(np.exp((rotate(q) @ rotate(k).conj().mT).real / np.sqrt(head_dim)))
            mixed = scores / scores.sum(-1, keepdims=True) @ v
            x = x + linear(mixed.transpose(1, 0, 2).reshape(count, -1), f"{layer}.self_attn.o")
            gate, up = (
                linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}") for n in ("gate", "up")
            )
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
        return norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T


@pytest.fixture(scope="session")
def make_llama(tmp_path_factory):
    def make(types=mixed_types, shards=2, **changes):
        folder, settings, rng = tmp_path_factory.mktemp("llama"), SETTINGS | changes, np.random.default_rng(0)
        weights = {}
        for key, shape in shapes_of(settings).items():
            values = rng.normal(1, 0.2, shape) if "norm" in key else rng.normal(0, shape[-1] ** -0.5, shape)
            weights[key] = values.astype(types(key))
        (folder / "config.json").write_text(json.dumps(settings))
        homes = {
            key: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors"
            for i, key in enumerate(weights)
        }
        for name in set(homes.values()):
            save_file({key: weights[key] for key in homes if homes[key] == name}, folder / name, {"format": "pt"})
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        return Tiny(folder, settings, weights)

    return make


@pytest.fixture(scope="session")
def tiny(make_llama):
    return make_llama()


@pytest.fixture(scope="session")
def generate():
    """Run scripts/generate.py."""

    def run(*arguments):
        command = [sys.executable, ROOT / "scripts/generate.py", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)

    return run


@pytest.fixture
def of_bytes(make_llama):
    """Its tokens are the bytes, and then those that start and end a text."""
    tiny = make_llama()
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": 256, "</s>": 257, "<unk>": 258}
    library = Library(models.BPE(vocabulary, [], byte_fallback=True))
    library.add_special_tokens(["<s>", "</s>"])
    library.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    library.enable_truncation(8)  # as some files have it; a prompt must not be cut
    library.save(str(tiny.folder / "tokenizer.json"))
    return tiny


@pytest.fixture
def computed(monkeypatch):
    """A function that gives a list, which gets the number of tokens in each further step of a model."""

    def watch(model):
        counts, call = [], (sequences := model._scheduler._sequences)._call
        monkeypatch.setattr(sequences, "_call", lambda *given: counts.append(len(given[0])) or call(*given))
        return counts

    return watch
