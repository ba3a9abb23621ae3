"""The one place that decides which layers get kernels. It records what each got, and why."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx_ir import Node

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, Choice, Graph, dims, dtype, kind, label, operands, rank, scalar
from shortrt.compiler.graph.operators.shaping import reshape
from shortrt.compiler.graph.recognition import attention, normalization, products
from shortrt.compiler.graph.recognition.layers import (
    Attention,
    Conv,
    Dense,
    Filter,
    GroupNorm,
    Layer,
    Matrices,
    Norm,
    PackedDense,
    Pool,
    Unsuited,
)
from shortrt.compiler.graph.selection.factors import choose_operands, repacked, rounded
from shortrt.compiler.graph.selection.fusion import Fuser, with_bias
from shortrt.compiler.graph.selection.images import Images
from shortrt.compiler.graph.selection.layouts import follow, is_computed_last
from shortrt.compiler.graph.selection.packed import PackedProducts
from shortrt.kernels.layers import attention as attention_kernel
from shortrt.kernels.layers.epilogue import Epilogue, Step
from shortrt.kernels.layers.matrices import matrices
from shortrt.kernels.layers.normalization import normalization as normalization_kernel
from shortrt.kernels.layers.product import dense, repacked_dense
from shortrt.kernels.targets.machine import Machine

Recognisers = Mapping[str, Callable[[Node], Layer | None]]

_WORTH_PACKING = 32  # rows

# Attention goes first, while the transposes and scalings around it are still there to be seen.
_ROUNDS: list[Recognisers] = [
    {"MatMul": attention.attention},
    {
        "Conv": products.convolution,
        "LayerNormalization": normalization.layer_normalization,
        f"{OWN}.GroupNorm": normalization.group_normalization,
        "ReduceMean": normalization.spelled_normalization,
        **dict.fromkeys(("Gemm", "MatMul"), products.dense),
        **dict.fromkeys(("AveragePool", "MaxPool"), products.pool),
    },
]
_OF_SEVERAL_NODES = (attention.attention, normalization.spelled_normalization)


def select_kernels(graph: Graph, machine: Machine) -> None:
    for recognisers in _ROUNDS:
        if graph.options.by_node:
            recognisers = {name: each for name, each in recognisers.items() if each not in _OF_SEVERAL_NODES}
        selector = _Selector(graph, machine)
        for node in selector.free_nodes():
            selector.select(node, recognisers)
        graph.prune()


class _Selector(Fuser):
    def __init__(self, graph: Graph, machine: Machine) -> None:
        super().__init__(graph)
        self._machine, self._images = machine, Images(self, machine)
        self._choosers: dict[type, Callable[[Any], str]] = {
            Attention: self._attention,
            Conv: self._images.convolution,
            Dense: self._dense,
            Filter: self._images.filter,
            GroupNorm: self._group_norm,
            Matrices: self._matrices,
            Norm: self._norm,
            PackedDense: PackedProducts(self, machine).dense,
            Pool: self._images.pool,
        }

    def select(self, node: Node, recognisers: Recognisers) -> None:
        self.fused, self.kernels = [], []
        try:
            if (layer := recognisers.get(kind(node), lambda _: None)(node)) is None:
                if "Conv" in recognisers:
                    self._follow(node)
                return
            self.operand(layer.result)
            why = self._choosers[type(layer)](layer)
        except Unsuited as error:
            self.graph.choices.setdefault(label(node), Choice([], str(error)))
            return
        self.graph.choices[label(node)] = Choice(self.kernels, why, sorted(set(map(label, self.fused)) - {label(node)}))

    def _follow(self, node: Node) -> None:
        moves = kind(node) in (f"{OWN}.Remap", f"{OWN}.Resize") and is_computed_last(node.inputs[0])
        if moves and self.tensor(node.outputs[0]) and self._images.resample(node):
            self.graph.choices.setdefault(label(node), Choice(self.kernels, "it moves whole pixels"))
        else:
            follow(self.graph, node)

    def _dense(self, layer: Dense) -> str:
        self.operand(layer.source)
        epilogue = with_bias(self.name(layer.result), layer.bias)
        if layer.scale != 1:
            epilogue.steps.insert(0, Step("Mul", ("\0unscaled", "\0scale"), epilogue.source))
            epilogue.source, epilogue.scalars["\0scale"] = "\0unscaled", layer.scale
        self.grow(epilogue, channel_axis=-1)
        chosen = rounded(self, self._machine, choose_operands(self, layer.source, layer.weights.T, epilogue))
        self.define(epilogue.result, self.write(dense, self._machine, chosen.x, chosen.weights.T, epilogue))
        return "its weights are constants" + ", and both factors are integers" * chosen.are_integers

    def _matrices(self, layer: Matrices) -> str:
        (x, weights), rows = layer.factors, sizes.product(dims(layer.result)[:-1])
        many = not isinstance(rows, int) or rows >= _WORTH_PACKING
        if (
            many
            and sizes.is_fixed(dims(weights))
            and 0 < sizes.product(dims(weights)[-2:]) == sizes.product(dims(weights))
            and rank(weights) <= rank(x)
        ):
            given, flat = self.operand(x), reshape(self.graph, weights, dims(weights)[-2:])
            packed, epilogue = repacked(self, self._machine, flat, rows), Epilogue(self.name(layer.result))
            self.grow(epilogue, channel_axis=-1)
            self.define(epilogue.result, self.write(repacked_dense, self._machine, given, packed, epilogue))
            return "its second factor is one matrix, which is packed on each call"
        shapes = [(1,) * (rank(layer.result) - rank(x)) + dims(x) for x in layer.factors]
        a, b = (self.operand(reshape(self.graph, x, shape)) for x, shape in zip(layer.factors, shapes, strict=True))
        epilogue = self.grow(Epilogue(self.name(layer.result)), channel_axis=-1)
        self.define(epilogue.result, self.write(matrices, self._machine, a, b, epilogue))
        return "it multiplies two tensors"

    def _group_norm(self, layer: GroupNorm) -> str:
        self.operand(layer.source)
        if is_computed_last(layer.source) and sizes.is_fixed([dims(layer.source)[1], layer.groups]):
            return self._images.group_norm(layer)
        raise Unsuited("its channels are not last")

    def _norm(self, layer: Norm) -> str:
        x, names = self.operand(layer.source), ["\0normalized", "\0scaled"][: len(layer.affine)]
        epilogue = Epilogue((names := [*names, self.name(layer.result)])[0])
        for operator, array, result in zip(("Mul", "Add"), layer.affine, names[1:], strict=False):
            epilogue.channels[f"\0{operator}"] = array
            epilogue.steps.append(Step(operator, (epilogue.result, f"\0{operator}"), result))
        self.take(*layer.nodes)
        self.grow(epilogue, channel_axis=-1)
        self.define(
            epilogue.result, self.write(normalization_kernel, self._machine, x, layer.epsilon, layer.centered, epilogue)
        )
        return "it normalises the last axis"

    def _attention(self, layer: Attention) -> str:
        given = [
            attention_kernel.Transposed(self.operand(value), axes, repeats=count)
            for value, axes, count in layer.operands
        ]
        heads = [operand.tensor.shape[operand.axes[-1] or 0] for operand in given[::2]]
        if any(size is None or size > attention_kernel.LARGEST_HEAD for size in heads):
            raise Unsuited(f"its heads may have more than {attention_kernel.LARGEST_HEAD} features")
        epilogue = Epilogue(self.name(layer.scores))
        for node in layer.adjustments:
            for value in operands(node):
                if (name := self.name(value)) == epilogue.result:
                    continue
                if (number := scalar(value)) is not None:
                    epilogue.scalars[name] = number
                    continue
                # The kernel broadcasts a mask itself, and reads one that is the same for every query much faster.
                mask = operands(value.producer())[0] if kind(value.producer()) == f"{OWN}.Expand" else value
                epilogue.tensors[name] = self.operand(
                    self.graph.cast(mask, np.float32) if dtype(mask) == np.bool_ else mask
                )
            epilogue.steps.append(self.step(node))
        # A mask's dynamic axis may prove to be 1, but the scores' may not.
        self.graph.require_equal(dims(layer.scores), dims(self.values[epilogue.result]))
        self.take(*layer.nodes)
        call = self.write(
            attention_kernel.attention, self._machine, given, layer.scale, epilogue, layer.axes, layer.zeros
        )
        self.define(self.name(layer.result), call)
        return "a softmax stands between two products"
