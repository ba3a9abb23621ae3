"""Convolutions and pools as kernels, with images kept channels-last from one kernel to the next."""

import math

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import OWN, attributes, constant, dims, dtype, is_tensor, kind, operands, rank
from shortrt.compiler.graph.operators.reductions import reduce
from shortrt.compiler.graph.operators.resizing import resize
from shortrt.compiler.graph.operators.shaping import permutation, reshape
from shortrt.compiler.graph.operators.tensors import pick
from shortrt.compiler.graph.recognition.layers import Conv, GroupNorm, Pool, Unsuited
from shortrt.compiler.graph.selection.fusion import Fuser, is_elementwise, with_bias
from shortrt.compiler.graph.selection.integers import choose_operands
from shortrt.dtypes import Array
from shortrt.kernels import normalization, winograd
from shortrt.kernels.elements import elementwise
from shortrt.kernels.epilogue import Epilogue, Step
from shortrt.kernels.kernel import Kernel, Tensor
from shortrt.kernels.machine import Machine
from shortrt.kernels.product import Part, convolution, dense
from shortrt.kernels.weights import Weight
from shortrt.kernels.window import Window, per_channel

_MOST_TAPS = 81  # of a pool or a depthwise convolution, whose loop over them is unrolled
_FEW_CHANNELS = 8
_LIKELY_SIDE = 256  # of an input image whose size is dynamic


def is_computed_last(value: Value | None) -> bool:
    source = None if value is None else value.producer()
    if value is None or source is None or kind(source) != "Transpose" or rank(value) < 3:
        return False
    return permutation(source) == [0, rank(value) - 1, *range(1, rank(value) - 1)]


class Images:
    """A kernel stands between two transposes. Those of neighbours cancel, so only a network's edges keep theirs."""

    def __init__(self, fuser: Fuser, machine: Machine) -> None:
        self._fuser, self._graph, self._machine = fuser, fuser.graph, machine

    def _channels_last(self, value: Value) -> Value:
        return self._graph.add("Transpose", value, perm=[0, *range(2, rank(value)), 1])

    def _replace(self, value: Value, channels_last: Value) -> None:
        back = self._graph.add("Transpose", channels_last, perm=[0, rank(value) - 1, *range(1, rank(value) - 1)])
        self._graph.replace(value, back)

    def _operand(self, layer: Conv | Pool) -> Tensor:
        self._fuser.operand(layer.source)
        if not sizes.is_fixed([dims(layer.source)[1], dims(layer.result)[1]]):
            raise Unsuited("its number of channels is dynamic")
        return self._fuser.operand(self._channels_last(layer.source))

    def _finish(self, result: Value, bias: Array | None = None) -> Epilogue:
        return self._fuser.grow(with_bias(self._fuser.name(result), bias), channel_axis=1, stored=self._channels_last)

    def _define(self, epilogue: Epilogue, kernel: Kernel) -> None:
        batch, channels, *image = dims(result := self._fuser.values[epilogue.result])
        self._replace(result, self._fuser.add(kernel, (batch, *image, channels)))

    def convolution(self, layer: Conv) -> str:
        machine, fuser, window, channels = self._machine, self._fuser, layer.window, self._operand(layer).shape[-1]
        (depth, columns), epilogue = layer.weights.shape[-2:], self._finish(layer.result, layer.bias)
        alone = depth == 1 and channels == columns and math.prod(window.sizes) <= _MOST_TAPS
        x, weights, fill = chosen = choose_operands(
            fuser, self._channels_last(layer.source), layer.weights, epilogue, alone
        )
        if alone:
            self._define(epilogue, per_channel(machine, x, window, weights, epilogue, fill))
            return "each channel is convolved alone"
        if depth == channels and not chosen.are_integers:
            if self._winograd(x, window, weights, epilogue):
                return "Winograd's algorithm is faster at this size"
            if depth < _FEW_CHANNELS and any(window.before + window.after):
                x, window = self._padded(x, window)
        self._define(epilogue, convolution(machine, x, window, weights, epilogue, fill))
        return "its weights are constants" + ", and both factors are integers" * chosen.are_integers

    def _winograd(self, x: Tensor, window: Window, weights: Array, epilogue: Epilogue) -> bool:
        """Use Winograd's algorithm if it applies and is faster, which depends on the size of the image."""
        fuser, machine = self._fuser, self._machine
        batch, _, *image = dims(fuser.values[epilogue.result])
        if len(image) != 2 or not np.isfinite(weights).all():
            return False
        guesses = dict.fromkeys(sizes.symbols_in(image), _LIKELY_SIDE)
        likely = [max(sizes.substitute(size, guesses), 1) for size in image]
        result = [batch if isinstance(batch, int) else 1, *likely, weights.shape[-1]]
        if not (m := winograd.choose_size(machine, window, result, weights.shape[-2])):
            return False

        def run(kernel: Kernel) -> Tensor:
            shape = (batch, *(sizes.steps(size, m) for size in image), kernel.results[0].shape[-1])
            return fuser.operand(fuser.add(kernel, shape))

        tiles = run(winograd.to_tiles(machine, x, window, m))
        products = run(dense(machine, tiles, Part(Weight(winograd.tile_weights(weights, m)), Epilogue(""))))
        self._define(epilogue, winograd.from_tiles(machine, products, x, window, weights, m, epilogue))
        return True

    def group_norm(self, layer: GroupNorm) -> str:
        fuser, machine, graph = self._fuser, self._machine, self._graph
        x, (batch, channels, *image) = fuser.operand(self._channels_last(layer.source)), dims(layer.source)
        runs = sizes.steps(sizes.product(image), normalization.RUN)
        parts = fuser.operand(fuser.add(normalization.moments(machine, x), (batch, runs, 2, channels)))
        both = fuser.add(
            normalization.group_statistics(machine, parts, x, layer.groups, layer.epsilon), (2, batch, channels)
        )
        epilogue = Epilogue("\0x", [Step("Widen", ("\0x", "\0factor", "\0mean"), fuser.name(layer.result))])
        for at, name in enumerate(("\0mean", "\0factor")):
            epilogue.tensors[name] = fuser.operand(
                reshape(graph, pick(graph, both, 0, at), [batch, *[1] * len(image), channels])
            )
        fuser.grow(epilogue, channel_axis=1, stored=self._channels_last)
        self._define(epilogue, elementwise(machine, x, epilogue))
        return "its channels are last"

    def _padded(self, x: Tensor, window: Window) -> tuple[Tensor, Window]:
        """With few channels, a test for padding at each tap would cost more than the tap. Pad the image instead."""
        widths = [0, *window.before, 0, 0, *window.after, 0]
        padded = self._fuser.tensor(self._graph.add("Pad", self._fuser.values[x.name], widths))
        assert padded is not None
        none = (0,) * len(window.sizes)
        return padded, Window(window.sizes, window.strides, window.dilations, none, none)

    def pool(self, layer: Pool) -> str:
        window, taps = layer.window, math.prod(layer.window.sizes)
        if taps > _MOST_TAPS:
            raise Unsuited(f"its window has more than {_MOST_TAPS} elements")
        if layer.average and any(window.before + window.after) and not layer.counts_padding:
            raise Unsuited("its divisor varies along the border")
        x, epilogue = self._operand(layer), self._finish(layer.result)
        weights = np.full((*window.sizes, x.shape[-1] or 0), 1 / taps) if layer.average else None
        self._define(epilogue, per_channel(self._machine, x, window, weights, epilogue))
        return "its window is small"

    def follow(self, node: Node) -> None:
        """Operators that do not care where the channels are follow their inputs."""
        if not any(map(is_computed_last, node.inputs)):
            return
        graph, result = self._graph, node.outputs[0]
        if not is_tensor(result) or 0 in dims(result) or (count := rank(result)) < 3:
            return
        if kind(node) == f"{OWN}.Resize":
            graph.replace(result, resize(graph, node))
        elif kind(node) == "GlobalAveragePool":
            x = self._channels_last(operands(node)[0])
            self._replace(result, reduce(graph, "ReduceMean", x, tuple(range(1, count - 1))))
        elif is_elementwise(node) or kind(node) == "Concat":
            inputs: list[Value] = []
            for value in operands(node):
                if value is None or (sizes.product(dims(value)) == 1 and rank(value) < count):
                    inputs.append(value)
                elif constant(value) is not None or rank(value) == count:
                    inputs.append(
                        self._channels_last(reshape(graph, value, (1,) * (count - rank(value)) + dims(value)))
                    )
                else:
                    return
            axis = [0, count - 1, *range(1, count - 1)][attributes(node)["axis"]] if kind(node) == "Concat" else None
            if node.domain == OWN:
                shape = dims(inputs[0])
                self._replace(result, graph.own(node.op_type, inputs, (), dtype(result), shape, **node.meta["details"]))
            else:
                self._replace(result, *graph.again(node, *inputs, axis=axis))
