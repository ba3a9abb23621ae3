"""Finding each weight of an architecture among the tensors of a checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shortrt.dtypes import TO_MLIR, Array
from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.kernels.weights.types import WEIGHT_TYPES
from shortrt.llm.architecture import ATTENTION, EMBEDDING, HEAD, MLP, Architecture

# Each of our names, without its layer and its last part, in GGUF and in GPT-2's checkpoints.
_GGUF = {
    "model.embed_tokens": "token_embd", "model.embed_positions": "position_embd", "model.norm": "output_norm",
    "lm_head": "output", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "attention_output_layernorm": "post_attention_norm", "mlp_output_layernorm": "post_ffw_norm",
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "qkv": "attn_qkv", "gate_up": "ffn_up",
    **dict(zip(ATTENTION, ("attn_q", "attn_k", "attn_v", "attn_output"), strict=True)),
    **dict(zip(MLP, ("ffn_gate", "ffn_up", "ffn_down"), strict=True)),
}  # fmt: skip
_GPT2 = {
    "model.embed_tokens": "wte", "model.embed_positions": "wpe", "model.norm": "ln_f", "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2", "qkv": "attn.c_attn", "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj",
}  # fmt: skip
_GEMMA = {
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "attention_output_layernorm": "post_attention_layernorm",
    "mlp_output_layernorm": "post_feedforward_layernorm",
}
_FUSED = {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}
# The weights that a family keeps in one tensor.
_GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "phi3": {"qkv": ATTENTION[:3], "gate_up": MLP[:2]},
    "gpt2": {"qkv": ATTENTION[:3]},
}


class Stored(NamedTuple):
    """Some rows of a tensor in a file."""

    entry: Entry
    rows: Array
    transposed: bool = False

    @property
    def type(self) -> str:
        return _type_of(self.entry)

    def read(self, part: slice) -> Array:
        """Numbers, or else the bytes of their blocks. The file's pages leave memory again with the mapping."""
        entry = self.entry
        if entry.quantization:
            shape = (entry.shape[0], entry.nbytes // entry.shape[0])
            entry = replace(entry, dtype=np.dtype(np.uint8), shape=shape, quantization=None)
        return np.ascontiguousarray((entry.array().T if self.transposed else entry.array())[self.rows[part]])

    def floats(self, part: slice = slice(None)) -> Array:
        if not self.entry.quantization:
            return self.read(part).astype(np.float32)
        import gguf

        return np.asarray(gguf.dequantize(self.read(part), gguf.GGMLQuantizationType[self.entry.quantization]))


def _plain_names(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """A model that was saved without its head, or with a vision tower, has other prefixes."""
    prefix = re.compile(r"^(transformer\.|(model\.)?language_model\.(model\.)?|model\.)")
    return {prefix.sub("", name): entry for name, entry in entries.items()}


def _embedding_name(family: str) -> str:
    return "wte.weight" if family == "gpt2" else EMBEDDING.removeprefix("model.")


def has_own_head(family: str, entries: Mapping[str, Entry]) -> bool:
    """Whether a folder holds a head that differs from its embedding. transformers then ignores a wish to tie them."""
    entries = _plain_names(entries)
    head, table = entries.get(HEAD), entries.get(_embedding_name(family))
    if head is None or table is None:
        return False
    return head.shape != table.shape or not all(map(np.array_equal, head.chunks(), table.chunks()))


def locate(
    model: Architecture, family: str, entries: Mapping[str, Entry], in_gguf: bool, origin: str
) -> dict[str, Stored]:
    """Each weight by our name, once its type and its shape are known to be those that the kernels will read."""
    entries = _plain_names(entries)
    if model.tied and HEAD in entries:  # either of the two may be the one that was saved
        entries.setdefault(_embedding_name(family), entries[HEAD])
    names = _GGUF if in_gguf else _GPT2 if family == "gpt2" else _FUSED | (_GEMMA if model.output_norms else {})
    layers, shapes, found = "blk" if in_gguf else "h" if family == "gpt2" else "layers", model.weights(), {}
    groups = _GROUPS.get(family, {})
    for key, shape in shapes.items():
        ((prefix, number, name, part),) = re.findall(r"^(model\.layers\.(\d+)\.)?(.*)\.(weight|bias)$", key)
        whole, members = next((pair for pair in groups.items() if name in pair[1]), (name, (name,)))
        counts = [shapes[f"{prefix}{member}.{part}"][0] for member in members]
        theirs = f"{layers}.{number}." * bool(prefix) + f"{names.get(whole, whole).removeprefix('model.')}.{part}"
        if (entry := entries.get(theirs)) is None:
            raise LoadError(
                f"{origin} calls for the weight {theirs!r}, which the checkpoint lacks.\nDownload it again."
            )
        transposed = family == "gpt2" and not in_gguf and bool(prefix)
        # Only a shape that the file has is sure to be of a size that memory can hold.
        _require_form(entry, [sum(counts), *shape[1:]][:: -1 if transposed else 1], origin)
        rows = sum(counts[: members.index(name)]) + np.arange(shape[0])
        if in_gguf and family == "llama" and name in ATTENTION[:2]:
            # Its converter puts the two features of a rotary pair side by side.
            rows = rows.reshape(-1, model.head_dim // 2, 2).swapaxes(1, 2).ravel()
        found[key] = Stored(entry, rows, transposed)
    if in_gguf and (unused := sorted(entries.keys() - {each.entry.name for each in found.values()})):
        raise LoadError(f"{origin} has the weight {unused[0]!r}, for which its family has no place here.")
    return found


def _require_form(entry: Entry, shape: list[int], origin: str) -> None:
    if (kind := _type_of(entry)) not in WEIGHT_TYPES or (len(shape) == 1 and entry.quantization):
        raise LoadError(
            f"The weight {entry.name!r} is {kind.upper()}, which is not supported.\n"
            f"Choose a file that has only {', '.join(WEIGHT_TYPES).upper()}, such as a Q4_K_M or a Q8_0."
        )
    if list(entry.shape) != shape or (entry.quantization and shape[-1] % WEIGHT_TYPES[kind].block):
        raise LoadError(
            f"The weight {entry.name!r} must have the shape {shape} according to {origin}, but has {list(entry.shape)}."
        )


def _type_of(entry: Entry) -> str:
    return (entry.quantization or TO_MLIR.get(entry.dtype, "untyped")).lower()
