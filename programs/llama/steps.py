"""The library's Llama, with attention of ordinary operators over one array that the caller passes."""

import math
from typing import Any

import numpy as np

from shortrt.compiler.frontends.sources import Source
from shortrt.llm.decoder import Decoder
from shortrt.llm.layers import Step
from shortrt.llm.tensors import Recording, Tensor, softmax
from shortrt.llm.weights import Checkpoint, Order, Weights


def record(model: Decoder, checkpoint: Checkpoint, name: str) -> Source:
    step = _OneSequence(recording := Recording(), model)
    logits = model.scores(step, Weights(checkpoint, Order(recording, None, {}))).reshape(model.vocabulary)
    results, inputs = {"logits": logits, "cache": step.cache}, ["tokens", "position", "cache"]
    return recording.source(name, inputs, results, {"cache": step.cache}, functions=("prefill", "decode"))


class _OneSequence(Step):
    def __init__(self, recording: Recording, model: Decoder) -> None:
        self._model, self._layer = model, 0
        super().__init__(recording)

    def _op(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """On integers, whose shapes no layer asks for."""
        return self.recording.add(operator, inputs, (-1,), **attributes)[0]

    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        model, given, op = self._model, self.recording.given, self._op
        tokens, start = given("tokens", "int32", (-1,)), given("position", "int64", ()).reshape(1)
        self.cache = given("cache", "float32", (len(model.layers), 2, model.kv_heads, -1, model.head_dim))
        count, room = op("Shape", tokens), op("Shape", self.cache, start=3, end=4)
        self._start, self._stop, most = start, op("Add", start, count), [model.context]
        for low, number, high, message in (
            ([1], count, most, f"tokens must hold between 1 and {model.context} ids"),
            ([0], start, op("Sub", room, [1]), "position must lie inside the cache"),
            ([0], self._stop, room, "the tokens do not fit in the cache from this position on"),
            ([0], self._stop, most, f"the tokens run past the model's context of {model.context} positions"),
        ):
            op("Assert", op("And", op("LessOrEqual", low, number), op("LessOrEqual", number, high)), message=message)
        positions = op("Add", self._below(count), start).reshape(-1, 1)
        self._seen = op("LessOrEqual", self._below(self._stop), positions)
        return tokens.reshape(-1, 1), positions, positions

    def _below(self, stop: Tensor) -> Tensor:
        return self._op("Range", np.array(0), stop.reshape(), np.array(1))

    def wanted(self, x: Tensor) -> Tensor:
        return x.apply("Slice", [-1], [2**31], shape=(1, x.shape[1]))

    def past(self, heads: int, depth: int, window: int | None) -> Any:
        return self

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, cap: None) -> Tensor:
        op, (_, heads, depth), shared, layer = self._op, queries.shape, keys.shape[1], self._layer
        for at, new in enumerate((keys, values)):
            corner = op("Concat", [layer, at, 0], self._start, [0], axis=0)
            self.cache = self.cache.apply(
                "Insert", op("Unsqueeze", op("Transpose", new, perm=[1, 0, 2]), [0, 1]), corner
            )
        keys, values = (
            op(
                "Slice", self.cache, [layer, at, 0], op("Concat", [layer + 1, at + 1], self._stop, axis=0), [0, 1, 3]
            ).reshape(shared, 1, -1, depth)
            for at in range(2)
        )
        queries = op("Transpose", queries.reshape(-1, shared, heads // shared, depth), perm=[1, 2, 0, 3])
        scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2])) * scale
        mixed = op("MatMul", softmax(op("Where", self._seen, scores, -math.inf)), values)
        self._layer += 1
        return op("Transpose", mixed, perm=[2, 0, 1, 3]).reshape(-1, heads * depth)
