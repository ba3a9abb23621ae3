"""Qwen4: a Qwen3.5 with several residual streams, whose attention sees only the groups that an index picks."""

import numpy as np

from shortrt.kernels.layers.paged.pages import PAGE
from shortrt.llm.decoder import FULL
from shortrt.llm.models.qwen3_5 import Qwen35
from shortrt.llm.settings import Settings
from shortrt.llm.tensors import Tensor, normalized, sigmoid, silu
from shortrt.llm.weights import Matrix, Weights


class Qwen4(Qwen35):
    model_types, wrappers = ("qwen4_text",), {"qwen4": False}
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256}
    attending = (FULL, "indexed_attention")

    def __init__(self, s: Settings) -> None:
        super().__init__(s)
        self.gate = {"silu": silu, "sigmoid": sigmoid}.get(str(s.get("output_gate_type")), self.activation)
        self._streams, self._rank = s.size("hc_count", 4, most=64), s.size("hc_lowrank", 320)
        self._index_heads, self._index_depth = s.size("indexer_n_heads", 16, most=256), s.size("indexer_head_dim", 256)
        self._group = s.size("indexer_compress_ratio", 4, most=PAGE)
        self._budget = s.size("indexer_budget", 2048, multiple=self._group)
        if PAGE % self._group:
            raise s.refusal("indexer_compress_ratio", "a power of two", self._group)
        if (turns := self.layers[0].rotary) and 2 * len(turns.frequencies[0]) > self._index_depth:
            raise s.refusal("indexer_head_dim", "no less than the features that are turned", self._index_depth)

    def embed(self, table: Matrix, w: Weights) -> Tensor:
        return super().embed(table, w).reshape(-1, 1, self.width).repeat(self._streams, axis=1)

    def layer(self, x: Tensor, w: Weights) -> Tensor:
        for name, block in (("attn", self.mix), ("mlp", lambda rows, w: self.mlp(rows, w / "mlp"))):
            streams, rows = self._read(x, link := w / f"{name}_hyper_connection")
            shares = sigmoid(self.linear(streams, link / "block_inject_weight", self._streams) / self._streams) * 2
            x = x + block(rows, w).reshape(-1, 1, self.width) * shares.reshape(-1, self._streams, 1)
        return x

    def head(self, x: Tensor, head: Matrix, w: Weights) -> Tensor:
        return head(self._read(x, w / "hyper_connection_mixer")[1])

    def _read(self, x: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
        """The normalised streams side by side, and their gated mean."""
        count, whole = self._streams, self._streams * self.width
        gain = (w / "hc_norm").floats(whole, change=lambda gain: gain + 1)
        streams = normalized(x, self.epsilon).reshape(-1, whole) * gain
        narrow = silu(self.linear(streams, w / "input_mix_weight_down", self._rank) / count)
        gated = sigmoid(self.linear(narrow, w / "input_mix_weight_up", whole)) * streams
        return streams, gated.reshape(-1, count, self.width).sum(1) / count

    def attention(self, x: Tensor, w: Weights, bias: Tensor | None = None) -> Tensor:
        """A group's key is the mean of its tokens', and is turned as its first token's."""
        index, depth, group, turns = w / "indexer", self._index_depth, self._group, self.layers[w.layer].rotary
        index.split("index_qk_proj", queries=self._index_heads * depth, keys=depth)
        queries = self.linear(x, index / "queries", self._index_heads * depth).reshape(-1, self._index_heads, depth)
        queries = self.step.rotate(self.norm(queries, index / "q_layernorm"), turns)
        (taps,) = x.recording.add("Identity", [np.full((group, depth), 1 / group, np.float32)], (group, depth))
        keys = self.step.short_convolution(self.linear(x, index / "keys", depth), taps)
        keys = self.step.rotate(self.norm(keys, index / "k_layernorm").reshape(-1, 1, depth), turns, offset=1 - group)
        return super().attention(x, w, self.step.index(queries, keys.reshape(-1, depth), group, self._budget // group))
