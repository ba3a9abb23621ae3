"""Kernels for the layers of a language model, on every device. Each takes in the norms and rotations before it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Choice, Graph, dims, kind, label, operands
from shortrt.compiler.graph.operators.decoders import details
from shortrt.compiler.graph.operators.shaping import expand, reshape, take_runs
from shortrt.compiler.graph.operators.tensors import empty, full, put_along
from shortrt.compiler.graph.selection.fusion import Fuser
from shortrt.compiler.graph.selection.packed import PackedProducts
from shortrt.compiler.graph.sizes import Size
from shortrt.kernels.gpu import pages as on_gpu
from shortrt.kernels.language.kernel import Kernel, Tensor
from shortrt.kernels.layers.epilogue import Epilogue
from shortrt.kernels.layers.experts import route
from shortrt.kernels.layers.normalization import Norm
from shortrt.kernels.layers.paged import index
from shortrt.kernels.layers.paged.attention import Scoring, attend
from shortrt.kernels.layers.paged.keys import Heads, remember
from shortrt.kernels.layers.paged.pages import PAGE, State
from shortrt.kernels.layers.paged.partials import merge, partial_size
from shortrt.kernels.layers.paged.recurrences import delta_rule, short_convolution
from shortrt.kernels.layers.projection import Form, Part, Rows, embed
from shortrt.kernels.weights.packed import Packed
from shortrt.kernels.weights.types import GROUP, WEIGHT_TYPES

_LINEAR = f"{OWN}.Linear"
_MOST_SIBLINGS = 4  # products in one kernel, whose buffers a GPU can still bind
_FEW_TOKENS, _FEW_PAGES = 8, 2  # With few tokens and more pages, each page gets an item of its own.


def select_decoder_layers(graph: Graph) -> None:
    selector = _Selector(graph)
    for node in selector.free_nodes():
        if choose := selector.choosers.get(kind(node)):
            selector.fused, selector.kernels = [], []
            choose(node)
            fused = sorted(set(map(label, selector.fused)) - {label(node)})
            graph.choices[label(node)] = Choice(selector.kernels, "it is a layer of a language model", fused)
    if graph.choices:
        graph.prune()


class _Selector(Fuser):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._machine, self._products = graph.device, PackedProducts(self, graph.device)
        self.choosers: dict[str, Callable[[Node], None]] = {
            f"{OWN}.Attention": self._attention,
            f"{OWN}.DeltaRule": self._delta_rule,
            f"{OWN}.Embed": self._embed,
            f"{OWN}.Index": self._index,
            _LINEAR: self._linear,
            f"{OWN}.Route": self._route,
            f"{OWN}.ShortConv": self._short_convolution,
        }

    def _optional(self, value: Value | None) -> Tensor | None:
        return None if value is None else self.any_tensor(value)

    def _call(self, shapes: Sequence[Sequence[Size]], write: Callable[..., Kernel], *given: Any) -> list[Value]:
        arguments = [self.any_tensor(x) if isinstance(x, Value) else x for x in given]
        return self.add_many(self.write(write, self._machine, *arguments), list(map(tuple, shapes)))

    def _become(self, node: Node, results: Sequence[Value]) -> None:
        for old, new in zip(node.outputs, results, strict=True):
            self.graph.replace(old, new)

    def _as_kernel(self, node: Node, write: Callable[..., Kernel], *given: Any) -> None:
        self._become(node, self._call(list(map(dims, node.outputs)), write, *given))

    def _state(self, *values: Value) -> State:
        return State._make(map(self.any_tensor, values))

    def _packed(self, node: Node) -> Packed:
        weights, facts = self.any_tensor(operands(node)[1]), details(node)
        return Packed(weights, WEIGHT_TYPES[facts["type"]], facts["columns"], facts["length"])

    def _unnormalized(self, x: Value) -> tuple[Value, Norm | None]:
        if (node := x.producer()) is None or kind(node) != f"{OWN}.Norm":
            return x, None
        source, gain, bias = operands(node, 3)
        self.fused.append(node)
        return source, Norm(self._optional(gain), self._optional(bias), **details(node))

    def _heads(self, x: Value) -> Heads:
        turns = None
        if (node := x.producer()) is not None and kind(node) == f"{OWN}.Rotate":
            x, cosines, sines = operands(node)
            turns = self.any_tensor(cosines), self.any_tensor(sines)
            self.fused.append(node)
        x, norm = self._unnormalized(x)
        return Heads(self.any_tensor(x), norm, turns)

    def _embed(self, node: Node) -> None:
        self._as_kernel(node, embed, operands(node)[0], self._packed(node))

    def _route(self, node: Node) -> None:
        self._as_kernel(node, route, *operands(node))

    def _delta_rule(self, node: Node) -> None:
        self._as_kernel(node, delta_rule, *operands(node)[3:], self._state(*operands(node)[:3]))

    def _short_convolution(self, node: Node) -> None:
        *state, x, taps = operands(node)
        epilogue = self.grow(Epilogue(self.name(node.outputs[0])), channel_axis=-1, before=node)
        results = self._call(list(map(dims, node.outputs)), short_convolution, x, taps, self._state(*state), epilogue)
        self.graph.replace(self.values[epilogue.result], results[0])
        self.graph.replace(node.outputs[1], results[1])

    def _linear(self, node: Node) -> None:
        """Products of the same rows share a kernel, and two whose results meet, as in a gated layer, an epilogue."""
        source, _, routes = operands(node, 3)
        form = Form.best(self._machine, self._packed(node))
        alike = [x for x in self.free_users(source) if kind(x) == _LINEAR and operands(x, 3)[2] is routes]
        siblings = [x for x in alike if Form.best(self._machine, self._packed(x)) is form][:_MOST_SIBLINGS]
        self.take(*siblings)
        weights = {self.name(each.outputs[0]): self._packed(each) for each in siblings}
        parts = [part] if (part := self._gated(weights)) else []
        for name, weight in () if parts else weights.items():
            epilogue = self.grow(Epilogue(name), channel_axis=-1, before=node if len(weights) > 1 else None)
            parts.append(Part({name: weight}, epilogue))
        may_normalize = not self._machine.gpu and dims(source)[-1] % GROUP == 0
        x, norm = self._unnormalized(source) if may_normalize else (source, None)
        self._products.define(Rows(self.any_tensor(x), form, norm, self._optional(routes)), parts)

    def _gated(self, weights: dict[str, Packed]) -> Part | None:
        if len(weights) != 2 or len({weight.columns for weight in weights.values()}) > 1:
            return None
        first, second = weights
        epilogue = self.grow(Epilogue(first), channel_axis=-1, beside=[self.values[second]])
        return Part(weights, epilogue) if epilogue.steps else None

    def _attention(self, node: Node) -> None:
        pool, tokens, table, queries, keys, values, bias, sinks = operands(node, 8)
        graph, shape = self.graph, dims(queries)
        heads = [self._heads(each) for each in (queries, keys, values) if each is not None]
        shapes = [shape, dims(pool)][: 1 + (keys is not None)]
        queries, *written = self._call(shapes, remember, self._state(pool, tokens, table), *heads)
        state = self._state(*written or [pool], tokens, table)
        scoring = Scoring(**details(node), bias=self._optional(bias))
        splits = on_gpu.SPLITS if self._machine.gpu else _splits(shape[0], dims(table)[1], scoring.window)
        room = empty(graph, [*shape[:2], splits, partial_size(shape[2])], np.float32)
        if self._machine.gpu:
            (partials,) = self._call([dims(room)], on_gpu.attend, queries, state, room, scoring)
            result = empty(graph, shape, np.float32)
        else:
            partials, result = self._call([dims(room), shape], attend, queries, state, room, scoring, sinks)
        self._become(node, [*self._call([shape], merge, result, partials, sinks), *written])

    def _index(self, node: Node) -> None:
        """Its first result is 0 for the positions of the groups that a token picks, and -inf for the others."""
        graph, (pool, tokens, table, queries, keys) = self.graph, operands(node)
        count, pages, in_a_page = dims(queries)[0], dims(table)[1], dims(pool)[-1]
        (pool,) = self._call([dims(pool)], index.enter, keys, self._state(pool, tokens, table))
        groups = (pages + 1) * in_a_page
        (scores,) = self._call([(count, groups)], index.relevance, queries, self._state(pool, tokens, table))
        _, picked = graph.add_many(2, "TopK", scores, [sizes.least(details(node)["groups"] + 1, groups)])
        nothing, zeros = full(graph, dims(scores), -np.inf, np.float32), full(graph, dims(picked), 0, np.float32)
        bias = take_runs(graph, put_along(graph, nothing, picked, zeros, axis=1), {1: (0, pages * in_a_page, 1)})
        bias = expand(graph, reshape(graph, bias, [*dims(bias), 1]), [*dims(bias), PAGE // in_a_page])
        self._become(node, [reshape(graph, bias, [count, pages * PAGE]), pool])


def _splits(tokens: Size, pages: Size, window: int | None) -> Size:
    """One, or as many as the pages that a run of tokens can see."""
    seen = sizes.least(pages, (window + _FEW_TOKENS) // PAGE + 2) if window else pages
    return sizes.select(sizes.less(tokens, _FEW_TOKENS + 1), sizes.select(sizes.less(_FEW_PAGES, seen), seen, 1), 1)
