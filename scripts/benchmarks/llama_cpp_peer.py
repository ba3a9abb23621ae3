"""llama.cpp through llama-cpp-python, built for this CPU, and the GGUF files that both sides run."""

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as peer
import ml_dtypes
import numpy as np
import platformdirs

from shortrt.dtypes import Array
from shortrt.formats.arrays import read_entries
from shortrt.llm.checkpoint import Checkpoint
from shortrt.llm.families import describe

from benchmarks.peers import THREADS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The layers of Llama 3.2 1B, with random weights and SmolLM2's tokens.
_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
_QUIET = peer.llama_log_callback(lambda *_: None)
peer.llama_log_set(_QUIET, None)
peer.llama_backend_init()


def model_file(name: str, kind: str) -> Path:
    """`name` is "135M" or "1B". The files are made on first use."""
    if not (
        path := platformdirs.user_cache_path("shortrt-benchmarks", ensure_exists=True) / f"{name}-{kind}.gguf"
    ).exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            _write(partial, name == "1B")
        else:
            options = peer.llama_model_quantize_default_params()
            options.ftype = getattr(peer, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if peer.llama_model_quantize(bytes(model_file(name, "BF16")), bytes(partial), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp cannot make {path}")
        partial.rename(path)
    return path


def _write(path: Path, random: bool) -> None:
    folder = Checkpoint(SMOL).folder
    settings = json.loads((folder / "config.json").read_text()) | (_BILLION if random else {})
    model, words, out = (
        describe(settings),
        json.loads((folder / "tokenizer.json").read_bytes()),
        gguf.GGUFWriter(path, "llama"),
    )
    out.add_context_length(model.context)
    out.add_embedding_length(model.width)
    out.add_feed_forward_length(model.mlp_width)
    out.add_block_count(len(model.layers))
    out.add_head_count(model.heads)
    out.add_head_count_kv(model.kv_heads)
    out.add_layer_norm_rms_eps(model.epsilon)
    out.add_rope_freq_base(settings["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(words["model"]["vocab"], key=words["model"]["vocab"].get))
    out.add_token_merges(words["model"]["merges"])
    names, entries = (
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, len(model.layers)),
        read_entries(folder / "model.safetensors"),
    )
    noise = (np.random.default_rng(0).standard_normal(1_000_003) / 50).astype(ml_dtypes.bfloat16)
    for key, shape in model.weights().items():
        array = np.resize(noise, shape) if random else next(each for each in entries if each.name == key).array()
        if "q_proj" in key or "k_proj" in key:
            array = array.reshape(-1, 2, model.head_dim // 2, shape[1]).swapaxes(1, 2).reshape(shape)
        name = str(names.get_name(key, (".weight",)))
        if len(shape) == 1:
            out.add_tensor(name, array.astype(np.float32) + random)
        else:
            out.add_tensor(name, array.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


class Peer:
    """A file in two contexts, with and without flash attention, either of which may be the faster."""

    def __init__(self, path: Path, sequences: int) -> None:
        self._model, self.contexts = peer.llama_model_load_from_file(bytes(path), peer.llama_model_default_params()), []
        self._vocabulary = peer.llama_vocab_n_tokens(peer.llama_model_get_vocab(self._model))
        self._batch = peer.llama_batch_init(512, 0, 1)
        for flash in (0, 1):
            options = peer.llama_context_default_params()
            options.n_ctx, options.n_seq_max, options.flash_attn_type = 512 * sequences, sequences, flash
            options.n_threads = options.n_threads_batch = THREADS
            self.contexts.append(peer.llama_init_from_model(self._model, options))

    def scores(self, context: Any, sequences: dict[int, Sequence[int]], start: int, every: bool = False) -> Array:
        """Run each sequence from `start` on, and give the scores after its last token or after `every` one."""
        batch, rows = self._batch, 0
        batch.n_tokens = 0
        for slot, ids in sequences.items():
            peer.llama_memory_seq_rm(peer.llama_get_memory(context), slot, start, -1)
            for position in range(start, len(ids)):
                at, wanted = batch.n_tokens, every or position == len(ids) - 1
                batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.logits[at] = (
                    ids[position],
                    position,
                    1,
                    wanted,
                )
                batch.seq_id[at][0], batch.n_tokens, rows = slot, at + 1, rows + wanted
        if peer.llama_decode(context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        return np.ctypeslib.as_array(peer.llama_get_logits(context), (rows, self._vocabulary)).copy()

    def close(self) -> None:
        for context in self.contexts:
            peer.llama_free(context)
        peer.llama_batch_free(self._batch)
        peer.llama_model_free(self._model)
