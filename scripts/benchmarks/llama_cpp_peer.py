"""llama.cpp or a fork of it, through its own programs, and the GGUF files that all sides run."""

import json
import re
import subprocess
from functools import cached_property
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import platformdirs

from shortrt.formats.arrays import read_entries
from shortrt.llm.families import describe
from shortrt.llm.hub import find_folder, read_json

from benchmarks.peers import THREADS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Random weights with SmolLM2's tokens: the layers of Llama 3.2 1B, and a Mixtral of 0.7 billion with small experts.
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_RANDOM = {"1B": (2048, 8192, 16, 32, 8), "MoE": (1024, 512, 12, 16, 4)}
_EXPERTS, _CHOSEN = 32, 4


class Peer:
    def __init__(self, bench: Path) -> None:
        """`llama-quantize` and `llama-perplexity` lie beside a `llama-bench`."""
        self._bench = bench

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(self._bench.with_name(program)), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check="-h" not in arguments)
        return done.stdout if program == self._bench.name else done.stdout + done.stderr

    @cached_property
    def is_fork(self) -> bool:
        """ik_llama.cpp is at its best if it repacks the weights as it loads them."""
        return "-rtr" in self._run(self._bench.name, "-h")

    @property
    def name(self) -> str:
        return "ik_llama.cpp" if self.is_fork else "llama.cpp"

    def seconds(self, path: Path, prompt: int, added: int, flash: int) -> list[float]:
        """The times of some runs, which read a prompt or else add tokens."""
        options = ["-m", path, "-t", THREADS, "-p", prompt, "-n", added, "-fa", flash, "-r", 1 if prompt > 1000 else 2]
        (result,) = json.loads(self._run(self._bench.name, *options, "-o", "json", *["-rtr", 1] * self.is_fork))
        return [each / 1e9 for each in result["samples_ns"]]

    def perplexity(self, path: Path, text: Path, chunks: int) -> float:
        """Over the second half of each chunk of 512 tokens."""
        options = "-m", path, "-f", text, "-t", THREADS, "-c", 512, "--chunks", chunks
        return float(re.findall(r"Final estimate: PPL.* = ([\d.]+)", self._run("llama-perplexity", *options))[0])

    def model_file(self, name: str, kind: str) -> Path:
        """`name` is "135M", "1B" or "MoE". The files are made on first use."""
        path = platformdirs.user_cache_path("shortrt-benchmarks", ensure_exists=True) / f"{name}-{kind}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind == "BF16":
                _write(partial, name)
            else:
                self._run("llama-quantize", self.model_file(name, "BF16"), partial, kind)
            partial.rename(path)
        return path


def share_read(name: str) -> float:
    """Of a file's bytes, for one token. The table of tokens is also the head."""
    if name != "MoE":
        return 1
    sizes = {key: int(np.prod(shape)) for key, shape in _shapes(name).items()}
    return sum(size * (_CHOSEN / _EXPERTS if "exps" in key else 1) for key, size in sizes.items()) / sum(sizes.values())


def _settings(name: str) -> dict[str, int]:
    settings = read_json(find_folder(SMOL, describe) / "config.json") | {"head_dim": 64}
    return settings | dict(zip(_SIZES, _RANDOM.get(name, ()), strict=False))


def _shapes(name: str) -> dict[str, tuple[int, ...]]:
    model = describe(_settings(name))
    width, inner, keys = model.width, model.mlp_width, model.kv_heads * model.head_dim
    layer: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q": (width, width)}
    layer |= {"attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    experts = {f"{key}_exps": (_EXPERTS, *shape) for key, shape in mlp.items()} | {"ffn_gate_inp": (_EXPERTS, width)}
    layer |= experts if name == "MoE" else mlp
    shapes = {f"blk.{at}.{key}": shape for at in range(len(model.layers)) for key, shape in layer.items()}
    return shapes | {"token_embd": (model.vocabulary, width), "output_norm": (width,)}


def _write(path: Path, name: str) -> None:
    folder, settings, out = find_folder(SMOL, describe), _settings(name), gguf.GGUFWriter(path, "llama")
    model, words = describe(settings), read_json(folder / "tokenizer.json")["model"]
    out.add_context_length(model.context)
    out.add_embedding_length(model.width)
    out.add_feed_forward_length(model.mlp_width)
    out.add_block_count(len(model.layers))
    out.add_head_count(model.heads)
    out.add_head_count_kv(model.kv_heads)
    out.add_layer_norm_rms_eps(model.epsilon)
    out.add_rope_freq_base(settings["rope_theta"])
    if name == "MoE":
        out.add_expert_count(_EXPERTS)
        out.add_expert_used_count(_CHOSEN)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    out.add_token_merges(words["merges"])
    names, is_random = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, len(model.layers)), name in _RANDOM
    trained = {
        names.get_name(each.name.removesuffix(".weight")): each for each in read_entries(folder / "model.safetensors")
    }
    noise = (np.random.default_rng(0).standard_normal(1_000_003) / 50).astype(ml_dtypes.bfloat16)
    for at, (key, shape) in enumerate(_shapes(name).items()):
        array = np.resize(np.roll(noise, 7919 * at), shape) if is_random else trained[key].array()
        if key.endswith(("attn_q", "attn_k")):
            array = array.reshape(-1, 2, model.head_dim // 2, shape[1]).swapaxes(1, 2).reshape(shape)
        if len(shape) == 1 or key.endswith("gate_inp"):
            out.add_tensor(f"{key}.weight", array.astype(np.float32) + (is_random and len(shape) == 1))
        else:
            out.add_tensor(f"{key}.weight", array.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
