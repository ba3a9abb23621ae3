"""Convolutions and pools as kernels, with images kept channels-last from one kernel to the next."""

import math

import numpy as np
from onnx_ir import Node, Value

from shortrt.compiler.graph import sizes
from shortrt.compiler.graph.core import attributes, constant, dims, kind, operands, rank
from shortrt.compiler.graph.fusion import Fuser, with_bias
from shortrt.compiler.graph.pools import read_window
from shortrt.compiler.graph.reductions import reduce
from shortrt.compiler.graph.shaping import reshape
from shortrt.compiler.kernels import winograd
from shortrt.compiler.kernels.epilogue import OPERATORS, Epilogue
from shortrt.compiler.kernels.kernel import Kernel, Tensor
from shortrt.compiler.kernels.product import convolution, dense
from shortrt.compiler.kernels.window import Window, per_channel
from shortrt.compiler.recipes import Machine
from shortrt.dtypes import Array

_MOST_TAPS = 81  # of a pool or a depthwise convolution, whose loop over them is unrolled
_FEW_CHANNELS = 8


class Images:
    """A kernel stands between two transposes. Those of neighbours cancel, so only a network's edges keep theirs."""

    def __init__(self, fuser: Fuser, machine: Machine) -> None:
        self._fuser, self._graph, self._machine = fuser, fuser.graph, machine
        self._computed_last: set[Value] = set()

    def lower(self, node: Node) -> None:
        """Move a node to the channels-last side, if it has a kernel or its input is there already."""
        if kind(node) == "Conv":
            self._convolution(node)
        elif kind(node) in ("MaxPool", "AveragePool") and len(node.outputs) == 1:
            self._pool(node)
        elif not self._computed_last.isdisjoint(node.inputs):
            self._follow(node)

    def _channels_last(self, value: Value) -> Value:
        return self._graph.add("Transpose", value, perm=[0, *range(2, rank(value)), 1])

    def _replace(self, value: Value, channels_last: Value) -> None:
        back = self._graph.add("Transpose", channels_last, perm=[0, rank(value) - 1, *range(1, rank(value) - 1)])
        self._graph.replace(value, back)
        self._computed_last.add(back)

    def _operand(self, node: Node, taps: tuple[int, ...]) -> tuple[Tensor, Window] | None:
        """The channels-last input of a node and its window, if a kernel can take them."""
        source = operands(node)[0]
        x, y = self._fuser.tensor(source), self._fuser.tensor(node.outputs[0])
        if x is None or y is None or len(x.shape) != len(taps) + 2 or None in (x.shape[1], y.shape[1]):
            return None
        window = read_window(attributes(node), taps, dims(source)[2:])
        if window is None:
            return None
        for axis, (size, stated) in enumerate(zip(x.shape[2:], y.shape[2:], strict=True)):
            if size is not None and window.positions(axis, size) != stated:
                return None
        twin = self._fuser.tensor(self._channels_last(source))
        return twin and (twin, window)

    def _finish(self, node: Node, bias: Array | None = None) -> Epilogue:
        epilogue = with_bias(self._fuser.name(node.outputs[0]), bias)
        return self._fuser.grow(epilogue, channel_axis=1, stored=self._channels_last)

    def _define(self, epilogue: Epilogue, kernel: Kernel) -> None:
        batch, channels, *image = dims(result := self._fuser.values[epilogue.result])
        self._replace(result, self._fuser.add(kernel, (batch, *image, channels)))

    def _convolution(self, node: Node) -> None:
        machine = self._machine
        weights, *bias = map(constant, node.inputs[1:])
        if weights is None or any(b is None or b.shape != weights.shape[:1] for b in bias):
            return
        if (operand := self._operand(node, weights.shape[2:])) is None:
            return
        x, window = operand
        groups, channels = attributes(node).get("group", 1), x.shape[-1]
        weights = np.moveaxis(weights, (0, 1), (-1, -2))
        depth, columns = weights.shape[-2:]
        if groups * depth != channels or columns % groups:
            return
        epilogue = self._finish(node, *bias)
        if groups == channels == columns and math.prod(window.sizes) <= _MOST_TAPS:
            self._define(epilogue, per_channel(machine, x, window, weights, epilogue))
        elif groups > 1 or not self._winograd(x, window, weights, epilogue):
            if groups == 1 and depth < _FEW_CHANNELS and any(window.before + window.after):
                x, window = self._padded(x, window)
            self._define(epilogue, convolution(machine, x, window, weights, epilogue))

    def _winograd(self, x: Tensor, window: Window, weights: Array, epilogue: Epilogue) -> bool:
        """Use Winograd's algorithm if it applies and is faster, which depends on the size of the image."""
        fuser, machine = self._fuser, self._machine
        batch, _, *image = dims(fuser.values[epilogue.result])
        if len(image) != 2 or not sizes.is_fixed(image) or None in x.shape[1:] or not np.isfinite(weights).all():
            return False
        result = [batch if isinstance(batch, int) else 1, *image, weights.shape[-1]]
        if not (m := winograd.choose_size(machine, window, result, weights.shape[-2])):
            return False

        def run(kernel: Kernel) -> Tensor:
            return Tensor(fuser.name(fuser.add(kernel, (batch, *kernel.result_shape[1:]))), kernel.result_shape)

        tiles = run(winograd.to_tiles(machine, x, window, m))
        products = run(dense(machine, tiles, winograd.tile_weights(weights, m), Epilogue("")))
        self._define(epilogue, winograd.from_tiles(machine, products, x, window, weights, m, epilogue))
        return True

    def _padded(self, x: Tensor, window: Window) -> tuple[Tensor, Window]:
        """With few channels, a test for padding at each tap would cost more than the tap. Pad the image instead."""
        widths = [0, *window.before, 0, 0, *window.after, 0]
        padded = self._fuser.tensor(self._graph.add("Pad", self._fuser.values[x.name], widths))
        assert padded is not None
        none = (0,) * len(window.sizes)
        return padded, Window(window.sizes, window.strides, window.dilations, none, none)

    def _pool(self, node: Node) -> None:
        options = attributes(node)
        taps = tuple(options["kernel_shape"])
        if math.prod(taps) > _MOST_TAPS or (operand := self._operand(node, taps)) is None:
            return
        x, window = operand
        weights = None
        if node.op_type == "AveragePool":
            if any(window.before + window.after) and not options.get("count_include_pad"):
                return  # the divisor varies along the border
            weights = np.full((*taps, x.shape[-1] or 0), 1 / math.prod(taps))
        epilogue = self._finish(node)
        self._define(epilogue, per_channel(self._machine, x, window, weights, epilogue))

    def _follow(self, node: Node) -> None:
        """Operators that do not care where the channels are follow their inputs."""
        graph, result = self._graph, node.outputs[0]
        if self._fuser.tensor(result) is None or (count := rank(result)) < 3:
            return
        if kind(node) == "GlobalAveragePool":
            x = self._channels_last(operands(node)[0])
            self._replace(result, reduce(graph, "ReduceMean", x, tuple(range(1, count - 1))))
        elif kind(node) in OPERATORS or kind(node) == "Concat":
            inputs = []
            for value in operands(node):
                if value is None or rank(value) == 0:
                    inputs.append(value)
                elif constant(value) is not None or rank(value) == count:
                    inputs.append(
                        self._channels_last(reshape(graph, value, (1,) * (count - rank(value)) + dims(value)))
                    )
                else:
                    return
            axis = [0, count - 1, *range(1, count - 1)][attributes(node)["axis"]] if kind(node) == "Concat" else None
            self._replace(result, *graph.again(node, *inputs, axis=axis))
